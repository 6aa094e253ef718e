#include "discovery.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {

void introduce(AgentCore& agent, const std::vector<std::string>& urls, Timeout timeout,
               InterruptCheck check) {
  if (!agent.worker_table().open())
    throw InvalidArgument("only an open group takes new members; use start_open");
  const Clock::time_point began = Clock::now();
  std::set<std::string> asked{agent.url()};
  std::deque<std::pair<std::string, Future<Message>>> answers;
  const auto ask = [&](const std::string& url) {
    if (!asked.insert(url).second) return;
    const Engine::Lock lock(agent.engine());
    answers.emplace_back(url, agent.call_control(agent.membership().link_to(url), kMembers));
  };
  for (const std::string& url : urls) ask(url);

  bool reached = false;
  Failure best_error;
  for (; !answers.empty(); answers.pop_front()) {
    const auto [url, answer] = answers.front();
    if (!answer.wait_for(timeout ? *timeout - (Clock::now() - began) : Clock::duration::max(), check)) {
      throw TimedOut(fmt::format("not every member of the group has answered within {:g} s",
                                 std::chrono::duration<double>(*timeout).count()));
    }
    if (const Failure& failure = answer.failure()) {
      if (failure->kind() == ErrorKind::kRemote) throw InvalidArgument(failure->what());
      if (failure->kind() == ErrorKind::kClosed) failure->raise();
      if (failure->kind() == ErrorKind::kPeerLost) {
        // It may only be cut off, and then knows nothing of this worker.
        const Engine::Lock lock(agent.engine());
        agent.membership().redialler().redial(url);
      }
      // A wrong secret says more than a dead address does.
      if (!best_error || best_error->kind() == ErrorKind::kPeerLost) best_error = failure;
      continue;
    }
    reached = true;
    for (WireReader members(std::as_bytes(std::span(answer.get().payload))); !members.rest().empty();)
      ask(members.get_text());
  }
  if (!reached && best_error) best_error->raise();
}

WireWriter list_members(AgentCore& agent) {
  WireWriter members;
  for (const Peer* peer : agent.membership().connected()) members.put_text(peer->info.url);
  return members;
}

}  // namespace tensorway::rpc::detail
