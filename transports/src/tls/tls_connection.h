#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"
#include "tls/credentials.h"

namespace tensorway::transports {

/// TLS over another connection, which makes all the system calls. It turns writable once both ends have
/// finished the handshake. Owned as any `Connection` is.
///
/// While encrypted bytes wait for the socket, `write` reports one byte too few. So the caller calls it again,
/// which sends them. The connection cannot do that itself, since `want` needs the lock and `write` does not.
class TlsConnection final : public Connection, Connection::Observer, Pollable {
 public:
  TlsConnection(Engine& engine, TlsSession session, std::unique_ptr<Connection> socket, bool dialling);

  void want(Readiness events) override;
  std::size_t read(std::span<const iovec> into) override;
  std::size_t write(std::span<const iovec> from) override;
  void close() override;
  [[nodiscard]] int descriptor() const override { return socket_->descriptor(); }
  [[nodiscard]] std::size_t undelivered() const override { return unsent_bytes_ + socket_->undelivered(); }
  [[nodiscard]] std::string peer_address() const override;
  [[nodiscard]] std::string binding() const override { return binding_; }

 private:
  /// The acceptor confirms the handshake with one byte, since in TLS 1.3 the dialler finishes before its
  /// certificate is checked.
  enum class Stage { kNegotiating, kConfirming, kFlushing, kOpen, kFailed };

  static const BIO_METHOD* bio_method();
  static int bio_read(BIO* bio, char* data, std::size_t size, std::size_t* moved);
  static int bio_write(BIO* bio, const char* data, std::size_t size, std::size_t* moved);
  void fill_input();

  void on_ready(Readiness ready) override;
  bool poll() override;
  bool arm() override { return false; }
  void disarm() override {}
  /// Has the engine poll this connection while it has buffered input or a failure to report, since the
  /// socket does not become ready for those.
  void update_polling();

  void advance_handshake();
  void fail_handshake(const Error& reason);
  /// Throws if the handshake has failed.
  [[nodiscard]] bool is_open() const;
  /// Whether OpenSSL's `result` is a success, rather than a wait for input. Throws if it is neither.
  bool succeeded(int result);
  [[nodiscard]] Error take_failure() const;

  /// Decrypts up to one record.
  std::size_t decrypt_record(std::span<std::byte> into);
  void encrypt_record(Bytes plain);
  /// Returns whether the socket has taken all ciphertext.
  bool flush();

  Engine& engine_;
  const std::unique_ptr<Connection> socket_;
  const bool dialling_;
  Readiness wanted_;
  bool polled_ = false;
  bool closed_ = false;

  // Constant once the handshake is over, so readers and writers need no lock for them.
  Stage stage_ = Stage::kNegotiating;
  std::string binding_;

  /// Owns the next five members. Held for one record at a time.
  std::mutex mutex_;
  const TlsSession session_;
  /// Records as the socket gave them, and the part that OpenSSL has not yet asked for. OpenSSL's own
  /// read-ahead would move all that is unread to the front of its buffer for every record.
  detail::Vector<std::byte> input_;
  Bytes unread_;
  /// Records that OpenSSL has produced, and that `flush` has not yet taken.
  std::vector<std::byte> encrypted_;
  Failure read_failure_;
  /// Whether `read` has bytes or a failure to give, even if the socket has nothing.
  std::atomic<bool> has_input_ = false;

  // Owned by the writer.
  /// Plain text from small pieces, which share a record.
  std::vector<std::byte> partial_record_;
  /// Records on their way to the socket, which has taken all but the last `unsent_bytes_`.
  std::vector<std::byte> sending_;
  std::atomic<std::size_t> unsent_bytes_ = 0;
  bool last_byte_unreported_ = false;
  std::uint64_t records_written_ = 0;
};

}  // namespace tensorway::transports
