#include "fuzz/fake_peer.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/fake_driver.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/channels.h"
#include "tensorway/detail/engine_core.h"
#include "tensorway/detail/promise.h"
#include "tensorway/tensorway.h"

namespace tensorway::fuzz {
namespace {

constexpr std::size_t kOpeningBytes = 32;
constexpr std::size_t kTokenBytes = 16;
constexpr std::size_t kPeerMemoryBytes = 64 << 10;
constexpr std::string_view kPeerSecret = "fuzz";

std::uint64_t* peer_memory() { return reinterpret_cast<std::uint64_t*>(kPeerMemory); }

std::string peer_opening() { return "TENSORWY" + u32(3) + u32(3) + std::string(16, 'n'); }

std::string proof(const std::string& purpose, const std::string& transcript) {
  const std::string proved = text(purpose) + transcript;
  std::string digest(32, '\0');
  HMAC(EVP_sha256(), kPeerSecret.data(), kPeerSecret.size(),
       reinterpret_cast<const unsigned char*>(proved.data()), proved.size(),
       reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return digest;
}

/// The word is random, so no script could pass `cma`'s probe by itself.
void keep_probe_word(std::string_view written) {
  static const std::string heading = u32(10) + u16(8) + u16(kCma) + u8(1) + u8(1);
  const std::size_t found = written.substr(0, 256).find(heading);
  if (found == std::string_view::npos) return;
  written.remove_prefix(found + heading.size());
  peer_memory()[0] = take<std::uint64_t>(written);
}

/// A plugin's channel. Which devices it links is declared by the built-in one that stands for it.
class Declared final : public ChannelFactory {
 public:
  Declared(Registry plugins, const std::string& name)
      : plugins_(std::move(plugins)), loaded_(plugins_.channel(name)) {}

  [[nodiscard]] std::string_view name() const override { return loaded_.name(); }
  [[nodiscard]] Reach reach() const override { return loaded_.reach(); }
  [[nodiscard]] bool carries(DeviceType source, DeviceType target) const override {
    return builtin_.channel(name()).carries(source, target);
  }
  [[nodiscard]] Failure diagnose(const Config& config) const override { return loaded_.diagnose(config); }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return loaded_.create(host);
  }

 private:
  const Registry builtin_ = builtin_registry();
  const Registry plugins_;
  const ChannelFactory& loaded_;
};

}  // namespace

struct FakePeer::Line {
  bool peer_dialled = false;
  bool awaits_handshake = true;
  bool is_side = false;
  std::string name;
  std::string input;
  /// The first bytes that the context wrote.
  std::string heard;
  std::size_t room = SIZE_MAX;
  bool ended = false;
  /// Null once closed. Owned by the progress lock.
  FakeConnection* connection = nullptr;
};

class FakePeer::FakeConnection final : public Connection {
 public:
  FakeConnection(FakePeer& peer, std::shared_ptr<Line> line) : peer_(peer), line_(std::move(line)) {
    line_->connection = this;
  }
  ~FakeConnection() override {
    check(line_->connection == nullptr, "a connection is closed before it is destroyed");
  }

  void want(Readiness events) override { wanted_ = events; }
  void close() override { line_->connection = nullptr; }
  [[nodiscard]] std::string peer_address() const override { return "the fuzzer"; }
  [[nodiscard]] std::optional<pid_t> peer_process() const override { return getpid(); }

  std::size_t read(std::span<const iovec> into) override {
    const std::lock_guard lock(peer_.mutex_);
    if (line_->input.empty() && line_->ended) throw PeerLost("the connection ended");
    std::size_t total = 0;
    for (const iovec& piece : into)
      total += line_->input.copy(static_cast<char*>(piece.iov_base), piece.iov_len, total);
    line_->input.erase(0, total);
    return total;
  }

  std::size_t write(std::span<const iovec> from) override {
    const std::lock_guard lock(peer_.mutex_);
    if (line_->ended) throw PeerLost("the connection ended");
    // Copied, so that AddressSanitizer sees every byte that would be sent.
    std::string written;
    for (const iovec& piece : from) {
      if (piece.iov_len > 0)
        written.append(static_cast<const char*>(piece.iov_base),
                       std::min(piece.iov_len, line_->room - written.size()));
    }
    line_->room -= written.size();
    peer_.activity_ += written.size();
    if (line_->awaits_handshake) line_->heard += written;
    keep_probe_word(written);
    return written.size();
  }

  bool report_readiness() {
    std::unique_lock lock(peer_.mutex_);
    peer_.answer_handshake(*line_);
    const Readiness ready{wanted_.read && (line_->ended || !line_->input.empty()),
                          wanted_.write && (line_->ended || line_->room > 0)};
    lock.unlock();
    if (ready == Readiness{}) return false;
    observer_->on_ready(ready);
    return true;
  }

