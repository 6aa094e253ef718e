#pragma once

#include "tensorway/detail/context_core.h"
#include "tensorway/detail/waiter_queue.h"

namespace tensorway::detail {

/// What a `Pipe` is a handle to: turns a pipe end's events into descriptors and futures, and keeps lanes in
/// order. Owned by the progress lock.
class PipeImpl final : public PipeEnd::Sink, public std::enable_shared_from_this<PipeImpl> {
 public:
  /// Under the lock. `on_set_up` tells a listener whether the pipe is ready to be accepted.
  explicit PipeImpl(std::shared_ptr<ContextCore> context,
                    Callback<void(PipeImpl&, bool open)> on_set_up = {});
  void attach(std::shared_ptr<PipeEnd> end) { end_ = std::move(end); }
  void close_locked();
  /// Call it once. Dropping the handle closes the pipe, so that must not happen under the lock.
  Pipe handle() { return Pipe(shared_from_this()); }

  // The rest take the lock themselves.

  [[nodiscard]] EngineCore& engine() const { return engine_; }
  [[nodiscard]] const Future<void>& connected() const { return connected_; }
  Operation<void> send(Envelope envelope, SendOptions options);
  Future<Descriptor> next(Timeout timeout);
  Operation<void> receive(Descriptor& descriptor, std::span<const Buffer> targets, Timeout timeout);
  void stop_receiving(const Future<void>& result);
  void discard(const std::shared_ptr<Incoming>& message);
  PipeInfo info();

 private:
  /// A receive's result. On a lane it exists from the message's arrival on, and waits for those before it.
  struct Receive {
    /// Set while the pipe is receiving it.
    std::shared_ptr<Incoming> message;
    Promise<void> result;
    Future<void> future;
    Engine::TimerId deadline;
    bool finished = false;
    Failure failure;
  };

  void on_open(PipeEnd& pipe) override;
  void on_message(PipeEnd& pipe, std::shared_ptr<Incoming> message) override;
  void on_closed(PipeEnd& pipe, const Error& reason) override;

  void on_context_closed(const Error& reason) override { abandon(reason); }

  void abandon(const Error& reason);
  /// Makes the entry in `receives_` if there is none.
  Receive& entry_for(const Incoming& message);
  void finish(const Incoming& message, const Failure& failure);
  void deliver(Receive& receive);

  const std::shared_ptr<ContextCore> context_;
  EngineCore& engine_;
  std::shared_ptr<PipeEnd> end_;
  Callback<void(PipeImpl&, bool)> on_set_up_;
  Promise<void> connecting_;
  const Future<void> connected_;
  Failure closed_;
  bool abandoned_ = false;

  Deque<std::shared_ptr<Incoming>> arrived_;
  WaiterQueue<Descriptor> waiting_;
  /// Of the messages that are being received, and of those on a lane that have not been yet.
  Map<const Incoming*, std::shared_ptr<Receive>> receives_;
  /// The results that each lane has yet to deliver, in order.
  Map<Lane, Deque<std::shared_ptr<Receive>>> lanes_;
};

}  // namespace tensorway::detail
