#pragma once

#include <algorithm>

#include "sharing.h"

namespace tensorway::cuda {

/// Memory on one of the sender's devices that the receiver keeps mapped for as long as the pipe lasts. It is
/// cut into slots. Any thread may use it, and it may be dropped anywhere.
class Outbox {
 public:
  /// Enough for the copy in, the messages and the copy out to overlap.
  static constexpr std::size_t kSlots = 4;

  Outbox(Device device, std::size_t size)
      : device_(device), size_(std::max<std::size_t>(size / kExportUnit, 1) * kExportUnit) {}

  /// Blocks. Repeatable; `exported` and `slot` need it to have succeeded.
  void allocate(DeviceDriver& driver) {
    const std::lock_guard lock(mutex_);
    if (loan_) return;
    const Buffer memory = driver.allocate(device_, size_, driver.copy_stream(device_));
    auto loan = std::make_unique<Loan>(memory.owner);
    const std::optional<Exported> exported = loan->export_around(driver, device_, memory.data);
    if (!exported) throw InvalidArgument("the CUDA driver does not export memory on " + to_string(device_));
    start_ = memory.bytes().data();
    exported_ = *exported;
    loan_ = std::move(loan);
  }

  [[nodiscard]] const Exported& exported() const { return exported_; }
  [[nodiscard]] std::size_t slot_bytes() const { return size_ / kSlots; }
  [[nodiscard]] std::byte* slot(std::size_t index) const { return start_ + index * slot_bytes(); }

 private:
  const Device device_;
  const std::size_t size_;
  std::mutex mutex_;
  std::unique_ptr<Loan> loan_;
  std::byte* start_ = nullptr;
  Exported exported_{};
};

}  // namespace tensorway::cuda