 private:
  FakePeer& peer_;
  const std::shared_ptr<Line> line_;
  Readiness wanted_;
};

class FakePeer::FakeAcceptor final : public Acceptor {
 public:
  FakeAcceptor(FakePeer& peer, std::string_view address) : peer_(peer), address_(address) {}

  [[nodiscard]] std::string address() const override { return address_; }
  void pause(bool /*paused*/) override {}
  std::unique_ptr<Connection> accept() override { return peer_.add_line(true); }

  void start(Engine& engine, Task on_ready) override {
    on_ready_ = std::move(on_ready);
    if (!address_.starts_with("door")) return;
    peer_.engine_ = engine.shared_from_this();
    peer_.door_ = &on_ready_;
  }

  void close() override {
    if (peer_.door_ == &on_ready_) peer_.door_ = nullptr;
  }

 private:
  FakePeer& peer_;
  const std::string address_;
  Task on_ready_;
};

class FakePeer::FakeTransport final : public Transport {
 public:
  FakeTransport(FakePeer& peer, std::string_view name) : peer_(peer), name_(name) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }

  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& /*config*/) const override {
    return std::make_unique<FakeAcceptor>(peer_, address.empty() ? "side" : address);
  }

  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& /*engine*/, std::string_view address,
                                                    Load /*load*/) const override {
    if (address == "nowhere") throw PeerLost("connection refused");
    return peer_.add_line(false);
  }

 private:
  FakePeer& peer_;
  const std::string_view name_;
};

