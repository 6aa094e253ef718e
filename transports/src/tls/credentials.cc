#include "tls/credentials.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <unistd.h>

#include "tensorway/backend/process.h"
#include "tensorway/error.h"

namespace tensorway::transports {
namespace {

[[noreturn]] void refuse_file(std::string_view key, const std::string& file, std::string_view problem) {
  ERR_clear_error();
  throw InvalidArgument(fmt::format("{} \"{}\" {}", key, file, problem));
}

void check_readable(std::string_view key, const std::string& file) {
  if (file.empty())
    throw InvalidArgument(fmt::format("{} is not set; tls_certificate, tls_key and tls_ca go together", key));
  if (faccessat(AT_FDCWD, file.c_str(), R_OK, AT_EACCESS) != 0)
    refuse_file(key, file, "cannot be read: " + describe_errno(errno));
  if (std::filesystem::is_directory(file))
    refuse_file(key, file, "cannot be read: " + describe_errno(EISDIR));
}

/// Replaces OpenSSL's prompt on the terminal. `asked`, unless null, is a `bool` to set.
int give_no_passphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* asked) {
  if (asked != nullptr) *static_cast<bool*>(asked) = true;
  return -1;
}

void load_certificate(SSL_CTX* context, const std::string& file) {
  if (SSL_CTX_use_certificate_chain_file(context, file.c_str()) != 1)
    refuse_file("tls_certificate", file, "holds no usable PEM certificate: " + take_openssl_error());
  const auto describe = [](const ASN1_TIME* time) {
    std::tm parts{};
    ASN1_TIME_to_tm(time, &parts);
    return fmt::format("{:%Y-%m-%d %H:%M} UTC", parts);
  };
  const X509* certificate = SSL_CTX_get0_certificate(context);
  if (const ASN1_TIME* end = X509_get0_notAfter(certificate); X509_cmp_current_time(end) < 0)
    refuse_file("tls_certificate", file, "expired on " + describe(end));
  if (const ASN1_TIME* start = X509_get0_notBefore(certificate); X509_cmp_current_time(start) > 0)
    refuse_file("tls_certificate", file, "is not valid before " + describe(start) + "; check the clock");
}

void load_key(SSL_CTX* context, const std::string& file) {
  const std::unique_ptr<BIO, FreeWith<BIO_free>> source(BIO_new_file(file.c_str(), "re"));
  bool encrypted = false;
  const std::unique_ptr<EVP_PKEY, FreeWith<EVP_PKEY_free>> key(
      source ? PEM_read_bio_PrivateKey(source.get(), nullptr, give_no_passphrase, &encrypted) : nullptr);
  if (encrypted) refuse_file("tls_key", file, "is encrypted; remove its passphrase with `openssl pkey`");
  if (!key) refuse_file("tls_key", file, "holds no PEM private key");
  if (X509_check_private_key(SSL_CTX_get0_certificate(context), key.get()) != 1)
    refuse_file("tls_key", file, "does not match tls_certificate");
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1)
    refuse_file("tls_key", file, "cannot be used: " + take_openssl_error());
}

TlsContext new_context() {
  ERR_clear_error();
  TlsContext context(SSL_CTX_new(TLS_method()));
  // AES-128 first, as the quickest on processors with AES instructions.
  constexpr const char* kSuites =
      "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";
  if (!context || SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context.get(), kSuites) != 1) {
    throw InvalidArgument("OpenSSL cannot do TLS 1.3: " + take_openssl_error());
  }
  // Without resumption, every connection has its certificate checked.
  SSL_CTX_set_num_tickets(context.get(), 0);
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  return context;
}

}  // namespace

std::string take_openssl_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

TlsContext load_credentials(const Config& config) {
  const OpenSslScope scope;
  check_readable("tls_certificate", config.tls_certificate);
  check_readable("tls_key", config.tls_key);
  check_readable("tls_ca", config.tls_ca);
  TlsContext context = new_context();
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_default_passwd_cb(context.get(), give_no_passphrase);
  load_certificate(context.get(), config.tls_certificate);
  load_key(context.get(), config.tls_key);
  if (SSL_CTX_load_verify_file(context.get(), config.tls_ca.c_str()) != 1)
    refuse_file("tls_ca", config.tls_ca, "holds no usable PEM certificate: " + take_openssl_error());
  return context;
}

TlsContext generate_credentials() {
  const OpenSslScope scope;
  TlsContext context = new_context();
  SSL_CTX_set_cert_verify_callback(
      context.get(), [](X509_STORE_CTX* /*chain*/, void* /*unused*/) { return 1; }, nullptr);
  // TLS 1.3 has no anonymous mode, so the key goes into a self-signed certificate, whose dates nobody reads.
  const std::unique_ptr<EVP_PKEY, FreeWith<EVP_PKEY_free>> key(EVP_EC_gen("P-256"));
  const std::unique_ptr<X509, FreeWith<X509_free>> owner(X509_new());
  X509* certificate = owner.get();
  const auto* name = reinterpret_cast<const unsigned char*>("tensorway");
  const bool made = key && certificate != nullptr && X509_set_pubkey(certificate, key.get()) == 1 &&
                    X509_gmtime_adj(X509_getm_notBefore(certificate), 0) != nullptr &&
                    X509_set1_notAfter(certificate, X509_get0_notBefore(certificate)) == 1 &&
                    X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC, name,
                                               -1, -1, 0) == 1 &&
                    X509_set_issuer_name(certificate, X509_get_subject_name(certificate)) == 1 &&
                    X509_sign(certificate, key.get(), EVP_sha256()) > 0 &&
                    SSL_CTX_use_cert_and_key(context.get(), certificate, key.get(), nullptr, 1) == 1;
  if (!made) throw InvalidArgument("OpenSSL cannot make a key for TLS: " + take_openssl_error());
  return context;
}

}  // namespace tensorway::transports
