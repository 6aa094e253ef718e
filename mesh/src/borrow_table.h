#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <condition_variable>
#include <map>
#include <mutex>

namespace tensorway::mesh {

/// The tensors that a worker's streams borrow from each other. Any thread may use it. Each method takes the
/// caller's device stream, if it has one.
class BorrowTable {
 public:
  using DeviceStream = const std::optional<c10::Stream>&;

  /// The owner offers `tensor`, which is undefined if a failed command was to write it.
  void start(std::uint64_t id, at::Tensor tensor, DeviceStream stream) {
    update(id, [&](Borrow& borrow) {
      borrow.tensor = std::move(tensor);
      borrow.ready = record(stream);
    });
  }

  /// The borrower waits for `start`.
  at::Tensor wait_for_tensor(std::uint64_t id, DeviceStream stream) {
    std::unique_lock lock(mutex_);
    const Borrow& borrow = borrows_[id];
    changed_.wait(lock, [&] { return borrow.tensor.has_value(); });
    if (stream) borrow.ready->block(*stream);
    return *borrow.tensor;
  }

  /// The borrower has finished its use number `uses`.
  void record_use(std::uint64_t id, std::uint64_t uses, DeviceStream stream) {
    update(id, [&](Borrow& borrow) {
      borrow.uses = std::max(borrow.uses, uses);
      borrow.used = record(stream);
    });
  }

  /// The owner waits for that many uses, and ends the borrow.
  void end(std::uint64_t id, std::uint64_t uses, DeviceStream stream) {
    decltype(borrows_)::node_type ended;
    std::unique_lock lock(mutex_);
    const Borrow& borrow = borrows_[id];
    changed_.wait(lock, [&] { return borrow.uses >= uses; });
    if (borrow.used) borrow.used->block(*stream);
    ended = borrows_.extract(id);
  }

 private:
  struct Borrow {
    std::optional<at::Tensor> tensor;
    std::uint64_t uses = 0;
    std::optional<c10::Event> ready;
    std::optional<c10::Event> used;
  };

  static std::optional<c10::Event> record(DeviceStream stream) {
    if (!stream) return std::nullopt;
    c10::Event event(stream->device_type());
    event.record(*stream);
    return event;
  }

  template <typename Change>
  void update(std::uint64_t id, Change change) {
    const std::lock_guard lock(mutex_);
    change(borrows_[id]);
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Borrow> borrows_;
};

}  // namespace tensorway::mesh
