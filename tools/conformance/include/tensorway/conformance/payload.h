#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorway/device.h"

namespace tensorway::conformance {

enum class Layout {
  kScattered,  ///< Guard bytes around every buffer, and any alignment.
  kPacked,     ///< Each buffer starts where the last one ends, which invites a backend to merge them.
};

class Mirror;

/// Where a payload lives, and where it is sent to.
struct Home {
  Device device{};
  Device target{};
  /// Needed unless `device` is the CPU.
  DeviceDriver* driver = nullptr;
};

/// Keeps a stream from going on, as a slow kernel would, until it is dropped.
using Stall = std::shared_ptr<void>;
[[nodiscard]] Stall stall(DeviceDriver& driver, Device device, Stream stream);

/// Writes the bytes that `key` stands for. They never equal those of a blank or scribbled payload.
void write_pattern(std::span<std::byte> target, std::uint64_t key);

/// The buffers of one message, between guard bytes. They own their memory, and wipe it when the last owner
/// goes, so that a backend which reads too late delivers wrong bytes. Copies share the memory.
///
/// On a device, writes are only enqueued on the buffers' stream, and checks read through another stream.
class Payload {
 public:
  /// Starts blank. `placement` seeds the alignments.
  explicit Payload(const std::vector<std::size_t>& sizes, std::uint64_t placement = 0,
                   Layout layout = Layout::kScattered, Home home = {});

  [[nodiscard]] std::span<const Buffer> buffers() const { return buffers_; }
  /// Expires when the payload, its copies and all operations on it have let go.
  [[nodiscard]] std::weak_ptr<void> owner() const { return arena_; }

  /// Holds up the next write, which must be the only one until the stall ends. Null on the CPU.
  [[nodiscard]] Stall stall() const;

  void fill(std::uint64_t key) const;
  void scribble() const;

  /// These say where the memory differs from what `fill(key)` or `scribble()` would leave, or where a guard
  /// is damaged. Empty if nowhere.
  [[nodiscard]] std::string differences(std::uint64_t key) const;
  [[nodiscard]] std::string differences_from_scribble() const;

 private:
  [[nodiscard]] std::string damaged_guard() const;

  std::size_t arena_size_ = 0;
  /// On the host: the memory itself, or what `mirror_` copies to and from.
  std::shared_ptr<std::byte> arena_;
  std::vector<std::span<std::byte>> views_;
  std::shared_ptr<Mirror> mirror_;
  std::vector<Buffer> buffers_;
};

}  // namespace tensorway::conformance
