#include "mirrored_buffer.h"

#include <algorithm>

#include "tensorway/tensorway.h"

namespace tensorway::tools {
namespace {

DeviceDriver& cuda() {
  static DeviceDriver& driver = builtin_registry().driver(DeviceType::kCuda);
  return driver;
}

void copy(const Buffer& target, const Buffer& source) {
  const Buffer& on_device = target.device.is_cpu() ? source : target;
  if (on_device.device.is_cpu() || source.size == 0) return;
  cuda().copy(target.data, source.data, source.size, on_device.device, on_device.stream);
  for (const auto end = cuda().record(on_device.device, on_device.stream); end && !end->done();) {
  }
}

double median_rate(const Buffer& target, const Buffer& source) {
  std::vector<Clock::duration> samples(15);
  for (Clock::duration& sample : samples) {
    const Clock::time_point start = Clock::now();
    copy(target, source);
    sample = Clock::now() - start;
  }
  std::ranges::sort(samples);
  return static_cast<double>(source.size) /
         std::chrono::duration<double, std::nano>(samples[samples.size() / 2]).count();
}

}  // namespace

Buffer allocate_on(Device device, Context& context, std::size_t size) {
  if (device.is_cpu()) return context.allocate(size);
  // As torch allocates. Only such an allocation can be lent to a peer.
  constexpr std::size_t kUnit = std::size_t{2} << 20;
  Buffer buffer = cuda().allocate(device, (size + kUnit - 1) / kUnit * kUnit, cuda().pool_stream(device));
  buffer.size = size;
  return buffer;
}

MirroredBuffer::MirroredBuffer(Context& context, Device device, std::size_t size)
    : buffer(allocate_on(device, context, size)),
      on_host(device.is_cpu() ? buffer : cuda().allocate_pinned(device, size)) {}

void MirroredBuffer::upload() const { copy(buffer, on_host); }

void MirroredBuffer::download() const { copy(on_host, buffer); }

CopyRates time_copies(Context& context, Device device, std::size_t size) {
  const MirroredBuffer source(context, device, size);
  return {median_rate(allocate_on(device, context, size), source.buffer),
          std::min(median_rate(source.buffer, source.on_host), median_rate(source.on_host, source.buffer))};
}

}  // namespace tensorway::tools
