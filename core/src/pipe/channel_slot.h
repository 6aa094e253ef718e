#pragma once

#include <map>

#include "pipe/channel_set.h"

namespace tensorway::detail {

/// One channel of a pipe. It is opened on both ends when either first wants it; each end then tells the
/// other, exactly once, whether it can receive. Owned by the progress lock.
class ChannelSet::Slot final : public ChannelHost, public std::enable_shared_from_this<Slot> {
 public:
  enum class Answer { kYes, kNo, kNotYet };

  struct Obstacle {
    std::string reason;
    /// It may pass, as a time-out or a lack of descriptors does.
    bool unlucky = false;
    bool logged = false;
  };

  Slot(ChannelSet& set, std::uint16_t index, const ChannelFactory& factory);

  /// Whether this end can send between two devices. Opens and probes the channel to find out.
  Answer ask(Device source, Device target);
  /// Why it cannot, as far as that is known.
  [[nodiscard]] Obstacle* obstacle(Device source, Device target);
  [[nodiscard]] bool ruled_out() const { return obstacle_.has_value(); }
  [[nodiscard]] bool ended() const { return state_ == State::kEnded; }
  [[nodiscard]] bool can_receive() const { return state_ == State::kOpen && receives_ok_; }
  [[nodiscard]] ChannelUse describe() const;

  /// These pass a call on to the channel, unless that has completed the transfer or was aborted.
  void send(TransferId id, Ranges source, Completion done);
  void revoke(TransferId id);
  void recv(TransferId id, Ranges target, Completion done);
  void discard(TransferId id);
  /// If the channel cannot stop, returns false, and ends the pipe unless the transfer completes in 2 s.
  bool stop_receiving(TransferId id);

  void on_frame(FrameType type, Bytes body);
  void abort(const Error& reason);

  const std::uint16_t index;
  const ChannelFactory& factory;
  std::shared_ptr<Channel> channel;
  /// But for the bytes, which `use` has.
  ChannelMetrics meter;
  ChannelUse use;
  /// Set if it has ended because an end was out of descriptors or memory.
  std::optional<Clock::time_point> retry_at;

 private:
  enum class State { kUntried, kOpening, kOpen, kEnded };
  enum class Report : std::uint8_t { kReceiving = 1, kSendingOnly = 2, kGaveUp = 3 };

  struct Probe {
    bool over = false;
    std::optional<Obstacle> obstacle;
    Engine::TimerId deadline;
  };

  struct Transfer {
    Completion done;
    /// Set for a send, to measure its latency.
    std::optional<Clock::time_point> began;
  };
  using Transfers = Map<TransferId, Transfer>;

  Engine& engine() override { return engine_; }
  [[nodiscard]] const Config& config() const override { return set_.context_.config(); }
  [[nodiscard]] const Registry& registry() const override { return set_.context_.registry(); }
  [[nodiscard]] bool dialled() const override { return set_.terms_.dialling(); }
  void send_control(Bytes message) override { set_.link_.send(FrameType::kChannelControl, index, message); }
  void open_side(std::string_view transport, Transport::Load load, Gate::OnSide on_open) override;
  void opened(const Failure& cannot_receive) override;
  void probed(Device source, Device target, const Failure& obstacle) override;
  TransferId send_inner(Bytes note, Ranges source, Completion done) override;
  void revoke_inner(TransferId id) override;
  void recv_inner(InnerTransfer transfer, Ranges target, Completion done) override;
  void discard_inner(InnerTransfer transfer) override;
  bool stop_inner(InnerTransfer transfer) override;
  void note_staged(std::size_t bytes, std::string_view reason) override;
  void fail(const Error& reason) override;

  template <typename Action>
  void guard(Action action) {
    if (const Failure failure = attempt(ErrorKind::kInvalidArgument, action)) fail(*failure);
  }

  /// Enters the transfer in `table`, and gives the completion for the channel to call.
  Completion track(Transfers& table, TransferId id, Transfer transfer);
  void complete(Transfers& table, TransferId id, const Failure& failure);
  void on_probed(Device source, Device target, const Failure& obstacle);
  void open();
  void create();
  Gate::OnSide hand_over();
  void on_invite(WireReader& invitation);
  void on_report(WireReader& reader);
  void report(Report what, const Error& reason);
  void give_up(const Error& reason);
  void rule_out(const Error& reason);
  void decided();

  /// Not to be used once the slot has ended: a channel's completions keep the slot alive, but not the pipe.
  ChannelSet& set_;
  Engine& engine_;
  const std::shared_ptr<CompletionQueue> completions_;
  /// The transfers that the channel has yet to complete.
  Transfers sends_;
  Transfers receives_;
  /// The channel has called `fail`, so it gets no more frames.
  bool failed_ = false;
  bool completed_twice_ = false;
  State state_ = State::kUntried;
  Engine::TimerId deadline_;
  bool receives_ok_ = false;
  bool peer_reported_ = false;
  bool peer_receives_ = false;
  std::optional<Obstacle> obstacle_;
  std::map<std::pair<Device, Device>, Probe> probes_;

  /// While the factory prepares, which may outlast the pipe: leave to go on, and the frames that came early.
  std::shared_ptr<bool> preparing_;
  std::vector<std::pair<FrameType, std::vector<std::byte>>> early_;

  SideCall side_;
  const Transport* side_transport_ = nullptr;
  Transport::Load side_load_ = Transport::Load::kNone;
  Gate::OnSide on_side_;
  bool invited_ = false;
};

}  // namespace tensorway::detail
