#pragma once

#include <list>
#include <map>

#include "link/handshake.h"

namespace tensorway::detail {

/// Accepts connections at one address, and hands on those that have proved the secret. It stays open while it
/// has users: whoever made it, and the pipes that may need side connections. Owned by the progress lock.
class AuthListener : public std::enable_shared_from_this<AuthListener> {
 public:
  using OnPipe = Callback<void(std::shared_ptr<HandshakeIo>)>;
  using OnSide = Callback<void(std::unique_ptr<Connection>)>;

  AuthListener(Engine& engine, const Config& config, const Transport& transport,
               std::unique_ptr<Acceptor> acceptor);

  [[nodiscard]] const Transport& transport() const { return transport_; }
  [[nodiscard]] const std::string& address() const { return address_; }

  /// Accepts one side connection, which must show the token that this returns.
  Token invite(OnSide on_side) { return invited_.emplace(random_nonce(), std::move(on_side)).first->first; }
  void withdraw(const Token& token) { invited_.erase(token); }

  void add_user() { ++users_; }
  void remove_user();

  /// Takes the first connection of each new pipe. New pipes are refused while it is empty, or `backlog_full`.
  OnPipe on_pipe;
  std::function<bool()> backlog_full;
  /// Of a local alias: the listener on its TCP port, of which it is a user. So nobody can bind that port
  /// while its alias still leads here.
  std::shared_ptr<AuthListener> port_listener;

 private:
  struct PendingHandshake {
    std::shared_ptr<HandshakeIo> io;
    Clock::time_point began;
  };
  using Pending = std::list<PendingHandshake>::iterator;

  void on_ready();
  /// Drops one handshake that has taken too long. Returns false if there is none.
  bool evict_stale();
  void start_handshake(std::unique_ptr<Connection> connection);
  void hand_on(Pending handshake, const Token& token);
  [[nodiscard]] AuthStatus check(const Token& token) const;
  void drop(Pending handshake);
  void pause(Clock::duration time);
  /// An `important` line is a warning, unless there has just been one. Any other is for debugging.
  void log(bool important, std::string text);

  Engine& engine_;
  const Config& config_;
  const Transport& transport_;
  std::unique_ptr<Acceptor> acceptor_;
  const std::string address_;
  std::size_t users_ = 1;
  std::map<Token, OnSide> invited_;
  /// Oldest first.
  std::list<PendingHandshake> pending_;
  Engine::TimerId resume_timer_;
  std::size_t accepted_ = 0;
  Clock::time_point next_warning_;
  Clock::time_point flooded_until_;
};

/// Dials a side connection that the peer has invited with `token`. Under the progress lock; `close` the
/// result to give up. Throws as `Transport::connect` does.
std::shared_ptr<HandshakeIo> dial_side(Engine& engine, const Config& config, const Transport& transport,
                                       std::string_view address, Transport::Load load, const Token& token,
                                       AuthListener::OnSide on_side, Callback<void(const Error&)> on_failure);

}  // namespace tensorway::detail
