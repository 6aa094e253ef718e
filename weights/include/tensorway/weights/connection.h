#pragma once

#include <deque>

#include "tensorway/context.h"
#include "tensorway/weights/messages.h"
#include "tensorway/weights/parallel.h"

namespace tensorway::weights {

/// A buffer that owns `bytes`, for a message's body.
Buffer body_of(std::string bytes);
/// Uninitialised memory for a chunk, a delta or any other body. Throws `Overloaded`.
Buffer allocate_body(Context& context, std::size_t size);

/// The host in a URL such as "tcp://node0:9000", without brackets. Throws `InvalidArgument`.
std::string host_in(std::string_view url);
bool is_wildcard(std::string_view host);

/// The address at which this process serves the others of a job whose rank 0 is at `url`: that of the
/// configured interface, or else the one that reaches rank 0. Throws `InvalidArgument`.
std::string own_address(const Config& config, std::string_view url);
/// Equal for the processes of a job that are on one host and in one network namespace.
std::string own_host(const Config& config, std::string_view url);

/// One end of a pipe that carries `Message`s. Any thread may send; one at a time may receive.
class Connection {
 public:
  Connection(Context& context, Pipe pipe) : context_(context), pipe_(std::move(pipe)) {}
  Connection(Context& context, std::string_view url) : Connection(context, context.connect(url)) {}

  /// Never blocks, and never throws for a lost peer: the receiving side finds that out. A peer that has let
  /// the queue fill up is disconnected.
  template <typename T>
  void send(const T& message, const Buffer& body = {}) {
    send_bytes(metadata_of(message), body);
  }

  /// The next message, or nothing after about `patience`. Throws the pipe's error, and that of a `Refusal`.
  /// Pongs are skipped.
  std::optional<Message> poll(Clock::duration patience);
  Message receive(const StopCheck& check);
  /// Has a thread of the context call `callback` once `poll` may have something to return or throw.
  void on_ready(std::function<void()> callback);

  /// How many messages have been announced, pongs included. While it rises, the peer is alive.
  [[nodiscard]] std::uint64_t announced() const { return announced_; }
  /// Whether a pipe with no request under way has ended.
  [[nodiscard]] bool lost();
  [[nodiscard]] Pipe& pipe() { return pipe_; }

 private:
  struct Arrival {
    Message message;
    Future<void> received{};
  };

  void send_bytes(std::string_view metadata, const Buffer& body);
  Future<Descriptor>& next();
  void start_receives();

  Context& context_;
  Pipe pipe_;
  Future<Descriptor> next_;
  std::deque<Arrival> arrivals_;
  std::uint64_t announced_ = 0;
};

}  // namespace tensorway::weights
