#include "tls/tls_connection.h"

#include <fmt/format.h>
#include <openssl/err.h>

#include <array>

namespace tensorway::transports {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
/// Plain text that is encrypted for one system call. It stays in the L2 cache, and with the records' own
/// bytes it is just under four of the kernel's 64 KiB packets, so that no tiny fifth one follows.
constexpr std::size_t kBatchBytes = 15 * kRecordBytes;
/// The most that one system call reads.
constexpr std::size_t kInputBytes = 16 * kRecordBytes;
/// OpenSSL never changes a key by itself, and AES-GCM is safe for only about 2^24 records under one.
constexpr std::uint64_t kRecordsPerKey = 4096;

constexpr std::array<std::uint8_t, 7> kProtocolVersionAlert{21, 3, 3, 0, 2, 2, 70};

bool concerns_a_certificate(int alert) {
  return (alert >= SSL_AD_BAD_CERTIFICATE && alert <= SSL_AD_CERTIFICATE_UNKNOWN) ||
         alert == SSL_AD_UNKNOWN_CA || alert == SSL_AD_DECRYPT_ERROR;
}

}  // namespace

const BIO_METHOD* TlsConnection::bio_method() {
  // Never freed, since a connection may last until the process exits.
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "tensorway");
    if (made == nullptr) throw Overloaded("cannot start TLS: " + take_openssl_error());
    BIO_meth_set_read_ex(made, bio_read);
    BIO_meth_set_write_ex(made, bio_write);
    BIO_meth_set_ctrl(made,
                      [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return made;
  }();
  return method;
}

int TlsConnection::bio_read(BIO* bio, char* data, std::size_t size, std::size_t* moved) {
  auto& self = *static_cast<TlsConnection*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  if (self.unread_.empty()) self.read_failure_ = attempt(ErrorKind::kPeerLost, [&] { self.fill_input(); });
  *moved = chars_of(self.unread_).copy(data, size);
  self.unread_ = self.unread_.subspan(*moved);
  if (*moved > 0) return 1;
  // OpenSSL is told to retry at the end of the stream too. `succeeded` then throws the socket's own error.
  BIO_set_retry_read(bio);
  return 0;
}

void TlsConnection::fill_input() {
  input_.resize(kInputBytes);
  unread_ = Bytes(input_).first(socket_->read(std::array{piece_of(input_)}));
}

int TlsConnection::bio_write(BIO* bio, const char* data, std::size_t size, std::size_t* moved) {
  std::vector<std::byte>& encrypted = static_cast<TlsConnection*>(BIO_get_data(bio))->encrypted_;
  const Bytes bytes = std::as_bytes(std::span(data, size));
  *moved =
      attempt(ErrorKind::kPeerLost, [&] { encrypted.insert(encrypted.end(), bytes.begin(), bytes.end()); })
          ? 0
          : size;
  return *moved == size ? 1 : 0;
}

TlsConnection::TlsConnection(Engine& engine, TlsSession session, std::unique_ptr<Connection> socket,
                             bool dialling)
    : engine_(engine), socket_(std::move(socket)), dialling_(dialling), session_(std::move(session)) {
  BIO* bio = nullptr;
  attempt(ErrorKind::kPeerLost, [&] {
    const OpenSslScope scope;
    bio = BIO_new(bio_method());
  });
  if (bio == nullptr) {
    socket_->close();
    throw Overloaded("cannot start TLS: out of memory");
  }
  BIO_set_data(bio, this);
  SSL_set_bio(session_.get(), bio, bio);
  dialling ? SSL_set_connect_state(session_.get()) : SSL_set_accept_state(session_.get());
  socket_->observe(*this);
  socket_->want({.read = !dialling, .write = dialling});
}

void TlsConnection::want(Readiness events) {
  wanted_ = events;
  if (stage_ == Stage::kOpen) socket_->want(events);
  update_polling();
}

void TlsConnection::close() {
  closed_ = true;
  socket_->close();
  update_polling();
}

std::string TlsConnection::peer_address() const {
  const std::string address = socket_->peer_address();
  return "tls" + address.substr(address.find(':'));
}

