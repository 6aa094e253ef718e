#pragma once

#include "cuda/driver.h"

namespace standin {

/// Whole pages of 2 MiB: the unit in which device memory is occupied, exported and mapped.
struct Pages;

/// One allocation, or one mapping of another process's. The driver's mutex owns it.
struct Block {
  enum class Kind { kDevice, kStreamOrdered, kImported, kPinned };

  [[nodiscard]] bool on_device() const { return kind != Kind::kPinned; }

  Kind kind = Kind::kDevice;
  Context* context = nullptr;
  CUdeviceptr base = 0;
  std::size_t size = 0;
  /// Where the host may touch it.
  std::byte* bytes = nullptr;
  std::uint64_t id = 0;
  /// Null if it is pinned. Small allocations share theirs.
  std::shared_ptr<Pages> pages;
  /// Copies that touch it right now.
  int users = 0;
  bool exported = false, freed = false;

  /// Of an import: the exporter's view, and how often it is open.
  struct Origin {
    std::uint64_t process = 0, id = 0;
  } origin;
  int opens = 0;
};

/// The block that holds `pointer`. Null for pageable memory, and for device addresses that are not in use.
std::shared_ptr<Block> block_at(CUdeviceptr pointer);
/// The same for memory that is about to be touched, where such a device address is fatal.
std::shared_ptr<Block> live_block_at(CUdeviceptr pointer);

}  // namespace standin
