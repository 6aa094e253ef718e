#pragma once

#include "tensorway/device.h"

namespace tensorway::conformance {

/// Device memory with a copy on the host. One thread at a time uses it.
class Mirror {
 public:
  Mirror(DeviceDriver& driver, Device device, std::size_t size);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  /// Wipes the device's memory.
  ~Mirror();

  [[nodiscard]] DeviceDriver& driver() const { return driver_; }
  [[nodiscard]] const Buffer& on_device() const { return on_device_; }
  [[nodiscard]] std::byte* on_host() const { return on_host_.bytes().data(); }

  /// Only enqueues the copy, on the stream of `on_device()`. The host's copy must stay as it is until
  /// `await_upload`.
  void upload();
  void await_upload();
  /// Waits for the copy, which goes through another stream.
  void download();

 private:
  DeviceDriver& driver_;
  const Buffer on_device_;
  const Buffer on_host_;
  std::shared_ptr<Event> uploaded_;
};

}  // namespace tensorway::conformance
