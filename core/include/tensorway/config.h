#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tensorway {

class Registry;

/// The default of `max_buffers`.
inline constexpr std::size_t kMaxBuffers = std::size_t{1} << 18;

enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };

/// Settings of a `Context`; docs/configuration.md describes each key. A plain value.
///
/// Start from `load()` and assign to the fields: code then wins over the environment, and the environment
/// over the file.
class Config {
 public:
  /// The defaults, then the TOML file that `TENSORWAY_CONFIG` names, then the `TENSORWAY_*` variables.
  /// Throws `InvalidArgument`.
  static Config load();
  /// The same, with `file` in place of `TENSORWAY_CONFIG`.
  static Config load(const std::filesystem::path& file);
  /// Ignores the environment.
  static Config defaults() { return {}; }

  /// Sets one key from text, as its environment variable would. Throws `InvalidArgument`.
  void set(std::string_view key, std::string_view text);

  /// Throws `InvalidArgument` for a value out of range, or an unknown backend or interface.
  void validate(const Registry& registry) const;

  /// Every key with its value, as a JSON object. The secret's value is withheld.
  [[nodiscard]] std::string to_json() const;

  std::vector<std::string> transports{"shm", "tls"};
  std::vector<std::string> channels{"local", "cuda_ipc", "cma", "shm", "striped", "basic", "cuda_staged"};
  /// Shared libraries that add backends.
  std::vector<std::string> plugins;
  /// Processes with the same one count as being on one host. Empty: the kernel's boot id.
  std::string host_id;
  /// Network interface to listen on. Empty: the one that reaches the rendezvous host, else loopback.
  std::string interface;
  /// Both ends must prove that they know it. Empty: a context takes the user's key (docs/security.md).
  std::string secret;
  /// A second secret that listeners accept, or empty. An agent whose secret comes from the user's key sets
  /// it, so that `tensorway status` needs only that key. No file or variable sets it.
  std::string status_secret;
  /// Optional PEM files for `tls`: this end's certificate, its key, and the authorities that it trusts.
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_ca;
  LogLevel log = LogLevel::kWarning;
  /// The longest that a thread polls for traffic before it sleeps; 0 to 1 s.
  std::chrono::microseconds spin{1000};
  /// Limit on dialling, the handshake and setting up a channel; positive.
  std::chrono::milliseconds connect_timeout{30'000};
  /// A peer that gives no sign of life for this long is lost; at least 100 ms.
  std::chrono::milliseconds peer_timeout{10'000};
  /// The largest control frame.
  std::size_t max_frame_bytes = std::size_t{8} << 20;
  /// Buffers in one message.
  std::size_t max_buffers = kMaxBuffers;
  /// Levels of values within values in one message.
  std::size_t max_nesting = 64;
  /// Bytes per peer that an agent receives ahead of its handlers; positive.
  std::size_t receive_window = std::size_t{64} << 20;
  /// Messages per pipe that were sent but not yet taken by the receiver; 1 to `kMaxQueuedMessages`.
  std::size_t max_queued_messages = 65'536;
  /// Bytes copied for those messages; 1 to `kMaxQueuedBytes`.
  std::size_t max_queued_bytes = std::size_t{64} << 20;
  /// Freed receive buffers kept for reuse while traffic lasts; 0 keeps none.
  std::size_t buffer_cache = std::size_t{1} << 30;
  /// Threads that share one large same-host copy; 1 to 64.
  std::size_t copy_threads = 2;
  /// Connections per pipe for `striped`, and threads that serve them for the whole context; up to 64. With 0
  /// they are chosen from the usable cores, and if both are 0 the channel is off below four cores.
  std::size_t stripes = 0;
  std::size_t io_threads = 0;
  /// Let any process of this user read ours, which `cma` needs between siblings under Yama scope 1.
  bool cma_allow_ptrace = false;
  /// Whether to keep the counters that `Context::metrics` returns.
  bool metrics = true;
  /// GPU memory that `cuda_ipc` sends through, for each pipe and sending GPU; 2 MiB to 1 GiB.
  std::size_t cuda_ipc_outbox = std::size_t{64} << 20;

  static constexpr std::size_t kMaxQueuedMessages = std::size_t{1} << 20;
  static constexpr std::size_t kMaxQueuedBytes = std::size_t{1} << 30;

 private:
  Config() = default;
  /// Applies the `contents` of a TOML file, and then the environment.
  Config(const std::filesystem::path& file, const std::string& contents);

  /// Where `load` found each value, by key and value, so that `validate` can point there.
  std::map<std::string, std::string> origins_;
};

}  // namespace tensorway
