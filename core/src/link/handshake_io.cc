#include "link/handshake_io.h"

#include <fmt/format.h>

namespace tensorway::detail {

HandshakeIo::HandshakeIo(Engine& engine, std::unique_ptr<Connection> connection, Clock::duration timeout,
                         Callback<void(const Error&)> on_failure)
    : engine_(engine), connection_(std::move(connection)), on_failure_(std::move(on_failure)) {
  connection_->observe(*this);
  deadline_ = engine.start_timer(timeout, [this, timeout] {
    fail(PeerLost(fmt::format("no answer within {:g} s (connect_timeout_s)",
                              std::chrono::duration<double>(timeout).count())));
  });
}

void HandshakeIo::write(Bytes bytes) {
  output_ += chars_of(bytes);
  update_wants();
}

void HandshakeIo::expect(std::size_t size, Callback<void(Bytes)> then) {
  input_.assign(size, {});
  filled_ = 0;
  then_ = std::move(then);
  update_wants();
}

void HandshakeIo::write_message(const WireWriter& message) {
  write(bytes_of(static_cast<std::uint32_t>(message.bytes().size())));
  write(message.bytes());
}

void HandshakeIo::expect_message(Callback<void(WireReader&)> then) {
  expect(sizeof(std::uint32_t), [this, then = std::move(then)](Bytes prefix) mutable {
    const auto size = WireReader(prefix).get<std::uint32_t>();
    if (size > kMaxMessageBytes)
      throw InvalidMessage(fmt::format("a greeting of {} bytes is too long", size));
    expect(size, [then = std::move(then)](Bytes body) {
      WireReader reader(body);
      then(reader);
    });
  });
}

void HandshakeIo::update_wants() {
  if (!connection_) return;
  // With nothing to read, wait for writability instead, which runs the continuation at once.
  const bool writing = !output_.empty() || (then_ && input_.empty());
  connection_->want({.read = !writing && then_, .write = writing});
}

void HandshakeIo::on_ready(Readiness /*ready*/) {
  if (const Failure failure = attempt(ErrorKind::kPeerLost, [this] { advance(); })) return fail(*failure);
  update_wants();
}

void HandshakeIo::advance() {
  if (!output_.empty())
    output_.erase(0, connection_->write(std::array{iovec{output_.data(), output_.size()}}));
  if (!output_.empty() || !then_) return;
  if (filled_ < input_.size())
    filled_ += connection_->read(std::array{piece_of(Bytes(input_).subspan(filled_))});
  if (filled_ < input_.size()) return;
  ++turns_;
  // Both are taken out first, because the continuation may set the next ones.
  std::exchange(then_, {})(std::exchange(input_, {}));
}

std::unique_ptr<Connection> HandshakeIo::release() {
  engine_.cancel_timer(deadline_);
  if (connection_) connection_->want({});
  return std::move(connection_);
}

void HandshakeIo::close() {
  if (std::shared_ptr<Connection> connection = release()) {
    connection->close();
    engine_.dispose(std::move(connection));
  }
}

void HandshakeIo::fail(const Error& error) {
  if (!connection_) return;
  close();
  on_failure_(error);
}

}  // namespace tensorway::detail
