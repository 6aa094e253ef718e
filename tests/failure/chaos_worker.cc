// One worker of chaos.py: chaos_worker SEED fixed|open INDEX URL... It obeys the words on its standard input,
// and answers each with a line. At the first broken promise it says which, and exits with 1.

#include <sys/prctl.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <set>
#include <sstream>
#include <thread>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

constexpr std::size_t kLargestTensor = 6 * kMiB;
/// What a busy machine may add to any limit.
constexpr auto kSlack = 8s;

[[noreturn]] void broken(const std::string& promise) {
  std::cerr << "BROKEN: " + promise + "\n";
  std::_Exit(1);
}

/// Stands still while the process is stopped.
class AwakeClock {
 public:
  [[nodiscard]] Clock::duration now() const { return kTick * ticks_.load(); }

 private:
  static constexpr auto kTick = 20ms;
  std::atomic<std::int64_t> ticks_ = 0;
  std::jthread thread_{[this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++ticks_) std::this_thread::sleep_for(kTick);
  }};
};

/// A message's payload. Each tensor is a slice of the noise that all workers have.
struct Manifest {
  struct Slice {
    std::size_t offset = 0;
    std::size_t size = 0;
  };
  /// With the type, unique in the whole run.
  std::uint64_t serial = 0;
  /// Whom a `kAsk` is passed on to.
  std::uint64_t onward = 0;
  std::size_t count = 0;
  std::array<Slice, 5> slices{};
};

std::string_view slice_of(const Manifest::Slice& slice) {
  static const std::string pool = noise(kLargestTensor + kMiB, 1);
  return std::string_view(pool).substr(slice.offset, slice.size);
}

Manifest verify(const Message& message) {
  Manifest manifest;
  if (message.payload.size() != sizeof manifest) broken("a payload has changed its size");
  std::memcpy(&manifest, message.payload.data(), sizeof manifest);
  if (message.tensors.size() != manifest.count) broken("a message has lost or gained tensors");
  for (std::size_t i = 0; i < manifest.count; ++i) {
    if (contents(message.tensors[i]) != slice_of(manifest.slices.at(i)))
      broken("wrong bytes in a tensor of size " + std::to_string(manifest.slices.at(i).size));
  }
  return manifest;
}

