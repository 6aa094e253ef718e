#pragma once

#include "link/auth_listener.h"
#include "pipe/limits.h"
#include "tensorway/detail/context_core.h"

namespace tensorway::detail {

/// What the two ends of a pipe have found out and agreed.
struct Negotiated {
  /// If set beforehand, the name that the peer must have.
  std::string peer_name;
  Reach distance = Reach::kNetwork;
  Limits peer_limits;
  /// The channels that both configured, in the dialler's order. A channel's place here is its slot.
  std::vector<std::string> channels;
  /// The transport of the control connection.
  const Transport* transport = nullptr;

  /// Of the first connection: its transport, and the address that was dialled or the listener that accepted.
  const Transport* dialled = nullptr;
  std::string dialled_address;
  std::shared_ptr<AuthListener> listener;

  [[nodiscard]] bool dialling() const { return listener == nullptr; }
};

/// Makes one more connection between the ends of a pipe: the accepting end invites, and the dialling end
/// dials. Owned by the progress lock, and to be closed before it is dropped.
class SideConnector {
 public:
  SideConnector(ContextCore& context, const Negotiated& negotiated)
      : context_(context), negotiated_(negotiated) {}

  /// `invite` writes the invitation that the peer's `answer` reads. Both throw if they fail at once.
  void invite(const Transport& transport, WireWriter& invitation, AuthListener::OnSide on_side);
  void answer(const Transport& transport, Transport::Load load, WireReader& invitation,
              AuthListener::OnSide on_side, Callback<void(const Error&)> on_failure);
  void close();

 private:
  ContextCore& context_;
  const Negotiated& negotiated_;
  std::shared_ptr<AuthListener> listener_;
  Token token_{};
  std::shared_ptr<HandshakeIo> io_;
};

/// From the handshake to a working control connection: the ends greet each other, then the accepting one
/// proposes transports, best first, until one connects. Owned by the progress lock.
class Setup {
 public:
  using OnOpen = Callback<void(std::unique_ptr<Connection> control)>;

  /// Fills in `negotiated`. Failures go to the handler of `io`.
  Setup(ContextCore& context, Negotiated& negotiated, std::shared_ptr<HandshakeIo> io, OnOpen on_open);

  /// Once the handshake is through.
  void greet();
  [[nodiscard]] std::size_t turns() const { return io_->turns(); }
  void close();

 private:
  void on_greeting(WireReader& greeting);
  void propose();
  void on_answer(WireReader& answer);
  void await_proposal();
  void on_proposal(WireReader& proposal);
  void decline(const Error& reason);
  void drop_moved();
  void finish();

  ContextCore& context_;
  Negotiated& negotiated_;
  std::shared_ptr<HandshakeIo> io_;
  OnOpen on_open_;
  /// The transports yet to be tried, the best last.
  std::vector<const Transport*> candidates_;
  /// Why no transport has worked so far.
  std::string obstacles_;
  /// The transports that failed, each with its line for the log.
  std::vector<std::pair<std::string, std::string>> passed_over_;
  SideConnector side_;
  /// The connection that takes over from the first one, if the transport changes.
  std::unique_ptr<Connection> moved_;
};

}  // namespace tensorway::detail
