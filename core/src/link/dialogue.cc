#include "link/dialogue.h"

#include <fmt/format.h>

namespace tensorway::detail {
namespace {

constexpr std::uint32_t kLargestMessage = 64 << 10;

}  // namespace

Dialogue::Dialogue(Engine& engine, std::unique_ptr<Connection> connection, Clock::duration timeout,
                   Callback<void(const Error&)> on_failure)
    : engine_(engine), connection_(std::move(connection)), on_failure_(std::move(on_failure)) {
  connection_->observe(*this);
  deadline_ = engine.start_timer(timeout, [this, timeout] {
    fail(PeerLost(fmt::format("no answer within {:g} s (connect_timeout_s)",
                              std::chrono::duration<double>(timeout).count())));
  });
}

void Dialogue::say(Bytes bytes) {
  output_.insert(output_.end(), bytes.begin(), bytes.end());
  update_wants();
}

void Dialogue::expect(std::size_t size, Callback<void(Bytes)> then) {
  input_.assign(size, {});
  filled_ = 0;
  then_ = std::move(then);
  update_wants();
}

void Dialogue::say_message(const WireWriter& message) {
  say(bytes_of(static_cast<std::uint32_t>(message.bytes().size())));
  say(message.bytes());
}

void Dialogue::expect_message(Callback<void(WireReader&)> then) {
  expect(sizeof(std::uint32_t), [this, then = std::move(then)](Bytes prefix) mutable {
    const auto size = WireReader(prefix).get<std::uint32_t>();
    if (size > kLargestMessage) throw InvalidMessage(fmt::format("a greeting of {} bytes is too long", size));
    expect(size, [then = std::move(then)](Bytes body) {
      WireReader reader(body);
      then(reader);
    });
  });
}

void Dialogue::update_wants() {
  if (!connection_) return;
  // With nothing to read, being writable is what brings the continuation its turn.
  const bool writing = !output_.empty() || (then_ && input_.empty());
  connection_->want({.read = !writing && then_, .write = writing});
}

void Dialogue::on_ready(Readiness /*ready*/) {
  if (const Failure failure = attempt(ErrorKind::kPeerLost, [this] { advance(); })) return fail(*failure);
  update_wants();
}

void Dialogue::advance() {
  if (!output_.empty()) {
    const std::size_t written = connection_->write(std::array{piece_of(output_)});
    output_.erase(output_.begin(), output_.begin() + static_cast<std::ptrdiff_t>(written));
  }
  if (!output_.empty() || !then_) return;
  if (filled_ < input_.size())
    filled_ += connection_->read(std::array{piece_of(Bytes(input_).subspan(filled_))});
  if (filled_ < input_.size()) return;
  ++turns_;
  const std::vector<std::byte> heard = std::move(input_);
  const Callback<void(Bytes)> then = std::move(then_);
  then(heard);
}

std::unique_ptr<Connection> Dialogue::release() {
  engine_.cancel_timer(deadline_);
  if (connection_) connection_->want({});
  return std::move(connection_);
}

void Dialogue::close() {
  if (std::shared_ptr<Connection> connection = release()) {
    connection->close();
    engine_.dispose(std::move(connection));
  }
}

void Dialogue::fail(const Error& error) {
  if (!connection_) return;
  close();
  on_failure_(error);
}

}  // namespace tensorway::detail