Message random_message(MessageType type, std::size_t workers, std::mt19937_64& random) {
  constexpr std::array<std::size_t, 8> kBounds{1, 64, 64, 4096, 4096, 150'000, kMiB, kLargestTensor};
  Manifest manifest{random(), random() % workers};
  manifest.count = random() % (manifest.slices.size() + 1);
  const std::size_t bound = kBounds.at(random() % kBounds.size());
  Message message{type};
  for (Manifest::Slice& slice : std::span(manifest.slices).first(manifest.count)) {
    slice = {random() % kMiB, random() % bound};
    message.tensors.push_back(tensor_of(std::string(slice_of(slice))));
  }
  message.payload.assign(reinterpret_cast<const char*>(&manifest), sizeof manifest);
  return message;
}

std::string name_of(std::size_t id) { return "w" + std::to_string(id); }

class Worker {
 public:
  Worker(std::uint64_t seed, bool open, WorkerId id, const std::vector<std::string>& urls)
      : random_(seed),
        open_(open),
        size_(urls.size()),
        agent_(name_of(id), builtin_registry(), config_, {urls[id]}) {
    agent_.handle(kEcho, [this](Message request, const WorkerInfo& caller) {
      take(request);
      return echo(std::move(request), caller);
    });
    agent_.handle(kAsk, [this](Message request, const WorkerInfo& /*caller*/) {
      const auto onward = static_cast<WorkerId>(take(request).onward);
      request.type = kEcho;
      Message response = agent_.call(onward, std::move(request)).result.get();
      response.type = response_type(kAsk);
      return response;
    });
    agent_.handle_one_way(kNote, [this](const Message& note, const WorkerInfo& /*sender*/) { take(note); });
    agent_.on_member_change([this](const MemberEvent& event) { follow(event); });
    if (open) {
      agent_.start_open(id);
      return;
    }
    std::vector<WorkerInfo> group;
    for (WorkerId other = 0; other < size_; ++other) group.push_back({name_of(other), other, urls[other]});
    agent_.start(group);
  }

  void introduce(const std::string& url) {
    const std::string result = outcome([&] { agent_.introduce({url}); });
    if (result != "ok" && !result.starts_with("PeerLost")) broken("introduce: " + result);
    introduced_ = result == "ok";
  }

  /// A thread for each callee, so that one which is gone does not hold up the traffic to the others.
  void go() {
    for (WorkerId to = 0; to < size_; ++to) {
      callers_.emplace_back([this, to, seed = random_()](const std::stop_token& stop) {
        for (std::mt19937_64 random(seed); !stop.stop_requested();) {
          burst(to, random);
          std::this_thread::sleep_for(1ms * (random() % 20));
        }
      });
    }
  }

  void drain() {
    for (std::jthread& caller : callers_) caller.request_stop();
    callers_.clear();
    await("a callback for every operation", kSlack, [this] { return callbacks_ == operations_; });
  }

  /// With every fault mended. An open group must come together without anyone making calls.
  void settle() {
    const auto limit = 4 * config_.peer_timeout + kSlack;
    await("contact with every worker", limit, [this] { return agent_.workers().size() == size_; });
    for (WorkerId to = 0; to < size_; ++to) {
      // The first may still take a pipe that the other end has given up.
      await("an answer from " + name_of(to), limit, [&] {
        const Future<Message> answer = agent_.call(to, random_message(kEcho, size_, random_)).result;
        return !answer.failure() && (verify(answer.get()), true);
      });
    }
  }

  void leave() {
    drain();
    const std::string result = outcome([&] { agent_.join(); });
    if (result != "ok" && (open_ || !result.starts_with("PeerLost"))) broken("join: " + result);
  }

  /// Whether it was introduced; then, since the last time: successes, lost peers, other errors, and the
  /// longest wait in ms.
  std::string account() {
    const std::lock_guard lock(mutex_);
    std::ostringstream line;
    line << introduced_;
    for (std::int64_t& figure : figures_) line << ' ' << std::exchange(figure, 0);
    return line.str();
  }

 private:
  Manifest take(const Message& message) {
    const Manifest manifest = verify(message);
    const std::lock_guard lock(mutex_);
    if (!taken_.emplace(manifest.serial, message.type).second) broken("a message was handled twice");
    return manifest;
  }

  void follow(const MemberEvent& event) {
    using enum MemberEvent::Change;
    const std::lock_guard lock(mutex_);
    const MemberEvent last = std::exchange(news_[event.worker.name], event);
    const bool was_there = last.epoch != 0 && last.change != kLost && last.change != kLeft;
    const bool same = last.incarnation == event.incarnation;
    const auto arrival = last.epoch == 0 ? kJoined : same ? kReturned : kRestarted;
    const bool in_turn =
        was_there ? (event.change == kLost || event.change == kLeft) && same && event.epoch == last.epoch
                  : event.change == arrival && event.epoch == last.epoch + 1;
    if (!in_turn) broken("news of " + event.worker.name + " is out of turn");
  }

  void await(const std::string& what, Clock::duration limit, const std::function<bool()>& condition) const {
    const Clock::duration deadline = clock_.now() + limit;
    while (!condition()) {
      if (clock_.now() > deadline) broken("still waiting for " + what);
      std::this_thread::sleep_for(1ms);
    }
  }

  struct Sent {
    Message message;
    Timeout timeout;
    Future<Message> response;
    Future<void> delivery;
    Future<void> released;
  };

  void burst(WorkerId to, std::mt19937_64& random) {
    if (outcome([&] { static_cast<void>(agent_.worker(to)); }) != "ok") return;
    std::vector<Sent> burst(1 + random() % 4);
    const Clock::duration began = clock_.now();
    for (Sent& sent : burst) {
      sent.message = random_message(std::array{kEcho, kEcho, kAsk, kNote}.at(random() % 4), size_, random);
      if (random() % 4 == 0) sent.timeout = 1us * (1 << random() % 20);
      const SendOptions options{sent.timeout, sent.timeout ? kNoLane : static_cast<Lane>(random() % 2)};
      const auto count = [this](const auto& operation) {
        ++operations_;
        operation.result.on_done(
            [this, seen = std::make_shared<std::atomic<bool>>()](const auto& /*result*/) {
              if (seen->exchange(true)) broken("an operation ended twice");
              ++callbacks_;
            });
        return std::pair(operation.result, operation.released);
      };
      if (sent.message.type == kNote) {
        std::tie(sent.delivery, sent.released) = count(agent_.post(to, sent.message, options));
      } else {
        std::tie(sent.response, sent.released) = count(agent_.call(to, sent.message, options));
      }
    }
    // A lane may make each wait for the one before, and each may meet two silent workers.
    const Clock::duration limit = 3 * config_.peer_timeout * std::ssize(burst) + kSlack;
    await("the operations on " + name_of(to), limit, [&] {
      std::erase_if(burst, [&](Sent& sent) { return is_over(sent, to, clock_.now() - began); });
      return burst.empty();
    });
  }

  bool is_over(Sent& sent, WorkerId to, Clock::duration waited) {
    if (sent.released.done()) {
      // Whoever read them now would get wrong bytes.
      for (const Buffer& tensor : std::exchange(sent.message.tensors, {}))
        std::memset(tensor.data, 0, tensor.size);
    }
    if (sent.response.valid() ? !sent.response.done() : !sent.delivery.done()) {
      if (sent.timeout && waited > *sent.timeout + kSlack) broken("an operation has outlived its time-out");
      return false;
    }
    if (!sent.message.tensors.empty()) return false;

    const std::string result =
        outcome(sent.response.valid() ? sent.response.failure() : sent.delivery.failure());
    if (result == "ok" && sent.response.valid()) {
      verify(sent.response.get());
      if (sent.response.get().payload != sent.message.payload) broken("a response went to the wrong call");
    }
    const bool lost =
        result.starts_with("PeerLost") && result.find('"' + name_of(to) + '"') != std::string::npos;
    const bool expected = result == "ok" || lost || (sent.timeout && result.starts_with("TimedOut")) ||
                          (sent.message.type == kAsk && result.starts_with("Remote"));
    if (!expected) broken("an operation on " + name_of(to) + " ended with " + result);
    const std::lock_guard lock(mutex_);
    ++figures_.at(result == "ok" ? 0 : lost ? 1 : 2);
    figures_[3] = std::max<std::int64_t>(figures_[3], waited / 1ms);
    return true;
  }

  std::mt19937_64 random_;
  const bool open_;
  const std::size_t size_;
  const Config config_ = Config::load();
  const AwakeClock clock_;
  bool introduced_ = false;
  std::atomic<std::uint64_t> operations_ = 0;
  std::atomic<std::uint64_t> callbacks_ = 0;

  std::mutex mutex_;
  std::set<std::pair<std::uint64_t, MessageType>> taken_;
  std::map<std::string, MemberEvent> news_;
  std::array<std::int64_t, 4> figures_{};

  Agent agent_;
  std::vector<std::jthread> callers_;
};

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

void obey(const std::vector<std::string>& arguments) {
  Worker worker(std::stoull(arguments[0]), arguments[1] == "open", std::stoul(arguments[2]),
                {arguments.begin() + 3, arguments.end()});
  for (std::string word; word != "leave" && std::getline(std::cin, word);) {
    if (word.find("://") != std::string::npos) worker.introduce(word);
    if (word == "go") worker.go();
    if (word == "drain") worker.drain();
    if (word == "settle") worker.settle();
    if (word == "leave") worker.leave();
    std::cout << worker.account() << std::endl;
  }
}

}  // namespace
}  // namespace tensorway::rpc::test

int main(int argc, char** argv) {
  using namespace tensorway::rpc::test;
  if (argc < 5 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return 2;
  // libuv keeps a pipe for the whole process.
  tensorway::Context(tensorway::builtin_registry()).close();
  const std::ptrdiff_t before = open_descriptors();
  obey({argv + 1, argv + argc});
  if (open_descriptors() != before) broken("descriptors are left over");
}