FakePeer::FakePeer() {
  // Once for all the targets in a process.
  static const bool mapped = mmap(peer_memory(), kPeerMemoryBytes, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == peer_memory();
  check(mapped, "the address that the seeds name is free");
  peer_memory()[1] = kPeerGeneration;
}

Registry FakePeer::registry() {
  Registry registry;
  const std::shared_ptr<const Transport> fake = std::make_shared<FakeTransport>(*this, "fake");
  registry.add(fake);
  registry.add(std::make_shared<FakeTransport>(*this, "other"));
  registry.add(channels::basic());
  registry.add(channels::cma(fake));
  registry.add(channels::striped());
  Registry plugins;
  for (const char* file : {FUZZ_PLUGINS}) load_plugin(file, plugins);
  for (const std::string& name : plugins.names(BackendKind::kChannel))
    registry.add(std::make_shared<Declared>(plugins, name));
  registry.add(DeviceType::kCuda, fake_driver);
  return registry;
}

Config FakePeer::config(const Registry& registry) {
  Config config = Config::defaults();
  config.transports = {"fake", "other"};
  config.channels = registry.names(BackendKind::kChannel);
  config.host_id = "here";
  config.secret = kPeerSecret;
  config.log = LogLevel::kOff;
  config.spin = {};
  config.max_frame_bytes = 256 << 10;
  config.receive_window = 100;
  config.stripes = 3;
  config.cuda_ipc_outbox = 2 << 20;
  return config;
}

std::unique_ptr<Connection> FakePeer::add_line(bool peer_dials) {
  const std::lock_guard lock(mutex_);
  const auto line = std::make_shared<Line>();
  line->peer_dialled = peer_dials;
  line->ended = vanished_;
  line->name = std::array{"peer", "third", "agent", "?"}[peer_dials ? next_name_ % 4 : 0];
  ++activity_;
  line->awaits_handshake = !lines_.empty() || (mode_ & kOwnHandshake) == 0;
  if (line->awaits_handshake) line->input = peer_opening();
  lines_.push_back(line);
  return std::make_unique<FakeConnection>(*this, line);
}

void FakePeer::answer_handshake(Line& line) const {
  if (!line.awaits_handshake || line.heard.size() < kOpeningBytes + (line.peer_dialled ? 0 : kTokenBytes))
    return;
  line.awaits_handshake = false;
  const std::string opening = line.heard.substr(0, kOpeningBytes);
  const std::string token =
      line.peer_dialled ? std::string(kTokenBytes, '\0') : line.heard.substr(kOpeningBytes, kTokenBytes);
  line.input += line.peer_dialled ? token + proof("dial" + token, peer_opening() + opening)
                                  : u32(1) + proof("accept" + token, opening + peer_opening());
  line.is_side = token != std::string(kTokenBytes, '\0');
  if (line.is_side || (&line == lines_.front().get() && (mode_ & kOwnGreeting) != 0)) return;
  line.input += text(greeting({"fake"}, line.name)) + (line.peer_dialled ? "" : text(u8(1)));
}

void FakePeer::begin(std::uint8_t mode) {
  {
    const std::lock_guard lock(mutex_);
    mode_ = mode;
    lines_.clear();
    control_ = 0;
    vanished_ = false;
  }
  if ((mode & kPeerDials) != 0) knock(0);
}

void FakePeer::knock(std::uint8_t name) {
  const Engine::Lock progress(*engine_);
  next_name_ = name;
  if (door_ != nullptr) (*door_)();
}

void FakePeer::play(std::string_view script,
                    const std::function<void(std::uint8_t, std::string_view)>& on_user,
                    const std::function<void(std::uint8_t, std::string&)>& censor) {
  for (settle(); !script.empty(); settle()) {
    std::string_view part = take_part(script);
    const auto kind = static_cast<Step>(take<std::uint8_t>(part) % static_cast<std::uint8_t>(Step::kEnd));
    const auto argument = take<std::uint8_t>(part);
    std::string body(part);
    if (censor && kind == Step::kFrame) censor(argument & 15U, body);
    if (kind == Step::kKnock) knock(argument);
    kind == Step::kUser ? on_user(argument, body) : act(kind, argument, body, static_cast<bool>(censor));
  }
}

void FakePeer::act(Step kind, std::uint8_t argument, const std::string& body, bool only_frames) {
  const std::lock_guard lock(mutex_);
  if (lines_.empty()) return;
  const std::size_t index = kind == Step::kFrame ? control_ : argument % lines_.size();
  Line& line = *lines_[index];
  const bool raw = kind == Step::kBytes || kind == Step::kCounted;
  if (line.ended || (raw && only_frames && !line.is_side)) return;
  std::string_view number = body;
  if (kind == Step::kFrame) line.input += u32(body.size()) + u16(argument & 15U) + u16(argument >> 4U) + body;
  if (kind == Step::kBytes) line.input += body;
  if (kind == Step::kCounted) line.input += text(body);
  if (kind == Step::kHangUp) line.ended = true;
  if (kind == Step::kThrottle) line.room = take<std::uint32_t>(number);
  if (kind == Step::kControl) control_ = index;
}

bool FakePeer::report_readiness() {
  const Engine::Lock progress(*engine_);
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Line>> lines = lines_;
  lock.unlock();
  bool any = false;
  for (const std::shared_ptr<Line>& line : lines)
    any |= line->connection != nullptr && line->connection->report_readiness();
  return any;
}

bool FakePeer::await_work() {
  const auto done = std::make_shared<detail::Promise<void>>(*engine_);
  const Future<void> future = done->future();
  bool tasks = false;
  {
    const Engine::Lock lock(*engine_);
    using enum Engine::Queue;
    auto& core = detail::EngineCore::of(*engine_);
    for (const Engine::Queue queue : {kCopies, kBlocking, kContinuations, kCallbacks, kHandlers}) {
      if (!core.idle(queue) && !std::exchange(tasks, true))
        core.when_idle(queue, [done] { done->succeed(); });
    }
    // Steps start in order, so this one comes after those that are queued.
    if (!tasks) {
      engine_->post_step([&engine = *engine_, done] {
        const Engine::Lock inner(engine);
        done->succeed();
      });
    }
  }
  check(future.wait_for(std::chrono::seconds(20)), "the engine gets through its work");
  return tasks;
}

void FakePeer::settle() {
  // Several times, since a step that one round's polling has queued comes after that round's own.
  for (int quiet_rounds = 0; quiet_rounds < 4;) {
    while (report_readiness()) {
    }
    const std::size_t before = activity();
    const bool busy = await_work() || report_readiness() || activity() != before;
    quiet_rounds = busy ? 0 : quiet_rounds + 1;
  }
}

void FakePeer::vanish() {
  {
    const std::lock_guard lock(mutex_);
    vanished_ = true;
    for (const std::shared_ptr<Line>& line : lines_) line->ended = true;
  }
  settle();
}

std::size_t FakePeer::activity() {
  const std::lock_guard lock(mutex_);
  return activity_;
}

std::string step(Step kind, std::uint8_t argument, const std::string& body) {
  return (encode(kind) + u8(argument) + body).append(kSeparator);
}

std::string greeting(const std::vector<std::string>& transports, const std::string& name) {
  std::string all = text(name) + text("here") + std::string(32, '\0') + u32(transports.size());
  for (const std::string& transport : transports) all += text(transport);
  all += u32(7);
  for (const char* channel : {"basic", "cma", "striped", "cuda_staged", "cuda_ipc", "nccl", "ucx"})
    all += text(channel);
  return all + u64(256 << 10) + u64(3) + u64(65536) + u64(64 << 20);
}

std::string open_channel(Slot slot) {
  std::string steps = frame(5, "", slot);
  if (slot == kBasic || slot == kCma || slot == kStriped || slot == kUcx)
    steps += frame(7, std::string(kTokenBytes, 't') + text(""), slot);
  if (slot == kCma)
    steps += frame(8, u8(1) + u8(1) + u64(7), slot) + frame(8, u8(1) + u8(2) + u64(kPeerMemory), slot);
  if (slot == kUcx)
    steps +=
        frame(8, u8(2) + u32(0) + u8(0) + u64(1) + u8(0), slot) + frame(8, u8(6) + u32(0) + u16(0), slot);
  return steps + frame(6, u8(1) + u8(0) + text(""), slot);
}

}  // namespace tensorway::fuzz
