#pragma once

#include "link/handshake_io.h"
#include "tensorway/backend/process.h"

// The fixed-size exchange that opens every connection. Each end sends its protocol versions and a nonce. The
// dialler then proves the secret by an HMAC. The acceptor proves it only if that was right, so a stranger who
// dials gets nothing to test guesses against.

namespace tensorway::detail {

/// What a connection is for: all zeros for a new pipe, else the side connection that was invited with it.
using Token = Nonce;
using Digest = std::array<std::byte, 32>;

/// The values travel on the wire.
enum class AuthStatus : std::uint32_t { kAccepted = 1, kWrongSecret = 2, kNotExpected = 3, kBacklogFull = 4 };

/// `secret` must outlive `io`. Failures go to the handler of `io`.
void dial_handshake(HandshakeIo& io, std::string_view secret, const Token& token, Task on_success);
/// Likewise, for either of the secrets in `config`. `check` decides about the dialler's token, once the
/// dialler has proved one.
void accept_handshake(HandshakeIo& io, const Config& config, std::function<AuthStatus(const Token&)> check,
                      Callback<void(const Token&)> on_success);

/// An HMAC that shows knowledge of `key`, and is valid only on this connection and for this `purpose`.
Digest prove(const HandshakeIo& io, Bytes key, std::string_view purpose);
/// Takes constant time.
bool same_digest(const Digest& left, const Digest& right);

}  // namespace tensorway::detail
