#pragma once

#include "tensorway/rpc/detail/item_stream.h"
#include "wait_graph.h"

namespace tensorway::rpc::detail {

/// The state behind an `ItemStream`: the items that have been announced and not read. Owned by the progress
/// lock.
class ItemQueue : public std::enable_shared_from_this<ItemQueue> {
 public:
  ItemQueue(std::shared_ptr<Link> link, MessageId call, Timeout timeout);

  // These take the lock.
  ItemStream::Next next();
  void stop_waiting();
  void close();

  /// Throws `InvalidMessage` if the callee ignores the window.
  void add(std::shared_ptr<Incoming> incoming, const Header& header,
           std::shared_ptr<ReceivedReferences> received);
  /// The call has its result, so no more items are announced.
  void on_call_ended();

  [[nodiscard]] bool empty() const { return slots_.empty(); }
  /// Whoever last asked for an item, if that was long ago and it does not wait for one now. Else null.
  [[nodiscard]] const Waiter* stalled_reader() const;

 private:
  /// One item. `incoming` is set if all of it came inline, and the reader unpacks it.
  struct Slot {
    std::size_t bytes = 0;
    bool arrived = false;
    Header header{};
    std::shared_ptr<Incoming> incoming{};
    std::optional<Message> message{};
    Failure failure{};
  };

  std::shared_ptr<Slot> pop();
  Future<void> begin_wait();
  void end_wait();
  void on_time_out();
  void drop_items();

  const std::shared_ptr<Link> link_;
  const MessageId call_;
  const Timeout timeout_;
  Deque<std::shared_ptr<Slot>> slots_;
  bool call_ended_ = false;
  /// What has been read since the callee was last told.
  StreamCredit owed_;

  Waiter reader_;
  Clock::time_point last_read_;
  /// Pending while a reader waits. That counts as work of `epoch_`, and runs `deadline_`.
  Promise<void> ready_;
  Epoch epoch_ = 0;
  Engine::TimerId deadline_;
};

}  // namespace tensorway::rpc::detail
