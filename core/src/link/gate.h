#pragma once

#include <list>
#include <map>
#include <memory>

#include "link/handshake.h"

namespace tensorway::detail {

/// A listening address, and the handshakes of those who knock on it. Only a connection that has proved the
/// secret gets past it. Owned by the progress lock.
///
/// It stays open for as long as it has users: its listener, and the pipes that may need side connections.
class Gate : public std::enable_shared_from_this<Gate> {
 public:
  using OnPipe = Callback<void(std::shared_ptr<Dialogue>)>;
  using OnSide = Callback<void(std::unique_ptr<Connection>)>;

  /// Its maker is the first user.
  Gate(Engine& engine, const Config& config, const Transport& transport, std::unique_ptr<Acceptor> acceptor);

  [[nodiscard]] const Transport& transport() const { return transport_; }
  [[nodiscard]] const std::string& address() const { return address_; }

  /// Without a handler, new pipes are refused.
  void on_pipe(OnPipe handler) { on_pipe_ = std::move(handler); }
  /// `full` is asked only while there is a handler.
  void turn_pipes_away_while(std::function<bool()> full) { full_ = std::move(full); }

  /// Admits one connection that shows the token.
  Token invite(OnSide on_side);
  void withdraw(const Token& token) { invited_.erase(token); }

  void add_user() { ++users_; }
  void remove_user();

 private:
  struct Knock {
    std::shared_ptr<Dialogue> dialogue;
    Clock::time_point began;
  };
  using Knocks = std::list<Knock>;

  void on_ready();
  /// Dismisses a handshake that has had its chance, if there is one.
  bool make_way();
  void greet(std::unique_ptr<Connection> connection);
  void admit(Knocks::iterator knock, const Token& token);
  [[nodiscard]] Verdict judge(const Token& token) const;
  void dismiss(Knocks::iterator knock);
  void pause(Clock::duration time);

  Engine& engine_;
  const Config& config_;
  const Transport& transport_;
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
  std::size_t users_ = 1;
  OnPipe on_pipe_;
  std::function<bool()> full_;
  std::map<Token, OnSide> invited_;
  /// Oldest first.
  Knocks knocks_;
  Engine::TimerId resume_;
  std::size_t accepted_ = 0;
  bool starved_ = false;
  Clock::time_point next_warning_;
  Clock::time_point flooded_until_;
};

/// Reaches another process's gate for a side connection. Owned by the progress lock; `close` the result to
/// give up. Throws as `Transport::connect` does.
std::shared_ptr<Dialogue> dial_side(Engine& engine, const Config& config, const Transport& transport,
                                    std::string_view address, Transport::Load load, const Token& token,
                                    Gate::OnSide on_side, Callback<void(const Error&)> on_failure);

}  // namespace tensorway::detail
