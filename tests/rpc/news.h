#pragma once

#include "rpc/group.h"

namespace tensorway::rpc::test {

/// Collects an agent's `MemberEvent`s. It must outlive the agent.
class News {
 public:
  void follow(Agent& agent) {
    agent.on_member_change([this](const MemberEvent& event) {
      const std::lock_guard lock(mutex_);
      events_.push_back(event);
      changed_.notify_all();
    });
  }

  MemberEvent next_event() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, 60s, [this] { return !events_.empty(); }))
      throw std::runtime_error("no event came");
    MemberEvent event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  /// As in "w1 lost 2", where 2 is the epoch.
  std::string next() {
    constexpr std::array kChanges{" joined ", " left ", " lost ", " returned ", " restarted "};
    const MemberEvent event = next_event();
    return event.worker.name + kChanges.at(static_cast<std::size_t>(event.change)) +
           std::to_string(event.epoch);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<MemberEvent> events_;
};

/// An open group of one, which answers `kEcho`.
inline Agent open_agent(const std::string& name, WorkerId id, const std::function<void(Agent&)>& prepare = {},
                        const Config& config = Config::defaults()) {
  Agent agent(name, builtin_registry(), config);
  agent.handle(kEcho, echo);
  if (prepare) prepare(agent);
  agent.start_open(id);
  return agent;
}

inline std::vector<std::string> names_in(const Agent& agent) {
  std::vector<std::string> names;
  for (const WorkerInfo& worker : agent.workers()) names.push_back(worker.name);
  return names;
}

}  // namespace tensorway::rpc::test
