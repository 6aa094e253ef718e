#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "fuzz/target.h"
#include "tensorway/backend/transport.h"
#include "tensorway/buffer.h"
#include "tensorway/registry.h"

namespace tensorway::fuzz {

/// An input is one byte of `Mode` flags and a script. Each step is a `Step`, a byte of argument, and a body.
enum Mode : std::uint8_t {
  kPeerDials = 1,
  /// The script itself plays the handshake, or the greeting and the choice of transport.
  kOwnHandshake = 2,
  kOwnGreeting = 4,
  kFirstFreeMode = 8,
};

/// The argument names a connection, in the order of their making, unless this says otherwise.
enum class Step : std::uint8_t {
  kFrame,    ///< On the control connection. The argument's low half is the type, and its high half the slot.
  kBytes,    ///< The body as it is.
  kCounted,  ///< The body with its length in front.
  kHangUp,
  kThrottle,  ///< From now on, the connection takes only as many bytes as the body says.
  kControl,   ///< Frames go to this connection.
  kKnock,     ///< One more pipe comes to the listener. The argument chooses the dialler's name.
  kUser,      ///< The target's own user acts.
  kEnd,
};

/// The channels' slots, in a build that has them all.
enum Slot : std::uint8_t { kBasic, kCma, kStriped, kStaged, kIpc, kNccl, kUcx };

/// What `cma` finds in the peer's memory: the word that it was asked to keep, a generation, and zeros.
inline constexpr std::uint64_t kPeerMemory = 0x2000'0000'0000;
inline constexpr std::uint64_t kPeerGeneration = 0x8000'0000'0000'0001;

/// The other end of every connection of one context, in memory. It has the secret, and otherwise says what a
/// script tells it to. Only the fuzzer's thread calls it.
class FakePeer {
 public:
  FakePeer();

  /// It has no backend that could reach a socket.
  [[nodiscard]] Registry registry();
  [[nodiscard]] static Config config(const Registry& registry);

  /// Forgets the last script's connections. With `kPeerDials`, dials the newest listener whose URL starts
  /// with "fake://door".
  void begin(std::uint8_t mode);
  /// `censor` may change the body of each frame, given its type. With one, pipes get nothing but frames.
  void play(std::string_view script, const std::function<void(std::uint8_t, std::string_view)>& on_user,
            const std::function<void(std::uint8_t, std::string&)>& censor = {});
  /// Returns once the context has nothing left to do.
  void settle();
  /// Hangs up on every connection, later ones too.
  void vanish();
  /// Rises with all that the context writes or dials.
  [[nodiscard]] std::size_t activity();

 private:
  struct Line;
  class FakeConnection;
  class FakeAcceptor;
  class FakeTransport;

  std::unique_ptr<Connection> add_line(bool peer_dials);
  void answer_handshake(Line& line) const;
  void knock(std::uint8_t name);
  void act(Step step, std::uint8_t argument, const std::string& body, bool only_frames);
  /// Both return whether anything happened.
  bool report_readiness();
  bool await_work();

  std::shared_ptr<Engine> engine_;
  std::uint8_t mode_ = 0;
  /// Owned by the progress lock.
  const Task* door_ = nullptr;
  std::uint8_t next_name_ = 0;

  /// Owns the rest, and the lines' contents.
  std::mutex mutex_;
  std::vector<std::shared_ptr<Line>> lines_;
  std::size_t control_ = 0;
  std::size_t activity_ = 0;
  bool vanished_ = false;
};

/// Exactly as large as asked, and freed at the release, so that AddressSanitizer sees any other use.
inline Buffer heap_buffer(std::size_t size) {
  const std::shared_ptr<void> memory(std::calloc(size, 1), std::free);
  return {memory.get(), size, memory};
}

// For seeds.

std::string step(Step kind, std::uint8_t argument, const std::string& body = {});
inline std::string frame(std::uint8_t type, const std::string& body, Slot slot = kBasic) {
  return step(Step::kFrame, type | slot << 4U, body);
}
std::string greeting(const std::vector<std::string>& transports = {"fake"}, const std::string& name = "peer");
/// A buffer's entry in a descriptor. A device is its type, plus 256 times its index.
inline std::string entry(std::uint64_t size, bool is_inline, std::uint16_t source = 0,
                         std::uint16_t target = 0) {
  return u64(size) + u16(source) + u16(target) + u32(is_inline ? 1 : 0);
}
inline std::string message(const std::string& metadata, const std::string& entries = {},
                           const std::string& data = {}, std::uint32_t lane = 0) {
  return frame(1, u32(metadata.size()) + u32(entries.size() / 16) + u32(lane) + u32(0x100) + entries +
                      metadata + data);
}
/// Opens a channel, over the side connection that `basic`, `cma`, `striped` and `ucx` then dial.
std::string open_channel(Slot slot);
/// A whole transfer of `basic`, on the connection `line`.
inline std::string segments(std::uint8_t line, std::uint64_t id, const std::string& data) {
  return step(Step::kBytes, line, u64(id) + u32(data.size()) + u32(1) + data + u64(id) + u32(0) + u32(2));
}

}  // namespace tensorway::fuzz