void TlsConnection::on_ready(Readiness ready) {
  if (stage_ == Stage::kOpen) {
    observer_->on_ready({ready.read || (wanted_.read && has_input_), ready.write});
  } else if (const Failure failure = attempt(ErrorKind::kPeerLost, [this] { advance_handshake(); })) {
    fail_handshake(*failure);
  }
  update_polling();
}

bool TlsConnection::poll() {
  const bool failed = stage_ == Stage::kFailed;
  if (failed || has_input_) observer_->on_ready(failed ? wanted_ : Readiness{.read = true});
  update_polling();
  return true;
}

void TlsConnection::update_polling() {
  const bool ready = stage_ == Stage::kFailed ? wanted_ != Readiness{}
                                              : stage_ == Stage::kOpen && wanted_.read && has_input_;
  const bool needed = ready && !closed_;
  if (std::exchange(polled_, needed) == needed) return;
  needed ? add_pollable(engine_, *this) : remove_pollable(engine_, *this);
}

// Needs no mutex: until the connection is open, only this function uses the session.
void TlsConnection::advance_handshake() {
  std::array<std::byte, 1> confirmation{};
  const OpenSslScope scope;
  ERR_clear_error();
  if (stage_ == Stage::kNegotiating && succeeded(SSL_do_handshake(session_.get()))) {
    constexpr std::string_view kLabel = "EXPORTER-Channel-Binding";
    binding_.resize(32);
    succeeded(SSL_export_keying_material(session_.get(), reinterpret_cast<unsigned char*>(binding_.data()),
                                         binding_.size(), kLabel.data(), kLabel.size(), nullptr, 0, 0));
    if (!dialling_) encrypt_record(confirmation);
    stage_ = dialling_ ? Stage::kConfirming : Stage::kFlushing;
  }
  if (stage_ == Stage::kConfirming && decrypt_record(confirmation) > 0) stage_ = Stage::kFlushing;
  const bool flushed = flush();
  if (stage_ == Stage::kFlushing && flushed) stage_ = Stage::kOpen;
  socket_->want(stage_ == Stage::kOpen ? wanted_
                                       : Readiness{.read = stage_ != Stage::kFlushing, .write = !flushed});
}

void TlsConnection::fail_handshake(const Error& reason) {
  read_failure_ = reason;
  stage_ = Stage::kFailed;
  // OpenSSL has no alert for a dialler that does not speak TLS, which then could not tell why it is dropped.
  const bool sent_nothing = BIO_number_written(SSL_get_wbio(session_.get())) == 0;
  if (!dialling_ && sent_nothing)
    encrypted_.assign(bytes_of(kProtocolVersionAlert).begin(), bytes_of(kProtocolVersionAlert).end());
  attempt(ErrorKind::kPeerLost, [this] { flush(); });
  socket_->want({});
}

bool TlsConnection::is_open() const {
  if (stage_ == Stage::kFailed) read_failure_->raise();
  return stage_ == Stage::kOpen;
}

bool TlsConnection::succeeded(int result) {
  if (result == 1) return true;
  if (!read_failure_ && SSL_get_error(session_.get(), result) != SSL_ERROR_WANT_READ)
    read_failure_ = take_failure();
  if (!read_failure_) return false;
  has_input_ = true;
  read_failure_->raise();
}

Error TlsConnection::take_failure() const {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  const std::string words = take_openssl_error();
  if (stage_ == Stage::kOpen) return PeerLost("the TLS stream is damaged or was ended: " + words);
  if (const long verdict = SSL_get_verify_result(session_.get()); verdict != X509_V_OK) {
    return InvalidArgument(
        fmt::format("its certificate is not trusted: {}; check tls_ca here and tls_certificate there",
                    X509_verify_cert_error_string(verdict)));
  }
  if (const int alert = reason - SSL_AD_REASON_OFFSET; concerns_a_certificate(alert)) {
    return InvalidArgument(fmt::format(
        "it does not trust this end's certificate: {}; check tls_certificate here and tls_ca there",
        SSL_alert_desc_string_long(alert)));
  }
  if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_PACKET_LENGTH_TOO_LONG)
    return InvalidArgument(
        "it does not speak TLS; check the port, and use the same TENSORWAY_TRANSPORTS on both ends");
  return PeerLost("the TLS handshake failed: " + words);
}

