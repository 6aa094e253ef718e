#pragma once

#include "pipe/heartbeat.h"
#include "pipe/receiver.h"
#include "pipe/sender.h"

namespace tensorway::detail {

/// One end of a pipe: its life from set-up to goodbye, and the dispatch of its frames. Owned by the progress
/// lock, and kept alive by its context until it has ended.
class PipeCore final : public PipeEnd, FrameLink::Handler {
 public:
  PipeCore(const std::shared_ptr<ContextCore>& context, std::string label);

  /// Connects, unless it is given a `connection` to `address`. Throws `InvalidArgument` for a malformed one.
  void dial(const Transport& transport, std::string_view address, std::string peer_name,
            std::shared_ptr<Sink> sink, std::unique_ptr<Connection> connection = nullptr);
  /// After `dial` of the local alias of `url`: dials `url` itself if the alias hangs up without a word, as it
  /// does if the listener may not map shared memory.
  void fall_back_to(std::string_view url) { fallback_url_ = url; }
  void accept(std::shared_ptr<AuthListener> listener, std::shared_ptr<HandshakeIo> io,
              std::shared_ptr<Sink> sink);

  [[nodiscard]] const std::string& peer_name() const override { return pipe_.negotiated.peer_name; }
  [[nodiscard]] const std::string& peer_label() const override {
    return pipe_.negotiated.peer_name.empty() ? pipe_.label : pipe_.negotiated.peer_name;
  }
  [[nodiscard]] PipeInfo info() const override;
  PeerMetrics* meter() override { return pipe_.config.metrics ? &pipe_.metrics : nullptr; }
  [[nodiscard]] PeerMetrics metrics() const;
  [[nodiscard]] bool fell_silent() const override { return fell_silent_; }

  Future<void> room(Timeout timeout) override { return sender_.room(timeout, /*holds_a_thread=*/true); }
  Future<void> room_later() override { return sender_.room({}, /*holds_a_thread=*/false); }
  Operation<void> send(const Envelope& envelope, Timeout timeout,
                       Callback<void(const Error&)> on_failure) override {
    return sender_.send(envelope, timeout, std::move(on_failure));
  }
  void expire(const Future<void>& sent) override { sender_.expire(sent); }
  void when_started(const std::shared_ptr<Incoming>& message, Task then) override {
    Receiver::when_started(*message, std::move(then));
  }
  Future<void> receive(const std::shared_ptr<Incoming>& message, std::span<const Buffer> targets,
                       const std::shared_ptr<StreamEvents>& stream_events, Completion on_result) override {
    return receiver_.receive(message, targets, stream_events, std::move(on_result));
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

  void set_up(std::shared_ptr<HandshakeIo> io);
  void on_open(std::unique_ptr<Connection> control);
  void on_setup_failed(const Error& error);
  void watch_dial(int silent_ticks);
  void on_silence();
  /// Ends the pipe, with an error that names the peer.
  void fail(const Error& error);
  void linger();
  /// Fails everything pending, and tells the sink.
  void abort(const Error& reason);
  void end(const Error& reason);

  void on_frame(const FrameHeader& header, Bytes body) override;
  void on_flushed() override { sender_.on_flushed(); }
  void on_broken(const Error& error) override;

  PipeState pipe_;
  State state_ = State::kSettingUp;
  bool was_open_ = false;
  bool fell_silent_ = false;
  std::shared_ptr<Sink> sink_;
  /// For the set-up at first, and for lingering at the end.
  Engine::TimerId timer_;
  std::shared_ptr<Setup> setup_;
  std::string fallback_url_;
  Heartbeat heartbeat_{pipe_.engine, pipe_.link, pipe_.config.peer_timeout};
  ChannelSet channels_{pipe_};
  Sender sender_{pipe_, channels_};
  Receiver receiver_{pipe_, channels_};
};

}  // namespace tensorway::detail
