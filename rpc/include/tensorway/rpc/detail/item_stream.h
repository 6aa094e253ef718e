#pragma once

#include <memory>
#include <optional>

#include "tensorway/rpc/message.h"

namespace tensorway::rpc::detail {

class ItemQueue;

/// The reading end of a call that streams. Any thread may use it, and copies share it.
///
/// A barrier waits for such a call only while a reader waits for an item. Likewise the call's time-out
/// starts anew with each wait.
class ItemStream {
 public:
  /// How far the callee may run ahead of the reader. One item may be larger than all of these bytes.
  static constexpr std::size_t kWindowItems = 256;
  static constexpr std::size_t kWindowBytes = std::size_t{32} << 20;

  /// If neither is set, the items have ended and the call has its result.
  struct Next {
    std::optional<Message> item{};
    /// Succeeds when it is worth asking again.
    Future<void> ready{};
  };

  /// Has no items.
  ItemStream() = default;
  explicit ItemStream(std::shared_ptr<ItemQueue> queue) : queue_(std::move(queue)) {}

  /// Never blocks. Throws if the next item cannot be received.
  [[nodiscard]] Next next() const;
  /// For a reader that gives up before `ready`: stops the time-out, and no longer holds up a barrier.
  void stop_waiting() const;
  /// Drops the unread items, and tells the callee to stop. The call fails with `Cancelled`. Repeatable.
  void close() const;

 private:
  std::shared_ptr<ItemQueue> queue_;
};

}  // namespace tensorway::rpc::detail
