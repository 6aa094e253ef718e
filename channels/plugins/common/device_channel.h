#pragma once

#include <map>
#include <memory>

#include "tensorway/backend/offload.h"

namespace tensorway::channels {

/// One end of a transfer. Owned by the progress lock.
struct DeviceTransfer {
  /// Whether more work on it may start.
  [[nodiscard]] bool live() const { return !ended && !answered; }

  TransferId id = 0;
  /// Empty until `recv`, and not to be used once the transfer has neither life nor work left.
  Ranges ranges;
  Completion done;
  Failure failure;
  /// Jobs that may touch `ranges`; the completion waits for them.
  std::size_t busy = 0;
  /// The sender has said "end".
  bool ended = false;
  /// Of a receive: `recv` or `discard` has come, and the receiver has said "answer".
  bool chosen = false;
  bool answered = false;
  /// Of a receive: it has timed out, and completes without the sender's last word.
  bool stopped = false;
};

/// What the channels for device memory have in common. Called under the progress lock; every call to the
/// device runs outside it, through backend/offload.h.
///
/// The receiver says "go" when it has its memory, and "answer" when all has landed there, or never will. The
/// sender's last word is "end": the bytes stand, or why not. Only then does the receive succeed, so nothing
/// is delivered that was read after the sender had timed out, closed or died.
///
/// A subclass moves the bytes. Its `Send` and `Recv` derive from `DeviceTransfer`, and are dropped outside
/// the lock.
template <typename Send, typename Recv>
class DeviceChannel : public Channel, public std::enable_shared_from_this<DeviceChannel<Send, Recv>> {
 public:
  void open() override { host_.opened(std::nullopt); }

  void send(TransferId id, Ranges source, Completion done) final {
    const auto transfer = sends_[id] = std::make_shared<Send>();
    transfer->id = id;
    transfer->ranges = source;
    transfer->done = std::move(done);
    engine_.dispose(transfer);
    on_send(transfer);
  }

  void revoke(TransferId id) final {
    if (const auto transfer = find_send(id)) end(transfer, revoked());
  }

  void recv(TransferId id, Ranges target, Completion done) final {
    const std::shared_ptr<Recv> transfer = incoming(id);
    transfer->chosen = true;
    transfer->ranges = target;
    transfer->done = std::move(done);
    if (transfer->ended) return retire(transfer);
    tell(start(Verb::kGo).put(id));
    on_recv(transfer);
  }

  void discard(TransferId id) final {
    const std::shared_ptr<Recv> transfer = incoming(id);
    transfer->chosen = true;
    transfer->ended ? retire(transfer) : answer(*transfer, std::nullopt);
  }

  bool stop_receiving(TransferId id) final {
    const std::shared_ptr<Recv> transfer = find_receive(id);
    // The sender has ended it, and its jobs are winding down.
    if (!transfer) return false;
    engine_.dispose(transfer);
    transfer->stopped = true;
    answer(*transfer, receive_stopped());
    if (!transfer->failure) transfer->failure = receive_stopped();
    const bool soon = aborted_ || on_recv_stopped(transfer);
    settle(*transfer);
    return soon;
  }

  void on_control(Bytes message) final {
    WireReader reader(message);
    const auto verb = reader.get<Verb>();
    if (verb == Verb::kOwn) return on_message(reader);
    if (verb == Verb::kProbed) return on_probed(reader);
    const auto id = reader.get<TransferId>();
    if (verb == Verb::kEnd) return on_end(incoming(id), get_failure(reader));
    if (verb != Verb::kGo && verb != Verb::kAnswer)
      throw InvalidMessage("it sends a word of another protocol");
    // It may have crossed our "end".
    const std::shared_ptr<Send> transfer = find_send(id);
    if (transfer) verb == Verb::kGo ? on_go(transfer) : end(transfer, get_failure(reader));
  }

  void abort(const Error& reason) final {
    aborted_ = true;
    for (const auto& entry : std::exchange(sends_, {})) end(entry.second, reason);
    for (const auto& entry : std::exchange(receives_, {})) {
      if (!entry.second->ended) on_end(entry.second, reason);
      engine_.dispose(entry.second);
    }
    on_abort(reason);
  }

 protected:
  explicit DeviceChannel(ChannelHost& host)
      : host_(host), engine_(host.engine()), registry_(host.registry()) {}

  virtual void on_send(const std::shared_ptr<Send>& /*transfer*/) {}
  virtual void on_go(const std::shared_ptr<Send>& transfer) = 0;
  /// The send has ended, so its jobs should.
  virtual void on_send_ended(const std::shared_ptr<Send>& transfer) = 0;
  virtual void on_recv(const std::shared_ptr<Recv>& /*transfer*/) {}
  /// Returns whether the jobs of the receive will end without the peer's help.
  virtual bool on_recv_stopped(const std::shared_ptr<Recv>& /*transfer*/) { return true; }
  virtual void on_recv_ended(const std::shared_ptr<Recv>& /*transfer*/) {}
  /// What the other end began with `own_message`. May throw.
  virtual void on_message(WireReader& message) = 0;
  virtual void on_abort(const Error& /*reason*/) {}

