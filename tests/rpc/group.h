#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <string>

#include "tensorway/rpc/agent.h"
#include "tensorway/tensorway.h"

namespace tensorway::rpc::test {

using namespace std::chrono_literals;

inline constexpr MessageType kEcho = user_request(0);
inline constexpr MessageType kAsk = user_request(1);
inline constexpr MessageType kOther = user_request(2);
inline constexpr MessageType kNote = user_one_way(0);
inline constexpr std::size_t kMiB = std::size_t{1} << 20;

inline Message answer(const Message& request, std::string payload = {}) {
  return {response_type(request.type), std::move(payload)};
}

inline Message echo(Message request, const WorkerInfo& /*caller*/) {
  request.type = response_type(request.type);
  return request;
}

inline std::string noise(std::size_t size, unsigned seed) {
  std::mt19937_64 random(seed);
  std::string text(size + sizeof(std::uint64_t), '\0');
  for (std::size_t i = 0; i < size; i += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::char_traits<char>::copy(&text[i], reinterpret_cast<const char*>(&word), sizeof word);
  }
  text.resize(size);
  return text;
}

inline Buffer tensor_of(std::string contents) {
  auto owner = std::make_shared<std::string>(std::move(contents));
  return {owner->data(), owner->size(), owner};
}

inline std::string_view contents(const Buffer& tensor) {
  return {static_cast<const char*>(tensor.data), tensor.size};
}

/// A count that threads raise and wait for. The wait is not one of tensorway's, so it stalls a handler.
class Tally {
 public:
  void add() {
    const std::lock_guard lock(mutex_);
    ++count_;
    changed_.notify_all();
  }
  void await(std::size_t count = 1) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return count_ >= count; });
  }
  std::size_t count() {
    const std::lock_guard lock(mutex_);
    return count_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t count_ = 0;
};

/// Agents "w0", "w1", ... in this process, joined by real sockets. Each answers `kEcho`.
class Group {
 public:
  explicit Group(std::size_t size, const Config& config = Config::defaults(),
                 const AgentOptions& options = {})
      : Group(size, config, [&](WorkerId /*id*/) { return options; }) {}

  Group(std::size_t size, const Config& config, const std::function<AgentOptions(WorkerId)>& options_of) {
    for (WorkerId id = 0; id < size; ++id) {
      const std::string name = "w" + std::to_string(id);
      agents_.emplace_back(name, builtin_registry(), config, options_of(id)).handle(kEcho, echo);
      workers.push_back({name, id, agents_.back().url()});
    }
  }

  Agent& operator[](std::size_t id) { return agents_[id]; }
  auto begin() { return agents_.begin(); }
  auto end() { return agents_.end(); }

  void start() {
    for (Agent& agent : agents_) agent.start(workers);
  }

  std::vector<WorkerInfo> workers;

 private:
  std::deque<Agent> agents_;
};

/// The kind and text of a failure, for matching; "ok" without one.
inline std::string outcome(const Failure& failure) {
  if (!failure) return "ok";
  constexpr std::array kNames{"",       "TimedOut",        "PeerLost", "Overloaded", "InvalidMessage",
                              "Closed", "InvalidArgument", "Remote",   "Cancelled"};
  return std::string(kNames.at(static_cast<std::size_t>(failure->kind()))) + ": " + failure->what();
}

template <typename T>
std::string outcome(const Operation<T>& operation) {
  return outcome(operation.result.failure());
}

template <std::invocable Action>
std::string outcome(Action action) {
  try {
    action();
    return "ok";
  } catch (const Error& error) {
    return outcome(Failure(error));
  }
}

}  // namespace tensorway::rpc::test
