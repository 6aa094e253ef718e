#pragma once

#include <map>
#include <set>

#include "link.h"

namespace tensorway::rpc::detail {

/// The reply to a barrier report. On the wire it is followed by the highest cutoff that was reported, and the
/// text of any error.
enum class BarrierResult : std::uint8_t { kAgain = 1, kDone = 2, kPeerLost = 3, kMismatch = 4 };

/// Collects the reports of a barrier, on the living worker with the lowest id. Once every reachable worker
/// has reported, it replies to all: `kDone` if they have the same cutoff and none had new work, and else
/// `kAgain`. Owned by the progress lock.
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

  /// Dials `peer` if there is no link to it, since only a pipe shows that a worker has died without
  /// reporting.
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