  /// Without the lock. Throws if there is none.
  [[nodiscard]] DeviceDriver& driver() const { return registry_.driver(DeviceType::kCuda); }
  [[nodiscard]] bool aborted() const { return aborted_; }
  /// Keeps the channel alive, for a job to capture.
  [[nodiscard]] std::shared_ptr<void> keep() { return this->shared_from_this(); }

  static WireWriter own_message() { return start(Verb::kOwn); }
  void tell(const WireWriter& message) {
    if (!aborted_) host_.send_control(message.bytes());
  }

  static WireWriter& put_failure(WireWriter& message, const Failure& failure) {
    if (!failure) return message.put(ErrorKind{});
    return message.put(failure->kind()).put_text(failure->what());
  }

  static Failure get_failure(WireReader& message) {
    const auto kind = message.get<ErrorKind>();
    if (kind > ErrorKind::kRemote) throw InvalidMessage("it reports an unknown kind of error");
    return kind == ErrorKind{} ? Failure() : Error(kind, message.get_text());
  }

  /// Gives the other end's `probe` its answer.
  void answer_probe(Device source, Device target, const Failure& obstacle) {
    WireWriter message = start(Verb::kProbed).put(source).put(target);
    tell(put_failure(
        message,
        obstacle ? Error(obstacle->kind(), std::string("at the receiver, ") + obstacle->what()) : obstacle));
  }

  [[nodiscard]] std::shared_ptr<Send> find_send(TransferId id) const {
    const auto found = sends_.find(id);
    return found == sends_.end() ? nullptr : found->second;
  }

  [[nodiscard]] std::shared_ptr<Recv> find_receive(TransferId id) const {
    const auto found = receives_.find(id);
    return found == receives_.end() ? nullptr : found->second;
  }

  /// The sender may speak of a transfer before `recv`.
  std::shared_ptr<Recv> incoming(TransferId id) {
    std::shared_ptr<Recv>& transfer = receives_[id];
    if (!transfer) transfer = std::make_shared<Recv>();
    transfer->id = id;
    return transfer;
  }

  void end(const std::shared_ptr<Send>& transfer, const Failure& failure) {
    if (std::exchange(transfer->ended, true)) return;
    engine_.dispose(transfer);
    sends_.erase(transfer->id);
    transfer->failure = failure;
    WireWriter message = start(Verb::kEnd).put(transfer->id);
    tell(put_failure(message, failure));
    on_send_ended(transfer);
    settle(*transfer);
  }

  void answer(Recv& transfer, const Failure& failure) {
    if (!transfer.live()) return;
    transfer.answered = true;
    transfer.failure = failure;
    WireWriter message = start(Verb::kAnswer).put(transfer.id);
    tell(put_failure(message, failure));
  }

  /// For each job that was counted in `busy`.
  template <typename Transfer>
  void job_done(const std::shared_ptr<Transfer>& transfer) {
    engine_.dispose(transfer);
    engine_.dispose(keep());
    --transfer->busy;
    settle(*transfer);
  }

  /// Not once `aborted`.
  ChannelHost& host_;
  Engine& engine_;

 private:
  enum class Verb : std::uint8_t { kOwn = 1, kProbed = 2, kGo = 3, kAnswer = 4, kEnd = 5 };

  static WireWriter start(Verb verb) { return std::move(WireWriter().put(verb)); }

  static void settle(DeviceTransfer& transfer) {
    if (!(transfer.ended || transfer.stopped) || transfer.busy > 0) return;
    if (const Completion done = std::move(transfer.done)) done(transfer.failure);
  }

  void on_probed(WireReader& message) {
    const auto source = message.get<Device>();
    const auto target = message.get<Device>();
    host_.probed(source, target, get_failure(message));
  }

  void on_end(const std::shared_ptr<Recv>& transfer, const Failure& failure) {
    if (transfer->ended || (!failure && !transfer->answered))
      throw InvalidMessage("it ends a transfer out of turn");
    transfer->ended = true;
    if (!transfer->failure) transfer->failure = failure;
    on_recv_ended(transfer);
    if (transfer->chosen) retire(transfer);
  }

  void retire(const std::shared_ptr<Recv>& transfer) {
    engine_.dispose(transfer);
    receives_.erase(transfer->id);
    settle(*transfer);
  }

  /// A copy, since jobs may outlast the context.
  const Registry registry_;
  bool aborted_ = false;
  /// Until "end".
  std::map<TransferId, std::shared_ptr<Send>> sends_;
  /// Until both "end" and the receiver's choice.
  std::map<TransferId, std::shared_ptr<Recv>> receives_;
};

}  // namespace tensorway::channels
