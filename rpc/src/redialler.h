#pragma once

#include "link.h"

namespace tensorway::rpc::detail {

/// Dials the members of an open group whose pipes this worker has lost, and leaders that it has only heard
/// of. Nobody calls those, so a group that was split would otherwise stay split. Owned by the progress lock.
class Redialler {
 public:
  /// By default an hour in all where the address refuses at once, and longer where it is silent.
  static constexpr int kMaxAttempts = 360;

  explicit Redialler(AgentCore& agent) : agent_(agent) {}

  /// Tries with growing pauses until a pipe to `url` is admitted. Only a worker called `name` is accepted,
  /// or any if that is empty, since the port may have passed to another job. If it is trying already, only
  /// the name changes.
  void redial(const std::string& url, const std::string& name);
  [[nodiscard]] bool is_redialling(const std::string& url) const { return targets_.contains(url); }
  void stop(const std::string& url);
  void on_link_closed(const Link& link);
  void close();

 private:
  struct Target {
    std::string name{};
    int attempts = 0;
    /// Either the timer runs until the next attempt, or `link` is being dialled.
    Engine::TimerId timer{};
    const Link* link = nullptr;
  };

  void schedule(const std::string& url, Target& target);

  AgentCore& agent_;
  std::map<std::string, Target> targets_;
};

}  // namespace tensorway::rpc::detail
