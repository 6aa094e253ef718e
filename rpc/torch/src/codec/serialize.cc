#include "tensorway/torch/serialize.h"

#include <c10/core/CPUAllocator.h>

#include "common/wire.h"
#include "tensorway/torch/tensors.h"

// Version 1: the magic, the version in 4 bytes, a count of buffers, and then a message's payload and each of
// its buffers as a size and the bytes. Counts and sizes take 8 bytes, and all is little-endian.

namespace tensorway::rpc {
namespace {

constexpr std::string_view kMagic = "TWAY";
constexpr std::uint32_t kFormatVersion = 1;

Buffer aligned_copy(std::string_view bytes) {
  const auto memory = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes.size()));
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(memory->get()));
  return {memory->get(), bytes.size(), memory};
}

}  // namespace

std::string wire_serialize(std::string_view payload, std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> on_cpu;
  on_cpu.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    const bool elsewhere = tensor.defined() && !tensor.is_cpu() && !tensor.is_meta();
    on_cpu.push_back(elsewhere ? tensor.detach().cpu().requires_grad_(tensor.requires_grad()) : tensor);
  }
  Message message{.payload = std::string(payload)};
  attach_tensors(message, on_cpu);

  std::size_t size = 32 + message.payload.size();
  for (const Buffer& buffer : message.tensors) size += sizeof(std::uint64_t) + buffer.size;
  std::string bytes(kMagic);
  bytes.reserve(size);
  wire::Writer out(bytes);
  out.put(kFormatVersion);
  out.put_count(message.tensors.size());
  out.put_text(message.payload);
  for (const Buffer& buffer : message.tensors)
    out.put_text({static_cast<const char*>(buffer.data), buffer.size});
  return bytes;
}

Deserialized wire_deserialize(std::string_view bytes) {
  wire::require(bytes.starts_with(kMagic), "it was not made by wire_serialize");
  wire::Reader in(bytes.substr(kMagic.size()));
  if (const auto version = in.get<std::uint32_t>(); version != kFormatVersion) {
    throw InvalidMessage("it has format version " + std::to_string(version) +
                         ", and this release reads only " + std::to_string(kFormatVersion) +
                         "; install a later tensorway");
  }
  std::size_t count = in.get_count();
  const std::string_view described = in.get_text();
  std::vector<Buffer> buffers;
  for (; count > 0; --count) buffers.push_back(aligned_copy(in.get_text()));
  in.expect_end();
  Contents contents = read_contents(described, buffers);
  return {std::string(contents.payload), std::move(contents.tensors)};
}

}  // namespace tensorway::rpc
