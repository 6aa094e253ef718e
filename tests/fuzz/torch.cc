// The description of tensors, an operator's arguments and results, the choice of its overload, and what
// `wire_deserialize` reads. No operator is run: some would write files, or allocate whatever they are told
// to.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <c10/core/CPUAllocator.h>

#include "fuzz/target.h"
#include "tensorway/torch/detail/calls.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/serialize.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::fuzz {
namespace {

/// An input is one of these, the number of buffers, each with its size in front, and then the payload.
/// After `kSerialized` come just its bytes.
enum Reading : std::uint8_t { kTensors, kRequest, kResults, kSerialized, kReadings };

constexpr std::size_t kNesting = 64;

rpc::Message message_from(std::string_view input) {
  rpc::Message message;
  for (int count = take<std::uint8_t>(input) % 8; count > 0; --count) {
    const std::size_t size = std::min<std::size_t>(take<std::uint16_t>(input), input.size());
    const auto memory = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(size));
    if (size > 0) input.remove_prefix(input.copy(static_cast<char*>(memory->get()), size));
    message.tensors.push_back({memory->get(), size, memory});
  }
  message.payload = input;
  return message;
}

std::string input_from(Reading reading, const rpc::Message& message) {
  std::string input = u8(reading) + u8(message.tensors.size());
  for (const Buffer& buffer : message.tensors)
    input += u16(buffer.size).append(static_cast<const char*>(buffer.data), buffer.size);
  return input + message.payload;
}

void check_tensors(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.is_nested() || tensor.is_quantized() || tensor.layout() != at::kStrided ||
        tensor.is_meta() || tensor.numel() == 0)
      continue;
    check(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                           tensor.storage_offset()) <= tensor.storage().nbytes(),
          "a tensor lies inside its memory");
  }
}

void read_results(rpc::Message response) {
  response.type = rpc::MessageType::SCRIPT_RET;
  try {
    rpc::detail::read_result(rpc::detail::decode_response(response), kNesting);
  } catch (const c10::Error&) {
    check(rpc::detail::response_failed(response), "only the operator's own error is one of torch's");
  }
}

bool run_torch(std::string_view input) try {
  const int reading = take<std::uint8_t>(input) % kReadings;
  if (reading == kSerialized) {
    check_tensors(rpc::wire_deserialize(input).tensors);
  } else if (reading == kRequest) {
    rpc::detail::matching_overloads(
        rpc::detail::read_call(rpc::detail::decode_response(message_from(input)), kNesting));
  } else if (reading == kResults) {
    read_results(message_from(input));
  } else {
    check_tensors(rpc::read_contents(message_from(input)).tensors);
  }
  return true;
} catch (const InvalidMessage&) {
  return false;
}

std::vector<std::string> torch_seeds() {
  std::vector<std::string> seeds;
  const auto add = [&](Reading reading, std::string payload, const std::vector<at::Tensor>& tensors) {
    rpc::Message message{.payload = std::move(payload)};
    rpc::attach_tensors(message, tensors);
    seeds.push_back(input_from(reading, message));
  };
  const at::Tensor x = at::arange(8, at::kFloat).view({2, 4});
  for (const at::Tensor& tensor :
       {x.t(), x.slice(0, 1, 1), x.to(at::kMeta), x.to(at::kComplexFloat).conj(), x.clone().requires_grad_(),
        x.to_sparse(), x.to_sparse_csr(), x.to_sparse_bsc({1, 2}), at::hasMKLDNN() ? x.to_mkldnn() : x,
        at::quantize_per_tensor(x, 2.0, 1, at::kQUInt4x2),
        at::quantize_per_channel(x, at::arange(2, at::kDouble).add(1), at::arange(2), 0, at::kQInt8),
        at::_nested_tensor_from_tensor_list({x, x.slice(0, 1)})}) {
    add(kTensors, "", {tensor});
    seeds.push_back(u8(kSerialized) + rpc::wire_serialize("payload", std::vector{tensor, x}));
  }
#if __has_include(<ATen/NamedTensorUtils.h>)
  add(kTensors, "",
      {x.refine_names({at::Dimname::wildcard(), at::Dimname::fromSymbol(c10::Symbol::dimname("C"))})});
#endif

  c10::Dict<std::string, at::Tensor> table;
  table.insert("key", x);
  const c10::IValue nested = c10::ivalue::Tuple::create(table, std::vector<std::int64_t>{1, 2}, 1.5);
  for (const rpc::detail::NamedCall& call : std::vector<rpc::detail::NamedCall>{
           {"fuzz::absent",
            {nested,
             c10::complex<double>(1, 2),
             {at::kHalf, "dtype"},
             {at::kSparse, "layout"},
             {c10::MemoryFormat::ChannelsLast, "memory_format"}}},
           {"aten::add", {x, 1.5, true}},
           {"aten::max_pool2d.default", {x, 2, std::vector<std::int64_t>{1, 1}}},
           {"aten::to", {x, c10::Device(at::kCUDA, 1), c10::IValue()}}}) {
    const rpc::detail::UnencodedMessage request = rpc::detail::write_call(call, kNesting);
    add(kRequest, request.payload, request.tensors);
  }
  const rpc::detail::UnencodedMessage result = rpc::detail::write_result(nested, kNesting);
  add(kResults, result.payload, result.tensors);
  add(kResults, u8(2) + u64(2) + "no", {});
  // A tensor for oneDNN, which that library refuses with an error class of its own.
  seeds.emplace_back(
      "\x00\x01\x20\x00\x00\x00\x00\x00\x00\x00\x80\x3f\x00\x00\x00\x80\x00\x40\x00\x00\x00\x40\x40\x4a"
      "\x00\x00\xa0\x40\x00\x00\xc0\x40\x00\x00\xe0\x40\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
      "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
      "\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x54\x00\x02\x00\xb0\x00\x00"
      "\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00\x00\x00\x80\x3f\x00\x00\x00\x80\x00\x40\x00\x00\x00"
      "\x40\x40\x40\x00\x00\xa0\x40\x00\xb3\x00\x01\x08\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00"
      "\x00\x00\x00\x00",
      148);
  return seeds;
}

const Registration kTorch("torch", {torch_seeds, run_torch, 5000});

}  // namespace
}  // namespace tensorway::fuzz
