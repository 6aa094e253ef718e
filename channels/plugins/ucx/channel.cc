#include "links.h"
#include "rdma.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/backend/process.h"

namespace tensorway::ucx {
namespace {

/// What a receiver asks for at a time. A small transfer waits behind no more than this.
constexpr std::size_t kWindow = 4 * kSegmentBytes;

/// Bounds the number of small segments too, and lets a device have as many large ones as the host.
std::size_t share_of_window(const Segment& segment) {
  return std::clamp(segment.size, kWindow / 64, kSegmentBytes);
}

/// Moves payloads as tagged UCP messages. Called under the progress lock; UCX runs outside it.
///
/// The receiver posts a receive for a segment and asks for it, taking its transfers in turn. So every message
/// has a place waiting for it, under a tag that only the two ends know. Once UCX has finished with the
/// sender's memory, the sender says whether the bytes stand, and the receiver answers "done".
class UcxChannel final : public Channel, public std::enable_shared_from_this<UcxChannel> {
 public:
  explicit UcxChannel(ChannelHost& host)
      : host_(host),
        engine_(host.engine()),
        links_(host),
        next_tag_(WireReader(random_nonce()).get<ucp_tag_t>()) {}

  void open() override { links_.open(); }

  bool probe(Device source, Device target) override {
    links_.probe(source, target);
    return true;
  }

  void send(TransferId id, Ranges source, Completion done) override {
    sends_.emplace(id, Send{{Cutter(source), links_.find(source.front()), std::move(done)}});
  }

  void revoke(TransferId id) override {
    Send& send = sends_.at(id);
    send.revoked = true;
    if (send.under_way > 0) await_peer(send);
    settle_send(id);
  }

  void recv(TransferId id, Ranges target, Completion done) override {
    Pump* pump = links_.find(target.front());
    if (pump == nullptr) {
      const InvalidMessage error("it sends between devices that UCX has not linked");
      done(error);
      return host_.fail(error);
    }
    pump->hold();
    receives_.emplace(id, Receive{{Cutter(target), pump, std::move(done)}});
    turns_.push_back(id);
    ask();
  }

  void discard(TransferId id) override { tell(Word::kDone, id); }

  // A segment that has been asked for comes back only when it has crossed.
  bool stop_receiving(TransferId id) override {
    Receive& receive = receives_.at(id);
    const bool at_once = receive.under_way == 0;
    receive.stopped = true;
    // A sender that was never asked for anything owes no verdict.
    if (!receive.asked) receive.judged = true;
    if (!receive.judged) tell(Word::kStop, id);
    if (receives_.contains(id)) settle_receive(id);
    return at_once;
  }

  void on_control(Bytes message) override {
    WireReader reader(message);
    const auto word = reader.get<Word>();
    if (word >= Word::kAddress && word <= Word::kUnlinked) return links_.on_control(word, reader);
    const auto id = reader.get<TransferId>();
    if (word == Word::kAsk) return on_ask(id, reader.get<ucp_tag_t>());
    if (word == Word::kDone) return on_done(id);
    if (word == Word::kStop) return on_stop(id);
    on_verdict(id, word);
  }

  void abort(const Error& reason) override {
    aborted_ = reason;
    links_.close();
    for (const TransferId id : ids_of(sends_)) {
      if (sends_.contains(id)) settle_send(id);
    }
    for (const TransferId id : ids_of(receives_)) settle_receive(id);
  }

 private:
  struct Transfer {
    Cutter cutter;
    Pump* pump;
    /// Empty once it has been called.
    Completion done;
    /// Segments that UCX may be touching.
    std::size_t under_way = 0;
    /// Whether one has ended without crossing whole.
    bool torn = false;
    bool revoked = false;
    /// The receiver has timed out.
    bool stopped = false;
    bool asked = false;
    /// Whether the sender has said if the bytes stand.
    bool judged = false;

    void complete(const Failure& failure) {
      if (const Completion call = std::move(done)) call(failure);
    }
  };

  /// Kept until the receiver has answered, even if it was revoked.
  struct Send : Transfer {
    bool answered = false;
    Engine::TimerId patience{};
  };

  struct Receive : Transfer {};

  template <typename Transfers>
  static auto& find(Transfers& transfers, TransferId id) {
    const auto found = transfers.find(id);
    if (found == transfers.end()) throw InvalidMessage("it speaks of a transfer that is not under way");
    return found->second;
  }

  template <typename Transfers>
  static detail::Vector<TransferId> ids_of(const Transfers& transfers) {
    detail::Vector<TransferId> ids;
    for (const auto& entry : transfers) ids.push_back(entry.first);
    return ids;
  }

  void tell(Word word, TransferId id) { host_.send_control(WireWriter().put(word).put(id).bytes()); }

  void ask() {
    while (!aborted_ && asked_ < kWindow && !turns_.empty()) {
      const TransferId id = turns_.front();
      turns_.pop_front();
      const auto found = receives_.find(id);
      if (found == receives_.end() || found->second.revoked || found->second.stopped ||
          !links_.works(*found->second.pump))
        continue;
      Receive& receive = found->second;
      const Segment segment = receive.cutter.next();
      if (!receive.cutter.finished()) turns_.push_back(id);
      const std::size_t share = share_of_window(segment);
      asked_ += share;
      ++receive.under_way;
      receive.asked = true;
      const ucp_tag_t tag = next_tag_++;
      receive.pump->post(
          {Message::Way::kIn, tag, segment, [self = shared_from_this(), &receive, id, share](bool whole) {
             self->asked_ -= share;
             --receive.under_way;
             receive.torn |= !whole;
             self->settle_receive(id);
             self->ask();
           }});
      host_.send_control(WireWriter().put(Word::kAsk).put(id).put(tag).bytes());
    }
  }

