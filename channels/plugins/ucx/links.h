#pragma once

#include <map>

#include "pump.h"

namespace tensorway::ucx {

/// How long the pipe's own connection gets to tell why the peer's UCX has gone or stalls.
inline constexpr Clock::duration kPatience = std::chrono::seconds(2);

/// Starts every control message of the channel. Those up to `kUnlinked` are for `Links`.
enum class Word : std::uint8_t {
  kAddress = 1,
  kLinked = 2,
  kUnlinked = 3,
  kAsk = 4,
  kStands = 5,
  kRevoked = 6,
  kDone = 7,
  kStop = 8,
};

/// The UCX connections of one pipe: one for CPU memory, and one for each other pair of devices in use, so
/// that a worker only ever meets one device. Owned by the progress lock.
///
/// The ends trade addresses and then a trial message, large enough to go the way that payloads will. So
/// whatever keeps UCX from working is known while another channel can still take over.
class Links {
 public:
  explicit Links(ChannelHost& host) : host_(host), engine_(host.engine()) {}

  /// These answer through `ChannelHost::opened`, `fail` and `probed`.
  void open();
  void probe(Device here, Device there);

  void on_control(Word word, WireReader& message);
  void close();

  /// For the transfer that has `range`. Null unless the link had come up.
  Pump* find(const Range& range);
  /// To be asked before each message. If the answer is no, the pipe ends soon.
  bool works(const Pump& pump);

 private:
  using Key = std::pair<Device, Device>;

  struct Link {
    std::shared_ptr<Pump> pump;
    ucp_tag_t trial_tag = 0;
    /// For both of its messages. Filled by the task that makes the worker.
    std::shared_ptr<Buffer> trial_memory = std::make_shared<Buffer>();
    bool has_worker = false;
    std::vector<std::byte> peer_address;
    ucp_tag_t peer_trial_tag = 0;
    int trials_passed = 0;
    bool peer_linked = false;
    bool up = false;
    bool probed = false;
    Failure failure;
    Engine::TimerId answer;
  };

  Link& begin(const Key& key);
  void connect_if_ready(const Key& key);
  void start_trial(const Key& key);
  void come_up_if_ready(const Key& key);
  void on_broken(const Key& key, const Error& reason);
  void answer(const Key& key);
  void end_pipe_soon(const Error& reason);
  static WireWriter message(Word word, const Key& key);

  ChannelHost& host_;
  Engine& engine_;
  /// Shows which way the peer is. Kept until the peer has it too.
  std::shared_ptr<Connection> side_;
  std::optional<std::string> peer_address_;
  std::map<Key, Link> links_;
  Engine::TimerId ending_;
};

}  // namespace tensorway::ucx
