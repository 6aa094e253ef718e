#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>

#include "tensorway/backend/openssl_scope.h"
#include "tensorway/config.h"

namespace tensorway::transports {

/// Makes a `std::unique_ptr` release what OpenSSL has made.
template <auto Free>
struct FreeWith {
  void operator()(auto* object) const {
    const OpenSslScope scope;
    Free(object);
  }
};

using TlsSession = std::unique_ptr<SSL, FreeWith<SSL_free>>;
using TlsContext = std::unique_ptr<SSL_CTX, FreeWith<SSL_CTX_free>>;

/// For TLS 1.3 with the configured certificate, whose sessions demand one that `tls_ca` has signed. Throws
/// `InvalidArgument`, naming the setting at fault.
TlsContext load_credentials(const Config& config);

/// For TLS 1.3 with a new key, whose sessions accept any peer. The proof of the secret, which is bound to the
/// session, then authenticates both ends. Throws `InvalidArgument`.
TlsContext generate_credentials();

/// OpenSSL's message for the first error in this thread's queue, which it empties.
std::string take_openssl_error();

}  // namespace tensorway::transports
