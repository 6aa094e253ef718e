#include "link/handshake.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

using Magic = std::array<char, 8>;
constexpr Magic kMagic{'T', 'E', 'N', 'S', 'O', 'R', 'W', 'Y'};
constexpr std::uint32_t kOldestVersion = 2;
constexpr std::uint32_t kNewestVersion = 2;

/// Its layout can never change: it is how two releases find out whether they can talk.
struct Opening {
  Magic magic;
  std::uint32_t oldest;
  std::uint32_t newest;
  Nonce nonce;
};

struct Claim {
  Token token;
  Digest proof;
};

struct Ruling {
  Verdict verdict;
  Digest proof;
};

/// A stranger may say only a few bytes, such as a TLS alert, so these are judged before the rest is awaited.
constexpr std::size_t kFirstBytes = 4;

[[noreturn]] void foreign_protocol(Bytes heard) {
  constexpr std::byte kAlert{21};
  constexpr std::byte kHandshake{22};
  if ((heard[0] == kAlert || heard[0] == kHandshake) && heard[1] == std::byte{3}) {
    throw InvalidArgument(
        "it speaks TLS and this end does not; use tls://, and the same TENSORWAY_TRANSPORTS on both");
  }
  throw PeerLost("it does not speak tensorway's protocol; check the port");
}

void expect_opening(Dialogue& dialogue, Callback<void(const Opening&)> then) {
  dialogue.expect(kFirstBytes, [&dialogue, then = std::move(then)](Bytes first) mutable {
    if (!std::ranges::equal(first, bytes_of(kMagic).first(kFirstBytes))) foreign_protocol(first);
    dialogue.expect(sizeof(Opening) - kFirstBytes, [then = std::move(then)](Bytes rest) {
      WireWriter whole;
      whole.append(bytes_of(kMagic).first(kFirstBytes)).append(rest);
      const auto other = WireReader(whole.bytes()).get<Opening>();
      if (other.magic != kMagic) foreign_protocol(whole.bytes());
      then(other);
    });
  });
}

/// Exchanges openings, and records them in the transcript with the dialler's first.
void open(Dialogue& dialogue, bool dialling, Task then) {
  const Opening own{kMagic, kOldestVersion, kNewestVersion, random_nonce()};
  dialogue.say(bytes_of(own));
  expect_opening(dialogue, [&dialogue, dialling, own, then = std::move(then)](const Opening& other) {
    if (other.newest < kOldestVersion || other.oldest > kNewestVersion) {
      throw InvalidArgument(fmt::format(
          "it speaks protocol versions {} to {} and this end {} to {}; install the same tensorway on both",
          other.oldest, other.newest, kOldestVersion, kNewestVersion));
    }
    const std::string binding = dialogue.binding();
    WireWriter both;
    both.put(dialling ? own : other).put(dialling ? other : own).append(std::as_bytes(std::span(binding)));
    dialogue.transcript.assign(both.bytes().begin(), both.bytes().end());
    then();
  });
}

Digest prove_secret(const Dialogue& dialogue, std::string_view secret, std::string purpose,
                    const Token& token) {
  purpose.append(reinterpret_cast<const char*>(token.data()), token.size());
  return prove(dialogue, std::as_bytes(std::span(secret)), purpose);
}

[[noreturn]] void wrong_secret() {
  throw InvalidArgument(
      "the two ends have different secrets; set the same TENSORWAY_SECRET on both. Without it each uses its "
      "user's key file, and a worker that met others through a store has a secret of that job alone");
}

[[noreturn]] void backlog_full() {
  throw Overloaded("too many pipes are waiting for the listener to accept them; try again later");
}

}  // namespace

Digest prove(const Dialogue& dialogue, Bytes key, std::string_view purpose) {
  WireWriter text;
  text.put_text(purpose).append(dialogue.transcript);
  Digest digest{};
  const void* key_bytes = key.empty() ? static_cast<const void*>("") : key.data();
  if (HMAC(EVP_sha256(), key_bytes, static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(text.bytes().data()), text.bytes().size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    throw InvalidArgument("OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

bool same_digest(const Digest& left, const Digest& right) {
  return CRYPTO_memcmp(&left, &right, sizeof left) == 0;
}

void dial_handshake(Dialogue& dialogue, std::string_view secret, const Token& token, Task on_success) {
  open(dialogue, true, [&dialogue, secret, token, on_success = std::move(on_success)]() mutable {
    dialogue.say(bytes_of(Claim{token, prove_secret(dialogue, secret, "dial", token)}));
    dialogue.expect(sizeof(Ruling),
                    [&dialogue, secret, token, on_success = std::move(on_success)](Bytes bytes) {
                      const auto ruling = WireReader(bytes).get<Ruling>();
                      if (!same_digest(ruling.proof, prove_secret(dialogue, secret, "accept", token)))
                        wrong_secret();
                      if (ruling.verdict == Verdict::kFull) backlog_full();
                      if (ruling.verdict != Verdict::kWelcome)
                        throw PeerLost("it no longer accepts this connection");
                      on_success();
                    });
  });
}

void accept_handshake(Dialogue& dialogue, std::string_view secret,
                      std::function<Verdict(const Token&)> welcome, Callback<void(const Token&)> on_success) {
  auto judge = [&dialogue, secret, welcome = std::move(welcome),
                on_success = std::move(on_success)](Bytes bytes) mutable {
    const auto claim = WireReader(bytes).get<Claim>();
    Ruling ruling{Verdict::kWrongSecret, {}};
    if (same_digest(claim.proof, prove_secret(dialogue, secret, "dial", claim.token))) {
      ruling = {welcome(claim.token), prove_secret(dialogue, secret, "accept", claim.token)};
    }
    dialogue.say(bytes_of(ruling));
    dialogue.expect(
        0, [verdict = ruling.verdict, token = claim.token, on_success = std::move(on_success)](Bytes) {
          if (verdict == Verdict::kWrongSecret) wrong_secret();
          if (verdict == Verdict::kFull) backlog_full();
          if (verdict == Verdict::kNotExpected) throw Closed("nobody expects it");
          on_success(token);
        });
  };
  open(dialogue, false,
       [&dialogue, judge = std::move(judge)]() mutable { dialogue.expect(sizeof(Claim), std::move(judge)); });
}

}  // namespace tensorway::detail
