#pragma once

#include "pipe/pipe_state.h"

namespace tensorway::detail {

class ChannelSet;

/// One channel of a pipe. It is opened on both ends when either first wants it; each end then tells the
/// other, exactly once, whether it can receive. Owned by the progress lock.
class ChannelSlot final : public ChannelHost, public std::enable_shared_from_this<ChannelSlot> {
 public:
  enum class Usability { kUsable, kUnusable, kUnknown };

  /// Why the channel is unusable.
  struct Obstacle {
    explicit Obstacle(const Error& error);

    std::string reason;
    /// Whether it may pass, as a time-out or a lack of descriptors does.
    bool transient;
    bool logged = false;
  };

  ChannelSlot(PipeState& pipe, ChannelSet& set, std::uint16_t index, const ChannelFactory& factory);

  /// Whether this end can send between two devices. Opens and probes the channel to find out, and calls
  /// `ChannelSet::route` when that is over.
  Usability try_use(Device source, Device target);
  /// Null if none is known, or the channel is not meant for these devices.
  [[nodiscard]] Obstacle* obstacle(Device source, Device target);
  /// Whether this end cannot send through it, whatever the devices.
  [[nodiscard]] bool ruled_out() const { return obstacle_.has_value(); }
  [[nodiscard]] bool ended() const { return state_ == State::kEnded; }
  [[nodiscard]] bool can_receive() const { return state_ == State::kOpen && can_receive_; }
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
  const std::string name{factory.name()};
  std::shared_ptr<Channel> channel;
  ChannelMetrics metrics;
  /// When to try the channel again. Set if it has ended because an end was out of descriptors or memory.
  std::optional<Clock::time_point> retry_at;

 private:
  enum class State { kUntried, kPreparing, kOpening, kOpen, kEnded };
  enum class Report : std::uint8_t { kReceiving = 1, kSendingOnly = 2, kGaveUp = 3 };

  struct Probe {
    bool answered = false;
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
  [[nodiscard]] const Config& config() const override { return pipe_.config; }
  [[nodiscard]] const Registry& registry() const override { return pipe_.context->registry(); }
  [[nodiscard]] bool dialled() const override { return pipe_.negotiated.dialling(); }
  [[nodiscard]] std::string job_interface() const override {
    return pipe_.context->job_interface(pipe_.negotiated.distance);
  }
  void send_control(Bytes message) override { pipe_.link.send(FrameType::kChannelControl, index, message); }
  void open_side(std::string_view transport, Transport::Load load, AuthListener::OnSide on_open) override;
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
  void fail_on_throw(Action action) {
    if (const Failure failure = attempt(ErrorKind::kInvalidArgument, action)) fail(*failure);
  }

  /// Enters the transfer in `table`, and gives the completion for the channel to call.
  Completion track(Transfers& table, TransferId id, Transfer transfer);
  void complete(Transfers& table, TransferId id, const Failure& failure);
  void open();
  void create();
  void on_invite(WireReader& invitation);
  void dial(const Transport& transport);
  void on_side(std::unique_ptr<Connection> side);
  void on_report(WireReader& reader);
  void report(Report what, const Error& reason);
  /// Tells the peer that the channel cannot open, and ends it.
  void give_up(const Error& reason);
  /// Lets waiting transfers go on. With an obstacle, this end will not send through the channel.
  void on_decided(const Failure& obstacle);

  /// Not to be used once the slot has ended: a channel's completions keep the slot alive, but not the pipe.
  PipeState& pipe_;
  ChannelSet& set_;
  Engine& engine_ = pipe_.engine;
  const std::shared_ptr<CompletionQueue> completions_ = pipe_.completions;

  State state_ = State::kUntried;
  Engine::TimerId open_deadline_;
  bool can_receive_ = false;
  std::optional<Report> peer_report_;
  /// The channel has called `fail`, so it gets no more frames.
  bool failed_ = false;
  bool completed_twice_ = false;
  std::optional<Obstacle> obstacle_;
  std::map<std::pair<Device, Device>, Probe> probes_;
  /// Frames that came while the factory was preparing.
  std::vector<std::pair<FrameType, std::vector<std::byte>>> early_frames_;
  /// The transfers that the channel has yet to complete.
  Transfers sends_;
  Transfers receives_;
  std::uint64_t bytes_staged_ = 0;

  SideConnector side_{*pipe_.context, pipe_.negotiated};
  /// Set while the dialling end waits for the invitation to a side connection.
  const Transport* side_transport_ = nullptr;
  Transport::Load side_load_ = Transport::Load::kNone;
  AuthListener::OnSide on_side_;
  /// The latest invitation, kept to dial again.
  std::vector<std::byte> invitation_;
  Engine::TimerId redial_timer_;
};

}  // namespace tensorway::detail
