#include "fuzz/fake_driver.h"

#include <cstdlib>
#include <cstring>

#include "tensorway/error.h"

namespace tensorway::fuzz {
namespace {

class FakeDriver final : public DeviceDriver {
 public:
  std::size_t device_count() override { return 2; }
  Stream current_stream(Device device) override { return copy_stream(device); }
  void set_current_stream(Device /*device*/, Stream /*stream*/) override {}
  Stream pool_stream(Device device) override { return copy_stream(device); }
  std::shared_ptr<Event> record(Device /*device*/, Stream /*stream*/) override { return nullptr; }
  void wait(Device /*device*/, Stream /*stream*/, const Event& /*event*/) override {}
  void record_use(const Buffer& /*buffer*/, Stream /*stream*/) override {}
  void drain(Device /*device*/) override {}
  void call(Device /*device*/, Stream /*stream*/, std::function<void()> function) override { function(); }

  Stream copy_stream(Device device) override {
    if (device.type != DeviceType::kCuda || device.index >= device_count())
      throw InvalidArgument("there is no such GPU");
    return {};
  }

  void with_device(Device device, const std::function<void()>& action) override {
    copy_stream(device);
    action();
  }

  Buffer allocate(Device device, std::size_t size, Stream /*stream*/) override {
    Buffer buffer = allocate_pinned(device, size);
    buffer.device = device;
    return buffer;
  }

  Buffer allocate_pinned(Device device, std::size_t size) override {
    copy_stream(device);
    const std::shared_ptr<void> memory(std::malloc(size), std::free);
    return {memory.get(), size, memory};
  }

  void copy(void* target, const void* source, std::size_t size, Device /*device*/,
            Stream /*stream*/) override {
    std::memcpy(target, source, size);
  }

  void copy_from(Device /*other*/, void* target, const void* source, std::size_t size, Device device,
                 Stream stream) override {
    copy(target, source, size, device, stream);
  }
};

}  // namespace

DeviceDriver& fake_driver() {
  // Never destroyed, since a context may last until the process exits.
  static DeviceDriver& driver = *new FakeDriver;
  return driver;
}

}  // namespace tensorway::fuzz