std::size_t TlsConnection::decrypt_record(std::span<std::byte> into) {
  const std::lock_guard lock(mutex_);
  if (read_failure_) read_failure_->raise();
  std::size_t size = 0;
  const bool decrypted = succeeded(SSL_read_ex(session_.get(), into.data(), into.size(), &size));
  // A part of a record counts too, and costs one call that finds nothing.
  has_input_ = decrypted && (!unread_.empty() || SSL_pending(session_.get()) > 0);
  return decrypted ? size : 0;
}

std::size_t TlsConnection::read(std::span<const iovec> into) {
  if (!is_open()) return 0;
  const OpenSslScope scope;
  ERR_clear_error();
  std::size_t total = 0;
  // After a failure `has_input_` is set, so the next call comes to report it.
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    for (const iovec& piece : into) {
      for (std::span rest(static_cast<std::byte*>(piece.iov_base), piece.iov_len); !rest.empty();) {
        const std::size_t size = decrypt_record(rest);
        total += size;
        rest = rest.subspan(size);
        if (!has_input_) return;
      }
    }
  });
  if (failure && total == 0) failure->raise();
  return total;
}

void TlsConnection::encrypt_record(Bytes plain) {
  const std::lock_guard lock(mutex_);
  if (read_failure_) read_failure_->raise();
  if (++records_written_ % kRecordsPerKey == 0)
    succeeded(SSL_key_update(session_.get(), SSL_KEY_UPDATE_NOT_REQUESTED));
  std::size_t size = 0;
  if (!succeeded(SSL_write_ex(session_.get(), plain.data(), plain.size(), &size))) {
    has_input_ = true;
    read_failure_.emplace(PeerLost("it has begun a second TLS handshake")).raise();
  }
}

bool TlsConnection::flush() {
  for (;;) {
    if (unsent_bytes_ == 0) {
      sending_.clear();
      const std::lock_guard lock(mutex_);
      if (encrypted_.empty()) return true;
      sending_.swap(encrypted_);
      unsent_bytes_ = sending_.size();
    }
    unsent_bytes_ -= socket_->write(std::array{piece_of(Bytes(sending_).last(unsent_bytes_))});
    if (unsent_bytes_ > 0) return false;
  }
}

std::size_t TlsConnection::write(std::span<const iovec> from) {
  if (!is_open() || (unsent_bytes_ > 0 && !flush())) return 0;
  const OpenSslScope scope;
  ERR_clear_error();
  std::size_t taken = 0;
  std::size_t batch = 0;
  const auto encrypt = [&](Bytes plain) {
    encrypt_record(plain);
    batch += plain.size();
  };
  for (const iovec& piece : from) {
    Bytes rest(static_cast<const std::byte*>(piece.iov_base), piece.iov_len);
    while (!rest.empty()) {
      std::size_t size = std::min(rest.size(), kRecordBytes - partial_record_.size());
      if (std::exchange(last_byte_unreported_, false)) {
        size = 1;
      } else if (size == kRecordBytes) {
        encrypt(rest.first(size));
      } else {
        partial_record_.insert(partial_record_.end(), rest.data(), rest.data() + size);
      }
      taken += size;
      rest = rest.subspan(size);
      if (partial_record_.size() == kRecordBytes) {
        encrypt(partial_record_);
        partial_record_.clear();
      }
      if (batch < kBatchBytes) continue;
      batch = 0;
      last_byte_unreported_ = !flush();
      if (last_byte_unreported_) return taken - 1;
    }
  }
  if (!partial_record_.empty()) encrypt(partial_record_);
  partial_record_.clear();
  if (batch == 0) return taken;
  last_byte_unreported_ = !flush();
  return last_byte_unreported_ ? taken - 1 : taken;
}

}  // namespace tensorway::transports
