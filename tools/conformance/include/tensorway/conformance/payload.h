#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorway/buffer.h"

namespace tensorway::conformance {

enum class Layout {
  kScattered,  ///< Guard bytes around every buffer, and any alignment.
  kPacked,     ///< Each buffer starts where the last one ends, which invites a backend to merge them.
};

/// Writes the bytes that `key` stands for. They never equal those of a blank or scribbled payload.
void write_pattern(std::span<std::byte> target, std::uint64_t key);

/// The buffers of one message, between guard bytes. They own their memory, and wipe it when the last owner
/// goes, so that a backend which reads too late delivers wrong bytes. Copies share the memory.
class Payload {
 public:
  /// Starts blank. `placement` seeds the alignments.
  explicit Payload(const std::vector<std::size_t>& sizes, std::uint64_t placement = 0,
                   Layout layout = Layout::kScattered);

  [[nodiscard]] std::span<const Buffer> buffers() const { return buffers_; }
  /// Expires when the payload, its copies and all operations on it have let go.
  [[nodiscard]] std::weak_ptr<void> owner() const { return arena_; }

  void fill(std::uint64_t key) const;
  void scribble() const;

  /// These say where the memory differs from what `fill(key)` or `scribble()` would leave, or where a guard
  /// is damaged. Empty if nowhere.
  [[nodiscard]] std::string differences(std::uint64_t key) const;
  [[nodiscard]] std::string differences_from_scribble() const;

 private:
  [[nodiscard]] std::string damaged_guard() const;

  std::size_t arena_size_ = 0;
  std::shared_ptr<std::byte> arena_;
  std::vector<Buffer> buffers_;
};

}  // namespace tensorway::conformance
