#pragma once

#include "linking_channel.h"
#include "tensorway/backend/transfer_table.h"

namespace tensorway::channels {

/// One end of a transfer. A channel derives from it. Owned by the progress lock.
template <typename LinkType>
struct RendezvousTransfer : TransferState, std::enable_shared_from_this<RendezvousTransfer<LinkType>> {
  using Link = LinkType;

  /// Null until `send` or `recv`.
  Link* link = nullptr;
  bool sending = false;
  /// Of a send: the receiver has said "go".
  bool asked = false;
  /// Whether each end has sent its result. The entry stays in its table until both have.
  bool reported = false;
  bool peer_reported = false;
  /// A copy that is under way ends only with the peer's help.
  bool needs_peer = false;
};

/// The protocol of `cuda_ipc`, `cuda_staged`, `nccl` and `ucx`, which only move the bytes. Called under the
/// progress lock; every call to a device runs outside it, through backend/offload.h.
///
/// The receiver asks for the bytes once it has the memory. Each end then sends one result, and the transfer
/// succeeds only if both do. The receiver's says that all has landed, or why it never will. The sender's says
/// that it had not timed out while its memory was read, and comes at the latest in reply to the receiver's.
template <typename Entry>
class RendezvousChannel : public LinkingChannel<typename Entry::Link> {
  using Base = LinkingChannel<typename Entry::Link>;
  using Verb = typename Base::Verb;

 public:
  void send(TransferId id, Ranges source, Completion done) final {
    const std::shared_ptr<Entry> transfer = sends_.add(id, source, std::move(done));
    transfer->sending = true;
    if (attach_link(*transfer)) on_send(*transfer);
  }

  void revoke(TransferId id) final {
    if (const std::shared_ptr<Entry> transfer = sends_.find(id)) fail(*transfer, revoked());
  }

  void recv(TransferId id, Ranges target, Completion done) final {
    // A failure is reported when no copy is under way any more, so the sender serves those to their end.
    const std::shared_ptr<Entry> transfer = receives_.find_or_add(id);
    receives_.add(id, target, [this, &entry = *transfer, done = std::move(done)](const Failure& outcome) {
      report(entry, outcome);
      done(outcome);
    });
    if (transfer->live() && attach_link(*transfer)) on_recv(*transfer);
  }

  void discard(TransferId id) final {
    const std::shared_ptr<Entry> transfer = receives_.find_or_add(id);
    end(*transfer, std::nullopt);
    report(*transfer, std::nullopt);
  }

  bool stop_receiving(TransferId id) final {
    const std::shared_ptr<Entry> transfer = receives_.find(id);
    if (transfer) fail(*transfer, receive_stopped());
    return transfer && !(transfer->copying() && transfer->needs_peer);
  }

  void on_control(Bytes message) final {
    WireReader reader(message);
    const auto verb = reader.get<Verb>();
    if (verb == Verb::kOwn) return on_message(reader);
    if (verb == Verb::kAddress || verb == Verb::kLinked) return this->on_link_message(verb, reader);
    const auto id = reader.get<TransferId>();
    if (verb == Verb::kSenderResult) return on_result(*receives_.find_or_add(id), Base::read_outcome(reader));
    const std::shared_ptr<Entry> transfer = sends_.at(id);
    if (verb == Verb::kReceiverResult) return on_result(*transfer, Base::read_outcome(reader));
    if (verb != Verb::kGo || std::exchange(transfer->asked, true))
      throw InvalidMessage("it asks for a transfer out of turn");
    if (transfer->live()) on_go(*transfer);
  }

  void abort(const Error& reason) override {
    this->abort_links(reason);
    for (TransferTable<Entry>* table : {&sends_, &receives_}) {
      std::vector<std::shared_ptr<Entry>> live;
      for (const auto& entry : table->entries()) {
        if (entry.second->live()) live.push_back(entry.second);
      }
      table->abort(reason);
      for (const std::shared_ptr<Entry>& transfer : live) on_ended(*transfer);
    }
  }

