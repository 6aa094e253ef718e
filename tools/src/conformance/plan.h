#pragma once

#include <string>
#include <vector>

#include "conformance/worker.h"
#include "tensorway/backend/transport.h"

/// Which paths a run takes, given what its two ends can do. Plain values.
namespace tensorway::tools {

/// What the end that drives the run asks of both.
struct RunSettings {
  /// Random, and added to the secret of the processes under test. Those also try plain TCP, where an observer
  /// could otherwise test guesses at the secret.
  std::string salt;
  std::uint32_t seed = 0;
  std::size_t max_size = 0;
  std::int64_t timeout_ms = 0;
  /// Empty means all.
  std::vector<std::string> transports{};
  std::vector<std::string> channels{};

  [[nodiscard]] std::chrono::milliseconds timeout() const { return std::chrono::milliseconds(timeout_ms); }
  /// For the case that moves the largest buffer: allows for a link as slow as 30 MB/s.
  [[nodiscard]] std::chrono::milliseconds longest_timeout() const {
    return timeout() + std::chrono::milliseconds(max_size / 10'000);
  }
  [[nodiscard]] bool include(BackendKind kind, const std::string& name) const;
};

/// A transport or channel, as one end of the run finds it.
struct Backend {
  std::string name;
  Reach reach = Reach::kNetwork;
  /// Of a channel: whether it links, in both directions, two devices of which 0, 1 or 2 are GPUs.
  std::vector<bool> links_with_gpus{};
  bool configured = false;
  /// Why it cannot work there.
  std::string obstacle{};
  /// Set if the backend crashed or hung in `diagnose`.
  std::string fault{};
};

/// What one end of the run can do.
struct Capabilities {
  std::vector<Backend> transports;
  std::vector<Backend> channels;
  Gpus gpus;
};

struct DevicePair {
  Device own;
  Device peer;
  /// Why it is skipped.
  std::string obstacle{};
};

/// One transport with one channel.
struct Pairing {
  std::string transport;
  /// The first is under test, and may pass its bytes on to the others.
  std::vector<std::string> channels;
  /// The channel reaches no other process, and the run has its own peer.
  bool in_one_process = false;
  /// Why it fails without being tried.
  std::string fault{};
  std::vector<DevicePair> devices{};
};

/// `devices` is this end's and then the peer's, or empty for all.
std::vector<Pairing> make_plan(const RunSettings& settings, const std::vector<Device>& devices,
                               const Capabilities& own, const Capabilities& peer, bool own_peer);

}  // namespace tensorway::tools
