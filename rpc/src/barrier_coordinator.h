#pragma once

#include <map>
#include <set>

#include "link.h"

namespace tensorway::rpc::detail {

/// The answer to a barrier report. The highest cut that was reported follows it, and then the text of any
/// error.
enum class BarrierResult : std::uint8_t { kAgain = 1, kDone = 2, kPeerLost = 3, kMismatch = 4 };

/// The gathering side of barriers, which the living worker with the lowest id plays: once every worker that
/// can be reached has reported, it tells them all whether they agree on the cut and none was restless. Owned
/// by the progress lock.
class BarrierCoordinator {
 public:
  explicit BarrierCoordinator(AgentCore& agent) : agent_(agent) {}

  void on_report(Link& link, const Header& header);
  void on_link_open(const WorkerInfo& worker) { lost_.erase(worker.id); }
  void on_pong(const WorkerInfo& worker);
  /// `last`: no other link to that worker is left.
  void on_link_closed(const Link& link, bool last, const Error& reason);

 private:
  struct Report {
    std::shared_ptr<Link> link;
    Header header;
  };

  /// Only a pipe tells of a worker that dies, or has died, without reporting.
  void watch(Peer& peer);
  void decide();
  void answer(Report& report, BarrierResult result, Epoch cutoff = 0, std::string_view text = {});

  /// How the last barrier ended.
  struct LastResult {
    Epoch cutoff = 0;
    BarrierResult result = BarrierResult::kDone;
    std::string text;
  };

  AgentCore& agent_;
  std::optional<LastResult> last_result_;
  std::map<WorkerId, Report> reports_;
  /// A broken pipe does not prove a worker lost, but a second failure in the same round does.
  std::set<WorkerId> suspects_;
  std::map<WorkerId, Error> lost_;
};

}  // namespace tensorway::rpc::detail
