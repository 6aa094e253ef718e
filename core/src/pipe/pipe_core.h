#pragma once

#include "pipe/pulse.h"
#include "pipe/receiver.h"
#include "pipe/sender.h"

namespace tensorway::detail {

/// One end of a pipe: its life from set-up to goodbye, and the dispatch of its frames. Owned by the progress
/// lock, and kept alive by its context until it has ended.
class PipeCore final : public PipeEnd, FrameLink::Handler, ChannelSet::Owner {
 public:
  PipeCore(std::shared_ptr<ContextCore> context, std::string label);

  /// Throws `InvalidArgument` for a malformed address.
  void dial(const Transport& transport, std::string_view address, std::string peer_name,
            std::shared_ptr<Sink> sink);
  void accept(std::shared_ptr<Gate> gate, std::shared_ptr<Dialogue> dialogue, std::shared_ptr<Sink> sink);

  [[nodiscard]] const std::string& peer_name() const override { return terms_.peer_name; }
  [[nodiscard]] const std::string& peer_label() const override {
    return terms_.peer_name.empty() ? label_ : terms_.peer_name;
  }
  [[nodiscard]] PipeInfo info() const override;
  PeerMetrics* meter() override { return context_->config().metrics ? &meter_ : nullptr; }
  [[nodiscard]] PeerMetrics metrics() const;
  [[nodiscard]] bool fell_silent() const override { return fell_silent_; }

  Future<void> room(Timeout timeout) override { return sender_.room(timeout); }
  Future<void> room_later() override { return sender_.room_later(); }
  Operation<void> send(const Envelope& envelope, Timeout timeout,
                       Callback<void(const Error&)> on_failure) override;
  void expire(const Future<void>& sent) override { sender_.expire(sent); }
  void when_started(const std::shared_ptr<Incoming>& message, Task then) override {
    Receiver::when_started(*message, std::move(then));
  }
  Future<void> receive(const std::shared_ptr<Incoming>& message, std::span<const Buffer> targets,
                       const std::shared_ptr<Marks>& marks, Completion on_result) override {
    return receiver_.receive(message, targets, marks, std::move(on_result));
  }
  void discard(const std::shared_ptr<Incoming>& message) override { receiver_.discard(message); }
  void stop_receiving(const std::shared_ptr<Incoming>& message, const Error& reason) override {
    receiver_.stop(message, reason);
  }
  void return_credit(const Incoming& message) override { receiver_.return_credit(message); }
  void close(const Error& reason) override;

 private:
  /// Lingering: closed here, but still flushing and draining, because closing a socket with unread input
  /// would destroy what the peer has yet to read.
  enum class State { kSettingUp, kOpen, kLingering, kEnded };

  void set_up(std::shared_ptr<Dialogue> dialogue);
  void on_open(std::unique_ptr<Connection> control);
  void on_setup_failed(const Error& error);
  void watch_dial(int silent_ticks);
  void on_silence();
  void linger();
  /// Fails everything pending, and tells the sink.
  void abort(const Error& reason);
  void end(const Error& reason);

  void on_message(Bytes body);
  void on_frame(const FrameHeader& header, Bytes body) override;
  void on_flushed() override { sender_.on_flushed(); }
  void on_broken(const Error& error) override;

  void on_routes_changed() override { sender_.route(); }

  void on_channel_failed(const Error& error) override;
  [[nodiscard]] const std::string& label() const override { return label_; }

  const std::shared_ptr<ContextCore> context_;
  Engine& engine_;
  /// The peer, as errors call it.
  std::string label_;
  State state_ = State::kSettingUp;
  bool was_open_ = false;
  bool fell_silent_ = false;
  std::shared_ptr<Sink> sink_;
  Engine::TimerId timer_;
  Terms terms_;
  PeerMetrics meter_;
  std::shared_ptr<Setup> setup_;
  FrameLink link_;
  Pulse pulse_;
  ChannelSet channels_;
  Sender sender_;
  Receiver receiver_;
};

}  // namespace tensorway::detail
