#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>

#include "tensorway/config.h"

namespace tensorway::transports {

/// Makes a `std::unique_ptr` release what OpenSSL has made.
template <auto Free>
struct FreeWith {
  void operator()(auto* object) const { Free(object); }
};

using TlsSession = std::unique_ptr<SSL, FreeWith<SSL_free>>;

/// This end's certificate and key, and the authorities that it trusts. Constant, so any thread may use it.
class Credentials {
 public:
  /// Reads the files. Throws `InvalidArgument`, naming the setting at fault.
  explicit Credentials(const Config& config);

  /// Demands a certificate of its peer, whichever end it is. It may outlive this. Throws `Overloaded`.
  [[nodiscard]] TlsSession new_session() const;

 private:
  void load_certificate(const std::string& file);
  void load_key(const std::string& file);
  void load_authorities(const std::string& file);

  std::unique_ptr<SSL_CTX, FreeWith<SSL_CTX_free>> context_;
};

/// OpenSSL's words for the first error in this thread's queue, which it empties.
std::string take_openssl_error();

}  // namespace tensorway::transports
