#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace tensorway {

/// The values travel on the wire.
enum class DeviceType : std::uint8_t { kCpu = 0, kCuda = 1 };

struct Device {
  DeviceType type = DeviceType::kCpu;
  std::uint8_t index = 0;

  [[nodiscard]] bool is_cpu() const { return type == DeviceType::kCpu; }
  auto operator<=>(const Device&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
};

/// "cpu" or "cuda:1".
inline std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : "cuda:" + std::to_string(device.index);
}

/// A device's own handle for a queue of work, such as a `CUstream`. Unused on the CPU.
struct Stream {
  void* handle = nullptr;
};

/// Memory to send from or to receive into.
///
/// An operation keeps a copy of `owner` until its release, so the caller may drop the buffer at once.
/// Without an owner the caller must keep the memory alive until the release.
///
/// Device memory is read or written only after the work that `stream` had when the operation began, and the
/// caller does not wait for that. By the release, or the success of a receive, the device has finished too,
/// so any stream may go on with the memory.
struct Buffer {
  void* data = nullptr;
  std::size_t size = 0;
  std::shared_ptr<void> owner{};
  Device device{};
  Stream stream{};
  /// When sending: the receiver's device. Empty means the same as `device`.
  std::optional<Device> target{};

  [[nodiscard]] std::span<std::byte> bytes() const { return {static_cast<std::byte*>(data), size}; }
};

}  // namespace tensorway
