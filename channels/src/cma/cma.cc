#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "pull_channel.h"
#include "tensorway/backend/process.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// Returns 0, or the `errno` of the failure.
int read_process(pid_t pid, std::span<iovec> remote, std::span<iovec> local) {
  while (!local.empty()) {
    const ssize_t copied = process_vm_readv(pid, local.data(), local.size(), remote.data(), remote.size(), 0);
    if (copied <= 0) return copied == 0 ? EFAULT : errno;
    consume(remote, static_cast<std::size_t>(copied));
    consume(local, static_cast<std::size_t>(copied));
  }
  return 0;
}

int read_word(pid_t pid, void* address, std::uint64_t& word) {
  std::array remote{iovec{address, sizeof word}};
  std::array local{iovec{&word, sizeof word}};
  return read_process(pid, remote, local);
}

Error forbidden(int code) {
  return InvalidArgument(
      "process_vm_readv is not allowed (" + describe_errno(code) +
      "); a container needs CAP_SYS_PTRACE for it, and Yama scope 1 needs cma_allow_ptrace");
}

/// Cross-memory attach: the kernel copies from the sender's address space into ours.
///
/// To open, each receiver has the sender keep a random word and reads it back, which proves that it may read
/// the right process. Reading an offer's generation after each copy proves that the sender had not taken its
/// buffers back, died, or passed its process id on.
class CmaChannel final : public PullChannel {
 public:
  CmaChannel(ChannelHost& host, std::string_view transport) : PullChannel(host), transport_(transport) {}

  void open() override {
    if (host_.config().cma_allow_ptrace) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    // A process id that the peer merely claimed could be anybody's, so ask the kernel, through a Unix socket.
    host_.open_side(transport_, Transport::Load::kNone, [this](std::unique_ptr<Connection> side) {
      side_ = std::move(side);
      side_->close();
      const std::optional<pid_t> pid = side_->peer_process();
      if (!pid) return host_.opened(InvalidArgument("the two ends are in different PID namespaces"));
      peer_ = *pid;
      probe_ = WireReader(random_nonce()).get<std::uint64_t>();
      send_setup(WireWriter().put(Step::kKeep).put(probe_).bytes());
    });
  }

 private:
  enum class Step : std::uint8_t { kKeep = 1, kKeptAt = 2 };

  void on_setup(WireReader& message) override {
    if (message.get<Step>() == Step::kKeep) {
      kept_ = message.get<std::uint64_t>();
      return send_setup(WireWriter().put(Step::kKeptAt).put(&kept_).bytes());
    }
    if (peer_ == 0) throw InvalidMessage("it answers a probe that was not made");
    std::uint64_t seen = 0;
    if (const int code = read_word(peer_, message.get<void*>(), seen); code != 0)
      return host_.opened(forbidden(code));
    host_.opened(seen == probe_ ? Failure() : InvalidArgument("the probe read another process"));
  }

  void copy(Pieces& pieces, const Generation& generation) const override {
    const int code = read_process(peer_, pieces.remote, pieces.local);
    std::uint64_t seen = 0;
    const int word_code = read_word(peer_, generation.address, seen);
    if (word_code == EPERM) forbidden(word_code).raise();
    if (word_code == ESRCH) throw PeerLost("the sender's process ended during the transfer");
    generation.check(seen);
    if (code != 0) throw InvalidArgument("cannot copy from the sender's buffer: " + describe_errno(code));
  }

  const std::string transport_;
  /// Kept open until the end, so that the peer's handshake can finish.
  std::unique_ptr<Connection> side_;
  std::uint64_t kept_ = 0;
  std::uint64_t probe_ = 0;
  /// Constant once the channel has opened.
  pid_t peer_ = 0;
};

class Cma final : public ChannelFactory {
 public:
  explicit Cma(std::shared_ptr<const Transport> transport) : transport_(std::move(transport)) {}

  [[nodiscard]] std::string_view name() const override { return "cma"; }
  [[nodiscard]] Reach reach() const override { return Reach::kHost; }
  /// For a transfer too small for two threads, shm's two copies on two cores beat the kernel's one.
  [[nodiscard]] Deference defers_to() const override { return {"shm", 2 * kBytesPerThread}; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    std::uint64_t word = 0;
    std::uint64_t seen = 0;
    if (const int code = read_word(getpid(), &word, seen); code != 0) return forbidden(code);
    int scope = 0;
    std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
    const bool allowed =
        scope == 0 || (scope == 1 && config.cma_allow_ptrace) || (scope < 3 && may_trace_anyone());
    if (allowed) return transport_->diagnose(config);
    return InvalidArgument("Yama's ptrace_scope is " + std::to_string(scope) +
                           ", so processes cannot read each other" +
                           (scope == 1 ? "; cma_allow_ptrace lifts that" : ""));
  }

  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<CmaChannel>(host, transport_->name());
  }

 private:
  static bool may_trace_anyone() {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> data{};
    return syscall(SYS_capget, &header, data.data()) == 0 &&
           (data[0].effective & CAP_TO_MASK(CAP_SYS_PTRACE)) != 0;
  }

  std::shared_ptr<const Transport> transport_;
};

}  // namespace

std::shared_ptr<const ChannelFactory> cma(std::shared_ptr<const Transport> transport) {
  return std::make_shared<Cma>(std::move(transport));
}

}  // namespace tensorway::channels
