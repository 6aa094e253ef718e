#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"
#include "tls/credentials.h"

namespace tensorway::transports {

/// TLS over another connection, which makes all the system calls. It turns writable once each end has
/// accepted the other's certificate.
///
/// A writer without the progress lock cannot ask to hear when the socket has room again. So while ciphertext
/// is left over, `write` does not admit to the last byte that it has taken, and its caller has to come back.
class TlsConnection final : public Connection, Connection::Observer, Pollable {
 public:
  TlsConnection(Engine& engine, TlsSession session, std::unique_ptr<Connection> socket, bool dialling);

  void want(Readiness events) override;
  std::size_t read(std::span<const iovec> into) override;
  std::size_t write(std::span<const iovec> from) override;
  void close() override;
  [[nodiscard]] std::size_t undelivered() const override { return unsent_ + socket_->undelivered(); }
  [[nodiscard]] std::string peer_address() const override;
  [[nodiscard]] std::string binding() const override { return binding_; }

 private:
  /// In TLS 1.3 a dialler finishes before its certificate is judged, so the acceptor confirms with one byte.
  enum class Stage { kNegotiating, kConfirming, kFlushing, kUp, kRefused };

  static const BIO_METHOD* bio_method();
  static int bio_read(BIO* bio, char* data, std::size_t size, std::size_t* moved);
  static int bio_write(BIO* bio, const char* data, std::size_t size, std::size_t* moved);

  void on_ready(Readiness ready) override;
  bool poll() override;
  bool arm() override { return false; }
  void disarm() override {}
  /// Has this polled for as long as it holds input that is wanted, of which the socket says nothing.
  void update_polling();

  void shake_hands();
  void refuse(const Error& reason);
  [[nodiscard]] bool up() const;
  /// Whether OpenSSL's `result` is a success, rather than a wait for input. Throws if it is neither.
  bool succeeded(int result);
  [[nodiscard]] Error take_failure() const;

  /// Decrypts up to one record.
  std::size_t open_record(std::span<std::byte> into);
  void seal_record(Bytes plain);
  /// Returns whether the socket has taken all ciphertext.
  bool flush();

  Engine& engine_;
  const std::unique_ptr<Connection> socket_;
  const bool dialling_;
  Readiness wanted_;
  bool polled_ = false;
  bool closed_ = false;

  // Constant once the connection is up or refused, so unlocked readers and writers may look.
  Stage stage_ = Stage::kNegotiating;
  std::string binding_;

  /// Owns the next three. It is held for one record at a time.
  std::mutex mutex_;
  const TlsSession session_;
  std::vector<std::byte> sealed_;
  /// Why nothing more can be read.
  Failure ended_;
  std::atomic<bool> holds_input_ = false;

  // The writer's.
  std::vector<std::byte> gathered_;
  std::vector<std::byte> sending_;
  std::atomic<std::size_t> unsent_ = 0;
  bool owes_a_byte_ = false;
  std::uint64_t records_ = 0;
};

}  // namespace tensorway::transports
