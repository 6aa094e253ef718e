#include "barrier_coordinator.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {

void BarrierCoordinator::on_report(Link& link, const Header& header) {
  const WorkerId from = link.peer().id;
  if (auto abandoned = reports_.extract(from)) answer(abandoned.mapped(), BarrierResult::kAgain);
  if ((header.flags & kWithdrawn) != 0) return link.acknowledge(header.id);

  if (last_result_ && last_result_->cutoff == header.epoch && (header.flags & kFirstReport) == 0) {
    // This worker missed the result when its pipe broke, and the others have moved on. Repeat it.
    Report late{link.shared_from_this(), header};
    return answer(late, last_result_->result, last_result_->cutoff, last_result_->text);
  }

  const bool opens_round = reports_.empty();
  // A worker that could not be reached at an earlier barrier may only have been late to start.
  if (opens_round && (header.flags & kFirstReport) != 0) lost_.clear();
  lost_.erase(from);
  reports_[from] = {link.shared_from_this(), header};
  if (opens_round) {
    suspects_.clear();
    for (Peer& peer : agent_.worker_table().peers()) watch(peer);
  }
  decide();
}

void BarrierCoordinator::watch(Peer& peer) {
  const WorkerInfo& worker = peer.info;
  if (lost_.contains(worker.id)) return;
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    if (peer.links.empty() && Clock::now() < peer.assumed_dead_until)
      throw PeerLost(fmt::format("peer lost: worker \"{}\" gives no sign of life", worker.name));
    Link& link = agent_.membership().link_to(peer);
    if (worker.id < agent_.worker_table().self().info.id) link.send_control(kPing);
  });
  if (failure) lost_.emplace(worker.id, *failure);
}

// A worker with a lower id has answered a ping. The workers that can reach it report there and not here, so
// this round would never be complete.
void BarrierCoordinator::on_pong(const WorkerInfo& worker) {
  if (worker.id >= agent_.worker_table().self().info.id) return;
  const std::string text =
      fmt::format("peer lost: worker \"{}\" is alive, but not every worker can reach it", worker.name);
  for (auto& [id, report] : std::exchange(reports_, {})) answer(report, BarrierResult::kPeerLost, 0, text);
}

void BarrierCoordinator::on_link_closed(const Link& link, bool last, const Error& reason) {
  const WorkerInfo& worker = link.peer();
  if (const auto report = reports_.find(worker.id);
      report != reports_.end() && report->second.link.get() == &link) {
    agent_.engine().dispose(std::move(report->second.link));
    reports_.erase(report);
  }
  // An agent that shuts down closes its own pipes, which says nothing about the peers. They turn to the next
  // coordinator.
  if (!last || reports_.empty() || agent_.closed()) return;
  if (link.was_open() && !link.pipe().fell_silent() && suspects_.insert(worker.id).second) {
    watch(*link.member());
  } else {
    lost_.insert_or_assign(worker.id, reason);
  }
  decide();
}

void BarrierCoordinator::decide() {
  if (reports_.size() + lost_.size() < agent_.worker_table().peers().size()) return;
  const auto cutoff_of = [](const auto& entry) { return entry.second.header.epoch; };
  const auto [lowest, highest] = std::ranges::minmax_element(reports_, {}, cutoff_of);
  const Epoch cutoff = cutoff_of(*highest);
  const bool agreed = cutoff_of(*lowest) == cutoff;

  if (!agreed && cutoff == kAllEpochs) {
    const std::string text =
        fmt::format("worker \"{}\" is shutting down, so it will never reach this barrier",
                    highest->second.link->peer().name);
    for (auto& [id, report] : reports_) {
      if (report.header.epoch != kAllEpochs) answer(report, BarrierResult::kMismatch, 0, text);
    }
    std::erase_if(reports_, [](const auto& entry) { return !entry.second.link; });
    return;
  }

  const auto had_work = [](const auto& entry) { return (entry.second.header.flags & kHadWork) != 0; };
  BarrierResult result = lost_.empty() ? BarrierResult::kDone : BarrierResult::kPeerLost;
  if (!agreed || std::ranges::any_of(reports_, had_work)) result = BarrierResult::kAgain;
  const std::string text = result == BarrierResult::kPeerLost ? lost_.begin()->second.what() : "";
  if (result != BarrierResult::kAgain) last_result_ = {cutoff, result, text};
  for (auto& [id, report] : std::exchange(reports_, {})) answer(report, result, cutoff, text);
}

void BarrierCoordinator::answer(Report& report, BarrierResult result, Epoch cutoff, std::string_view text) {
  report.link->acknowledge(report.header.id, WireWriter().put(result).put(cutoff).put_text(text).bytes());
  agent_.engine().dispose(std::move(report.link));
}

}  // namespace tensorway::rpc::detail
