#pragma once

#include <memory>
#include <vector>

#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"

namespace tensorway::detail {

/// Turn-taking on a new connection, under one deadline. It reads exactly what it is told to expect, so the
/// connection can be handed on with nothing swallowed. Owned by the progress lock.
///
/// Continuations never run from inside the call that sets them, and what they throw fails the dialogue.
/// They may dispose of it.
class Dialogue final : Connection::Observer {
 public:
  Dialogue(Engine& engine, std::unique_ptr<Connection> connection, Clock::duration timeout,
           Callback<void(const Error&)> on_failure);
  Dialogue(const Dialogue&) = delete;
  Dialogue& operator=(const Dialogue&) = delete;
  ~Dialogue() = default;

  void on_failure(Callback<void(const Error&)> handler) { on_failure_ = std::move(handler); }

  void say(Bytes bytes);
  /// Continues once all that was said is written and `size` bytes, possibly none, are read.
  void expect(std::size_t size, Callback<void(Bytes)> then);

  /// The same with a length in front, for use once the peer has proved the secret.
  void say_message(const WireWriter& message);
  void expect_message(Callback<void(WireReader&)> then);

  /// Either of these ends the dialogue, without a call to `on_failure`.
  std::unique_ptr<Connection> release();
  void close();

  /// Rises for as long as the dialogue gets on.
  [[nodiscard]] std::size_t turns() const { return turns_; }
  [[nodiscard]] std::string peer_address() const { return connection_->peer_address(); }
  [[nodiscard]] std::string binding() const { return connection_->binding(); }

  /// Both ends' openings and the `binding`, once those are known: ties a proof to this one connection.
  std::vector<std::byte> transcript;

 private:
  void on_ready(Readiness ready) override;
  void advance();
  void fail(const Error& error);
  void update_wants();

  Engine& engine_;
  std::unique_ptr<Connection> connection_;
  Callback<void(const Error&)> on_failure_;
  Engine::TimerId deadline_;
  std::vector<std::byte> output_;
  std::vector<std::byte> input_;
  std::size_t filled_ = 0;
  std::size_t turns_ = 0;
  Callback<void(Bytes)> then_;
};

}  // namespace tensorway::detail
