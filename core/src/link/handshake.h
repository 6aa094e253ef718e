#pragma once

#include <array>
#include <functional>
#include <string_view>

#include "link/dialogue.h"
#include "tensorway/backend/process.h"

namespace tensorway::detail {

// The fixed-size exchange that opens every connection. Each end sends its protocol versions and a nonce. The
// dialler then proves the secret, and only after that does the acceptor, so a stray learns nothing to guess
// from. `secret` must outlive the dialogue.

/// Names what a connection is for: all zeros for a new pipe, else a side connection that was invited.
using Token = Nonce;

void dial_handshake(Dialogue& dialogue, std::string_view secret, const Token& token, Task on_success);

/// The values travel on the wire.
enum class Verdict : std::uint32_t { kWelcome = 1, kWrongSecret = 2, kNotExpected = 3, kFull = 4 };

/// `welcome` is asked about the dialler's token, once that has proved the secret.
void accept_handshake(Dialogue& dialogue, std::string_view secret,
                      std::function<Verdict(const Token&)> welcome, Callback<void(const Token&)> on_success);

using Digest = std::array<std::byte, 32>;

/// Shows knowledge of `key` on this connection and for this `purpose` alone.
Digest prove(const Dialogue& dialogue, Bytes key, std::string_view purpose);
bool same_digest(const Digest& left, const Digest& right);

}  // namespace tensorway::detail
