// A peer that writes the protocol byte by byte. It pins the format, so that no change goes without a new
// version, and shows what becomes of frames that break it.

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <malloc.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <random>

#include "tensorway/tensorway.h"

namespace tensorway {
namespace {

using ::testing::HasSubstr;
using ::testing::Pair;

template <typename T>
std::string number(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}
std::string u16(std::uint16_t value) { return number(value); }
std::string u32(std::uint32_t value) { return number(value); }
std::string u64(std::uint64_t value) { return number(value); }
std::string text(const std::string& value) { return u32(value.size()) + value; }

std::string frame(std::uint16_t type, const std::string& body, std::uint16_t slot = 0) {
  return u32(body.size()) + u16(type) + u16(slot) + body;
}

std::string entry(std::uint64_t size, bool is_inline) {
  return u64(size) + u16(0) + u16(0) + u32(is_inline ? 1 : 0);
}

std::string message(const std::string& metadata, std::uint32_t buffers = 0, const std::string& entries = "",
                    const std::string& data = "") {
  return frame(1, u32(metadata.size()) + u32(buffers) + u32(0) + u32(0) + entries + metadata + data);
}

/// Each from another GPU, or to another.
std::string entries_for_devices(int count) {
  std::string entries;
  for (int i = 0; i < count; ++i)
    entries += u64(1) + u16(1 | (i % 256) << 8) + u16(1 | (i / 256) << 8) + u32(0);
  return entries;
}

class RawPeer {
 public:
  explicit RawPeer(const std::string& url) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(std::stoi(url.substr(url.rfind(':') + 1)));
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    EXPECT_EQ(connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  }
  RawPeer(const RawPeer&) = delete;
  RawPeer& operator=(const RawPeer&) = delete;
  ~RawPeer() { close(socket_); }

  void write(const std::string& bytes) const { send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }
  void finish() const { shutdown(socket_, SHUT_WR); }

  /// Gives less if the stream ends.
  [[nodiscard]] std::string read(std::size_t size) const {
    std::string bytes(size, '\0');
    bytes.resize(std::max<ssize_t>(recv(socket_, bytes.data(), size, MSG_WAITALL), 0));
    return bytes;
  }

  void open(std::uint32_t oldest = 3, std::uint32_t newest = 3) {
    transcript_ = "TENSORWY" + u32(oldest) + u32(newest) + std::string(16, 'n');
    write(transcript_);
    transcript_ += read(32);
  }

  [[nodiscard]] std::string proof(const std::string& secret, const std::string& role,
                                  const std::string& token = std::string(16, '\0')) const {
    const std::string proved = text(role + token) + transcript_;
    std::string digest(32, '\0');
    HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
         reinterpret_cast<const unsigned char*>(proved.data()), proved.size(),
         reinterpret_cast<unsigned char*>(digest.data()), nullptr);
    return digest;
  }

  /// Gives the acceptor's ruling.
  [[nodiscard]] std::string claim(const std::string& proof,
                                  const std::string& token = std::string(16, '\0')) const {
    write(token + proof);
    return read(36);
  }

  void greet() const {
    write(text(text("raw") + text("elsewhere") + std::string(32, '\0') + u32(1) + text("tcp") + u32(2) +
               text("basic") + text("cma") + u64(1 << 20) + u64(100) + u64(65536) + u64(64 << 20) +
               "a field of a later release"));
  }

  /// Gives the body of the next part of the set-up.
  [[nodiscard]] std::string read_text() const {
    std::uint32_t size = 0;
    read(sizeof size).copy(reinterpret_cast<char*>(&size), sizeof size);
    return read(size);
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string transcript_;
};

class WireTest : public ::testing::Test {
 protected:
  static Config config() {
    Config config = Config::defaults();
    config.transports = {"shm", "tcp"};
    config.secret = "swordfish";
    config.log = LogLevel::kOff;
    config.max_frame_bytes = 256 << 10;
    config.max_queued_bytes = 1 << 20;
    return config;
  }

  Pipe admit(RawPeer& peer) {
    peer.open(1, 9);
    EXPECT_EQ(peer.claim(peer.proof("swordfish", "dial")), u32(1) + peer.proof("swordfish", "accept"));
    peer.greet();
    return listener_.accept().get();
  }

