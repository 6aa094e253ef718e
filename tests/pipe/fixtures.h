#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>

#include "conformance/peer.h"
#include "tensorway/conformance/payload.h"

namespace tensorway::test {

using conformance::Payload;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;
using namespace std::chrono_literals;

/// Turns a hang into a failure. No passing test waits this long.
inline constexpr std::chrono::seconds kPatience{20};
/// Too large for a control frame, a ring or a socket's buffer.
inline constexpr std::size_t kLarge = (std::size_t{8} << 20) + 1;

inline Context make_context(const Settings& settings = {}) {
  return Context(builtin_registry(), make_config(settings));
}
inline std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
std::string text_of(const Descriptor& descriptor);

template <typename T>
const Failure& outcome(const Future<T>& future) {
  if (!future.wait_for(kPatience)) throw std::runtime_error("an operation never ended");
  return future.failure();
}

template <typename T>
T await(Future<T> future) {
  outcome(future);
  return std::move(future).get();
}

/// "ok", or the error's kind and text, as in "PeerLost: ...".
std::string describe(const Failure& failure);

template <typename T>
std::string ending(const Future<T>& future) {
  return describe(outcome(future));
}

inline auto is(const std::string& kind) { return testing::StartsWith(kind + ":"); }

/// Two connected ends in this process, with a context each.
struct Link {
  explicit Link(const Settings& both = {}) : Link(both, both) {}
  Link(const Settings& dialling, const Settings& listening);

  Context client_context;
  Context server_context;
  Listener listener;
  Pipe client;
  Pipe server;
};

/// Throws unless one buffer of `size` bytes that is sent on `from` comes out of `to` intact.
void cross(Pipe& from, Pipe& to, std::size_t size);
/// The same through a `Peer`, which sends it back.
inline void echo(Pipe& pipe, std::size_t size) { cross(pipe, pipe, size); }

ChannelUse use_of(const Pipe& pipe, std::string_view channel);

/// Runs its tests on each transport with each channel.
class OnEveryBackend : public testing::TestWithParam<Backends> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = GetParam().obstacle(); !obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  Settings settings_ = GetParam().settings();
};

}  // namespace tensorway::test
