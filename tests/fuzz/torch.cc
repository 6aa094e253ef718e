// The description of tensors, an operator's arguments and results, and the choice of its overload. No
// operator is run: some would write files, or allocate whatever they are told to.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <c10/core/CPUAllocator.h>

#include "fuzz/target.h"
#include "tensorway/torch/operators.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::fuzz {
namespace {

/// An input is one of these, the number of buffers, each with its size in front, and then the payload.
enum Reading : std::uint8_t { kTensors, kRequest, kResults, kReadings };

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

void read_tensors(const rpc::Message& message) {
  for (const at::Tensor& tensor : rpc::read_contents(message).tensors) {
    if (!tensor.defined() || tensor.is_nested() || tensor.is_quantized() || tensor.layout() != at::kStrided ||
        tensor.is_meta() || tensor.numel() == 0)
      continue;
    check(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                           tensor.storage_offset()) <= tensor.storage().nbytes(),
          "a tensor lies inside its memory");
  }
}

/// A request is read whole before its operator is looked for.
bool read_request(const rpc::Message& request) try {
  std::string_view rest = request.payload;
  const auto size = take<std::uint64_t>(rest);
  if (rpc::matching_overloads({std::string(rest.substr(0, size)), {}})) return false;
  rpc::run_operator(request);
  check(false, "an operator that does not exist is refused");
  return false;
} catch (const InvalidArgument&) {
  return true;
}

/// The results then serve as a call: the operator's name, and its arguments.
bool read_results(const rpc::Message& response) {
  std::vector<c10::IValue> results;
  try {
    results = rpc::operator_results(response);
  } catch (const c10::Error&) {
    check(rpc::operator_failed(response), "only the operator's own error is one of torch's");
    return true;
  }
  if (results.empty() || !results[0].isString()) return true;
  rpc::OperatorCall call{results[0].toStringRef(), {}};
  for (std::size_t i = 1; i < results.size(); ++i) call.arguments.push_back({results[i]});
  rpc::matching_overloads(call);
  return true;
}

bool run_torch(std::string_view input) try {
  const int reading = take<std::uint8_t>(input) % kReadings;
  const rpc::Message message = message_from(input);
  if (reading == kRequest) return read_request(message);
  if (reading == kResults) return read_results(message);
  read_tensors(message);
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
  }
#if __has_include(<ATen/NamedTensorUtils.h>)
  add(kTensors, "",
      {x.refine_names({at::Dimname::wildcard(), at::Dimname::fromSymbol(c10::Symbol::dimname("C"))})});
#endif

  const rpc::OperatorCall call{"fuzz::absent",
                               {{x},
                                {c10::IValue(std::vector<std::int64_t>{1, 2})},
                                {c10::IValue(c10::complex<double>(1, 2))},
                                {c10::IValue(c10::Device(at::kCUDA, 1)), "device"},
                                {at::kHalf, "dtype"},
                                {at::kSparse, "layout"},
                                {c10::MemoryFormat::ChannelsLast, "memory_format"}}};
  seeds.push_back(input_from(kRequest, rpc::operator_request(call)));

  // A call's name and arguments are results too, but for the count, the keywords and the kinds in between.
  const auto as_results = [&](const std::string& name, const std::vector<c10::IValue>& arguments) {
    c10::impl::GenericList values(c10::AnyType::get());
    values.emplace_back(name);
    for (const c10::IValue& argument : arguments) values.push_back(argument);
    const rpc::Message request = rpc::operator_request({"", {{c10::IValue(values)}}});
    const rpc::Contents contents = rpc::read_contents(request);
    constexpr std::size_t kBeforeTheListsCount = 3 * sizeof(std::uint64_t) + 2;
    add(kResults, u8(0).append(contents.payload.substr(kBeforeTheListsCount)), contents.tensors);
  };
  as_results("aten::add", {x, 1.5, true});
  as_results("aten::max_pool2d.default", {x, 2, std::vector<std::int64_t>{1, 1}});
  as_results("aten::to", {x, c10::Device(at::kCPU), c10::IValue()});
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