  void on_ask(TransferId id, ucp_tag_t tag) {
    Send& send = find(sends_, id);
    if (send.cutter.finished() || send.answered) throw InvalidMessage("it asks for more than a transfer has");
    if (!std::exchange(send.asked, true)) send.pump->hold();
    if (!links_.works(*send.pump)) return;
    if (send.revoked) {
      // An empty message is the one sure way to end the receive that waits for it.
      send.pump->post({Message::Way::kOut, tag});
      return settle_send(id);
    }
    ++send.under_way;
    send.pump->post(
        {Message::Way::kOut, tag, send.cutter.next(), [self = shared_from_this(), &send, id](bool whole) {
           --send.under_way;
           send.torn |= !whole;
           self->settle_send(id);
         }});
  }

  void on_stop(TransferId id) {
    Send& send = find(sends_, id);
    if (!send.asked) throw InvalidMessage("it stops a transfer that it has not begun");
    if (send.judged) return;
    send.stopped = send.revoked = true;
    settle_send(id);
  }

  void on_done(TransferId id) {
    Send& send = find(sends_, id);
    if (send.asked != send.judged || std::exchange(send.answered, true))
      throw InvalidMessage("it answers a transfer out of turn");
    settle_send(id);
  }

  void on_verdict(TransferId id, Word word) {
    Receive& receive = find(receives_, id);
    receive.revoked = word == Word::kRevoked;
    if (std::exchange(receive.judged, true) ||
        !(receive.revoked || (word == Word::kStands && receive.cutter.finished())))
      throw InvalidMessage("it ends a transfer out of turn");
    settle_receive(id);
  }

  void settle_send(TransferId id) {
    Send& send = sends_.at(id);
    const bool across = send.cutter.finished() && send.under_way == 0 && !send.torn;
    if (!aborted_ && send.asked && (send.revoked || across) && !std::exchange(send.judged, true))
      tell(send.revoked ? Word::kRevoked : Word::kStands, id);
    if (aborted_ || send.under_way == 0) engine_.cancel_timer(send.patience);
    if (send.under_way > 0) return;
    if (aborted_ || send.answered) {
      if (send.asked) send.pump->release();
      const Failure outcome = send.stopped ? receive_stopped() : send.revoked ? revoked() : aborted_;
      return sends_.extract(id).mapped().complete(outcome);
    }
    if (send.revoked) send.complete(send.stopped ? receive_stopped() : revoked());
  }

  void settle_receive(TransferId id) {
    Receive& receive = receives_.at(id);
    if (receive.under_way > 0) return;
    if (receive.stopped && receive.done) {
      receive.complete(receive_stopped());
      // That may have ended the pipe.
      if (!receives_.contains(id)) return;
    }
    if (!aborted_) {
      // A link that broke is about to end the pipe, with the better reason.
      if (!receive.judged || (receive.torn && receive.pump->closed())) return;
      if (receive.torn && !receive.revoked)
        return host_.fail(InvalidMessage("it sends a segment of the wrong size"));
      tell(Word::kDone, id);
    }
    receive.pump->release();
    const Failure outcome = !aborted_ && receive.revoked ? revoked() : aborted_;
    receives_.extract(id).mapped().complete(outcome);
  }

  /// UCX gives a segment that is under way back only when it has crossed, or the connection has ended.
  void await_peer(Send& send) {
    send.patience = engine_.start_timer(kPatience, [this, &send, before = send.pump->fruitful_turns()] {
      if (send.pump->fruitful_turns() != before) return await_peer(send);
      host_.fail(
          PeerLost("it has stopped in the middle of a transfer that timed out, and UCX lets go of the "
                   "memory only when the connection ends"));
    });
  }

  ChannelHost& host_;
  Engine& engine_;
  Links links_;
  Failure aborted_;
  detail::Map<TransferId, Send> sends_;
  detail::Map<TransferId, Receive> receives_;
  /// Receives that have more to ask for, whose turn comes in this order.
  detail::Deque<TransferId> turns_;
  std::size_t asked_ = 0;
  ucp_tag_t next_tag_;
};

class Ucx final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "ucx"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] bool carries(DeviceType /*source*/, DeviceType /*target*/) const override { return true; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    return attempt(ErrorKind::kInvalidArgument,
                   [&] { const Worker trial(context_towards({}, config), nullptr, {}); });
  }

  [[nodiscard]] std::string warning(const Config& config) const override {
    std::string text;
    attempt(ErrorKind::kInvalidArgument, [&] {
      const std::shared_ptr<ucp_context> context = context_towards({}, config);
      text = rdma_warning();
    });
    return text;
  }

  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<UcxChannel>(host);
  }
};

}  // namespace
}  // namespace tensorway::ucx

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin = [] {
    tensorway::ucx::tame_library();
    return tensorway::Plugin{.add_to = [](tensorway::Registry& registry) {
      registry.add(std::make_shared<tensorway::ucx::Ucx>());
    }};
  }();
  return &plugin;
}