  /// Takes the messages in `frames`, and gives the error that ends the pipe after them.
  Error end_after(const std::string& frames) {
    RawPeer peer(listener_.url());
    Pipe pipe = admit(peer);
    peer.write(frames);
    peer.finish();
    for (;;) {
      if (const Future<Descriptor> next = pipe.next(); next.failure()) return *next.failure();
    }
  }

  /// Holds on to every message, and gives how many there were and what ended the pipe.
  std::pair<std::size_t, std::string> hoard(const std::string& frames, int times) {
    RawPeer peer(listener_.url());
    Pipe pipe = admit(peer);
    for (int i = 0; i < times; ++i) peer.write(frames);
    std::vector<Descriptor> held;
    Future<Descriptor> next = pipe.next();
    for (; !next.failure(); next = pipe.next()) held.push_back(std::move(next.get()));
    return {held.size(), next.failure()->what()};
  }

  Context context_{builtin_registry(), config()};
  Listener listener_ = context_.listen();
};

TEST_F(WireTest, AMessageIsUnderstoodHoweverItIsCut) {
  RawPeer peer(listener_.url());
  Pipe pipe = admit(peer);
  const std::string heartbeat = frame(11, u32(1000));
  for (const char byte :
       heartbeat + message("meta", 2, entry(3, true) + entry(0, true), "abc") + frame(9, ""))
    peer.write({byte});

  Descriptor descriptor = pipe.next().get();
  EXPECT_EQ(descriptor.metadata().size(), 4U);
  std::string received(3, '.');
  pipe.receive(std::move(descriptor), std::array{Buffer{received.data(), 3}, Buffer{}}).result.get();
  EXPECT_EQ(received, "abc");
  EXPECT_THROW(pipe.next().get(), Closed);
}

TEST_F(WireTest, AnotherVersionIsToldOursAndTurnedAway) {
  RawPeer peer(listener_.url());
  peer.write("TENSORWY" + u32(1) + u32(1) + std::string(16, 'n'));
  EXPECT_EQ(peer.read(16), "TENSORWY" + u32(3) + u32(3));
  EXPECT_EQ(peer.read(17).size(), 16U);
}

TEST_F(WireTest, WithoutTheSecretNothingIsLearnedAndAProofCannotBeReplayed) {
  RawPeer guesser(listener_.url());
  guesser.open();
  EXPECT_EQ(guesser.claim(guesser.proof("password", "dial")), u32(2) + std::string(32, '\0'));
  EXPECT_EQ(guesser.read(1), "");

  RawPeer replayer(listener_.url());
  replayer.open();
  EXPECT_EQ(replayer.claim(guesser.proof("swordfish", "dial")), u32(2) + std::string(32, '\0'));
}

TEST_F(WireTest, MalformedFramesEndTheirPipeAndSayWhy) {
  const std::string bulk = message("", 1, entry(100, false));
  const std::vector<std::pair<std::string, std::string>> cases{
      {u32(1 << 30) + u16(1) + u16(0), "(max_frame_bytes)"},
      {frame(77, ""), "unknown type 77"},
      {frame(1, "short"), "shorter than its contents"},
      {message("", 1 << 20), "(max_buffers of this end)"},
      {message(std::string(65537, 'm')), "over the protocol's limits"},
      {message("", 1025, entries_for_devices(1025)), "too many devices"},
      {message("", 1, entry(9, true), "abc"), "shorter than its contents"},
      {message("", 1, entry(1, true), "abc"), "longer than its contents"},
      {message("", 1, entry(0, false)), "malformed buffer"},
      {message("", 2, entry(1ULL << 63, false) + entry(1ULL << 63, false)), "malformed buffer"},
      {frame(2, u64(0)), "not announced"},
      {bulk + frame(2, u64(0), 7), "not agreed"},
      {bulk + frame(2, u64(0), 0), "cannot carry it"},
      {bulk + frame(5, "", 1) + frame(2, u64(0), 1), "cannot carry it"},
      {frame(4, u64(1) + std::string(40, '\0')), "more credit than it was owed"},
      {frame(8, "x"), "never opened"},
      {frame(11, u16(1)), "shorter than its contents"},
  };
  for (const auto& [frames, cause] : cases) {
    const Error error = end_after(frames);
    EXPECT_EQ(error.kind(), ErrorKind::kInvalidMessage) << cause;
    EXPECT_THAT(error.what(), HasSubstr(cause));
  }
}

TEST_F(WireTest, ASenderCannotQueueMoreThanItsCredit) {
  EXPECT_THAT(hoard(message("", 1, entry(65536, true), std::string(65536, 'x')), 100),
              Pair(64, HasSubstr("more than it has credit for")));
  EXPECT_THAT(hoard(message(std::string(65536 - 16, 'm')), 1100),
              Pair(1024, HasSubstr("(max_queued_bytes)")));
  std::string many;
  for (int i = 0; i < 1000; ++i) many += message("");
  EXPECT_THAT(hoard(many, 70), Pair(65536, HasSubstr("(max_queued_messages)")));
}

TEST_F(WireTest, ADiscardedMessageThatIsNeverStartedKeepsNoFrame) {
  RawPeer peer(listener_.url());
  Pipe pipe = admit(peer);
  const std::string unstarted = message(std::string(65536, 'm'), 1, entry(1, false));
  const auto in_use = [] { return static_cast<std::int64_t>(mallinfo2().uordblks); };
  const std::int64_t before = in_use();
  for (int i = 0; i < 2000; ++i) {
    peer.write(unstarted);
    // Dropping a descriptor discards its message.
    const Descriptor dropped = pipe.next().get();
  }
  EXPECT_LT(in_use() - before, 2000 * 65536 / 4);
}

TEST_F(WireTest, APeerThatGivesCreditWithoutReadingIsDropped) {
  RawPeer peer(listener_.url());
  Pipe pipe = admit(peer);
  const std::vector<std::byte> metadata(65536 - 16);
  const std::string credit = frame(4, u64(1) + u64(65536) + std::string(32, '\0'));
  const Future<Descriptor> next = pipe.next();
  for (int sent = 0; sent < 2000 && !next.done(); ++sent) {
    pipe.send(metadata);
    peer.write(credit);
  }
  ASSERT_TRUE(next.done());
  EXPECT_THAT(next.failure()->what(), HasSubstr("does not read"));
}

TEST_F(WireTest, TheGreetingEndsWithThisEndsLimits) {
  RawPeer peer(listener_.url());
  const Pipe pipe = admit(peer);
  EXPECT_THAT(peer.read_text(),
              ::testing::EndsWith(u64(256 << 10) + u64(1 << 18) + u64(65536) + u64(64 << 20)));
}

TEST_F(WireTest, ASideConnectionNeedsTheSecretBesideItsToken) {
  RawPeer peer(listener_.url());
  const Pipe pipe = admit(peer);
  ASSERT_NE(peer.read_text(), "");
  ASSERT_EQ(peer.read_text(), "\1");
  peer.write(frame(5, ""));
  ASSERT_EQ(peer.read(16), frame(5, "") + u32(20) + u16(7) + u16(0));
  const std::string token = peer.read(16);

  const auto verdict_on = [&](const std::string& secret, const std::string& shown) {
    RawPeer side(listener_.url());
    side.open();
    return side.claim(side.proof(secret, "dial", shown), shown).substr(0, 4);
  };
  EXPECT_EQ(verdict_on("password", token), u32(2));
  EXPECT_EQ(verdict_on("swordfish", std::string(16, 't')), u32(3));
  EXPECT_EQ(verdict_on("swordfish", token), u32(1));
}

TEST_F(WireTest, DamagedFramesAlwaysEndInATypedError) {
  const std::string sound = message("meta", 2, entry(3, true) + entry(100, false), "abc") + frame(5, "") +
                            frame(6, u16(1) + text("")) + frame(3, u64(0) + text("why")) +
                            frame(4, std::string(48, '\0')) + frame(8, u64(0) + u64(1));
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::string damaged = sound;
    for (unsigned flips = 1 + random() % 3; flips > 0; --flips)
      damaged[random() % damaged.size()] ^= static_cast<char>(1U << random() % 8);
    EXPECT_THAT(end_after(damaged).kind(),
                ::testing::AnyOf(ErrorKind::kInvalidMessage, ErrorKind::kPeerLost, ErrorKind::kClosed))
        << round;
  }
}

}  // namespace
}  // namespace tensorway
