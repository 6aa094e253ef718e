#include "link/handshake.h"

#include <fmt/format.h>
#include <openssl/hmac.h>

#include "tensorway/backend/openssl_scope.h"

namespace tensorway::detail {
namespace {

/// The magic is read in two halves, because a peer of another protocol may send only a few bytes.
using HalfMagic = std::array<char, 4>;
constexpr HalfMagic kMagicStart{'T', 'E', 'N', 'S'};
constexpr HalfMagic kMagicEnd{'O', 'R', 'W', 'Y'};
constexpr std::uint32_t kOldestVersion = 3;
constexpr std::uint32_t kNewestVersion = 3;

/// Follows `kMagicStart`. Its layout can never change: it is how two releases find out whether they can talk.
struct Opening {
  HalfMagic magic_end;
  std::uint32_t oldest;
  std::uint32_t newest;
  Nonce nonce;
};

struct AuthRequest {
  Token token;
  Digest proof;
};

struct AuthReply {
  AuthStatus status;
  Digest proof;
};

void check_magic(Bytes received, const HalfMagic& expected) {
  if (WireReader(received).get<HalfMagic>() == expected) return;
  // How TLS's alert and handshake records begin.
  if (chars_of(received).starts_with("\x15\x03") || chars_of(received).starts_with("\x16\x03")) {
    throw InvalidArgument(
        "it speaks TLS and this end does not, because its transports lack tls or list tcp; use the same "
        "TENSORWAY_TRANSPORTS on both ends");
  }
  throw PeerLost("it does not speak tensorway's protocol; check the port");
}

/// Exchanges the openings, and records them in the transcript with the dialler's first.
void exchange_openings(HandshakeIo& io, bool dialling, Task then) {
  const Opening own{kMagicEnd, kOldestVersion, kNewestVersion, random_nonce()};
  auto on_opening = [&io, dialling, own, then = std::move(then)](Bytes bytes) {
    check_magic(bytes, kMagicEnd);
    const auto other = WireReader(bytes).get<Opening>();
    if (other.newest < kOldestVersion || other.oldest > kNewestVersion) {
      throw InvalidArgument(fmt::format(
          "it speaks protocol versions {} to {} and this end {} to {}; install the same tensorway on both",
          other.oldest, other.newest, kOldestVersion, kNewestVersion));
    }
    const std::string binding = io.binding();
    io.transcript.put(kMagicStart).put(dialling ? own : other).put(kMagicStart).put(dialling ? other : own);
    io.transcript.append(std::as_bytes(std::span(binding)));
    then();
  };
  io.write(WireWriter().put(kMagicStart).put(own).bytes());
  io.expect(sizeof kMagicStart, [&io, on_opening = std::move(on_opening)](Bytes start) mutable {
    check_magic(start, kMagicStart);
    io.expect(sizeof(Opening), std::move(on_opening));
  });
}

Digest prove_secret(const HandshakeIo& io, std::string_view secret, std::string role, const Token& token) {
  return prove(io, std::as_bytes(std::span(secret)), role.append(chars_of(token)));
}

void throw_unless_accepted(AuthStatus status) {
  if (status == AuthStatus::kWrongSecret) {
    throw InvalidArgument(
        "the two ends have different secrets; set the same TENSORWAY_SECRET on both. Without it each uses "
        "its user's key file, and a worker that met others through a store has a secret of that job alone");
  }
  if (status == AuthStatus::kBacklogFull)
    throw Overloaded("too many pipes are waiting for the listener to accept them; try again later");
  if (status != AuthStatus::kAccepted) throw PeerLost("the listener no longer accepts this connection");
}

}  // namespace

Digest prove(const HandshakeIo& io, Bytes key, std::string_view purpose) {
  WireWriter text;
  text.put_text(purpose).append(io.transcript.bytes());
  Digest digest{};
  const OpenSslScope scope;
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(text.bytes().data()), text.bytes().size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    throw InvalidArgument("OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

bool same_digest(const Digest& left, const Digest& right) {
  return CRYPTO_memcmp(&left, &right, sizeof left) == 0;
}

void dial_handshake(HandshakeIo& io, std::string_view secret, const Token& token, Task on_success) {
  auto on_reply = [&io, secret, token, on_success = std::move(on_success)](Bytes bytes) {
    const auto reply = WireReader(bytes).get<AuthReply>();
    const bool proved = same_digest(reply.proof, prove_secret(io, secret, "accept", token));
    throw_unless_accepted(proved ? reply.status : AuthStatus::kWrongSecret);
    on_success();
  };
  exchange_openings(io, /*dialling=*/true, [&io, secret, token, on_reply = std::move(on_reply)]() mutable {
    io.write(bytes_of(AuthRequest{token, prove_secret(io, secret, "dial", token)}));
    io.expect(sizeof(AuthReply), std::move(on_reply));
  });
}

void accept_handshake(HandshakeIo& io, const Config& config, std::function<AuthStatus(const Token&)> check,
                      Callback<void(const Token&)> on_success) {
  auto on_request = [&io, &config, check = std::move(check),
                     on_success = std::move(on_success)](Bytes bytes) mutable {
    const auto request = WireReader(bytes).get<AuthRequest>();
    AuthReply reply{AuthStatus::kWrongSecret, {}};
    for (const std::string_view secret : {std::string_view(config.secret), {config.status_secret}}) {
      if (!secret.empty() && same_digest(request.proof, prove_secret(io, secret, "dial", request.token)))
        reply = {check(request.token), prove_secret(io, secret, "accept", request.token)};
    }
    io.write(bytes_of(reply));
    io.expect(0, [status = reply.status, token = request.token, on_success = std::move(on_success)](Bytes) {
      throw_unless_accepted(status);
      on_success(token);
    });
  };
  exchange_openings(io, /*dialling=*/false, [&io, on_request = std::move(on_request)]() mutable {
    io.expect(sizeof(AuthRequest), std::move(on_request));
  });
}

}  // namespace tensorway::detail