 protected:
  using Base::Base;

  virtual void on_send(Entry& /*transfer*/) {}
  /// Calls `say_go`, or asks for the bytes in a way of its own.
  virtual void on_recv(Entry& transfer) = 0;
  virtual void on_go(Entry& /*transfer*/) {}
  /// Comes once, when a transfer of either direction stops being live.
  virtual void on_ended(Entry& transfer) = 0;
  /// For what the other end began with `own_message`. May throw.
  virtual void on_message(WireReader& /*message*/) { throw InvalidMessage("it speaks another protocol"); }

  static WireWriter own_message() { return std::move(WireWriter().put(Verb::kOwn)); }
  void say_go(const Entry& transfer) { this->tell(WireWriter().put(Verb::kGo).put(transfer.id())); }

  /// Begins a copy of a live transfer, and gives the completion that ends it, which keeps the transfer and
  /// the channel alive. That completion fails the transfer if the copy has failed, and then always runs
  /// `then`.
  Completion begin_copy(Entry& transfer, Task then = {}) {
    transfer.begin_copy();
    return [this, self = this->keep_alive(), &transfer, kept = transfer.shared_from_this(),
            then = std::move(then)](const Failure& failure) {
      // The channel must not be destroyed under the lock, where this completion may be.
      this->engine_.dispose(self);
      if (failure) fail(transfer, *failure);
      if (then) then();
      transfer.end_copy();
    };
  }

  /// For the receiver, all bytes have landed. For the sender, nothing reads its memory any more.
  void succeed(Entry& transfer) {
    if (transfer.live()) report(transfer, std::nullopt);
  }

  void fail(Entry& transfer, const Error& reason) {
    end(transfer, reason);
    if (transfer.sending) report(transfer, reason);
  }

  /// Runs `action` after `delay` if the pipe is still open and a copy of the transfer still under way.
  void if_still_copying(Entry& transfer, Clock::duration delay, Task action) {
    this->engine_.start_timer(delay, [this, weak = transfer.weak_from_this(), action = std::move(action)] {
      // The completion of that copy keeps the channel alive.
      if (const auto kept = weak.lock(); kept && kept->copying() && !this->aborted_) action();
    });
  }

  TransferTable<Entry> sends_;
  TransferTable<Entry> receives_;

 private:
  bool attach_link(Entry& transfer) {
    const Range& first = transfer.ranges().front();
    auto& link = this->link_for(first.device, first.peer_device, transfer.sending);
    link.up() ? void(transfer.link = &link)
              : this->host_.fail(InvalidMessage("it sends between unlinked devices"));
    return link.up();
  }

  void end(Entry& transfer, const Failure& outcome) {
    const auto kept = transfer.shared_from_this();
    const bool was_live = transfer.live();
    transfer.end(outcome);
    if (was_live) on_ended(transfer);
  }

  void report(Entry& transfer, const Failure& outcome) {
    const Verb verb = transfer.sending ? Verb::kSenderResult : Verb::kReceiverResult;
    if (!std::exchange(transfer.reported, true))
      this->tell(Base::with_outcome(WireWriter().put(verb).put(transfer.id()), outcome));
    if (!transfer.peer_reported) return;
    end(transfer, outcome);
    (transfer.sending ? sends_ : receives_).remove(transfer.id());
  }

  void on_result(Entry& transfer, const Failure& outcome) {
    if (std::exchange(transfer.peer_reported, true)) throw InvalidMessage("it ends a transfer twice");
    if (outcome) end(transfer, outcome);
    // A send that still depends on the peer stays in the table, where `revoke` finds it, until `succeed`.
    const bool waits = transfer.live() && transfer.copying() && transfer.needs_peer;
    if (transfer.reported || (transfer.sending && !waits)) report(transfer, outcome);
  }
};

}  // namespace tensorway::channels
