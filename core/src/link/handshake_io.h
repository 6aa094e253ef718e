#pragma once

#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"

namespace tensorway::detail {

/// Writes and reads the set-up messages of a new connection, under one deadline. It reads no more than it is
/// told to expect, so the connection can be handed on with its later bytes intact. Owned by the progress
/// lock.
///
/// A continuation never runs inside the call that sets it. What it throws goes to `on_failure`, and it may
/// dispose of this object.
class HandshakeIo final : Connection::Observer {
 public:
  HandshakeIo(Engine& engine, std::unique_ptr<Connection> connection, Clock::duration timeout,
              Callback<void(const Error&)> on_failure);
  HandshakeIo(const HandshakeIo&) = delete;
  HandshakeIo& operator=(const HandshakeIo&) = delete;

  void on_failure(Callback<void(const Error&)> handler) { on_failure_ = std::move(handler); }

  void write(Bytes bytes);
  /// Continues once all output is written and `size` bytes, possibly none, have been read.
  void expect(std::size_t size, Callback<void(Bytes)> then);

  /// The same with a length in front, for use once the peer has proved the secret.
  void write_message(const WireWriter& message);
  void expect_message(Callback<void(WireReader&)> then);

  /// Either of these ends the exchange, without a call to `on_failure`.
  std::unique_ptr<Connection> release();
  void close();

  /// How many `expect`s have been completed: a measure of progress.
  [[nodiscard]] std::size_t turns() const { return turns_; }
  [[nodiscard]] std::string peer_address() const { return connection_->peer_address(); }
  [[nodiscard]] std::string binding() const { return connection_->binding(); }

  /// Both ends' openings and the `binding`, once known. Every proof covers it.
  WireWriter transcript;

 private:
  static constexpr std::uint32_t kMaxMessageBytes = 64 << 10;

  void on_ready(Readiness ready) override;
  void advance();
  void fail(const Error& error);
  void update_wants();

  Engine& engine_;
  std::unique_ptr<Connection> connection_;
  Callback<void(const Error&)> on_failure_;
  Engine::TimerId deadline_;
  std::string output_;
  std::vector<std::byte> input_;
  std::size_t filled_ = 0;
  std::size_t turns_ = 0;
  Callback<void(Bytes)> then_;
};

}  // namespace tensorway::detail
