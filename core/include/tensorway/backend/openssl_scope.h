#pragma once

namespace tensorway {

/// Surrounds calls of OpenSSL, and delays a fork until its end: a child would inherit OpenSSL's locks as
/// held, and hang on them. Scopes may nest, and threads do not exclude each other. Inside one, never wait for
/// another thread or a peer, open or close an `Fd`, or call the user's code.
class OpenSslScope {
 public:
  OpenSslScope() noexcept;
  OpenSslScope(const OpenSslScope&) = delete;
  OpenSslScope& operator=(const OpenSslScope&) = delete;
  ~OpenSslScope();
};

}  // namespace tensorway
