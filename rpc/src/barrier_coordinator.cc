#include "barrier_coordinator.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {

void Coordinator::on_report(Link& link, const Header& header) {
  const WorkerId from = link.peer().id;
  if (auto abandoned = reports_.extract(from)) answer(abandoned.mapped(), Verdict::kAgain);
  if ((header.flags & kWithdrawn) != 0) return link.acknowledge(header.id);

  if (ending_ && ending_->cut == header.epoch && (header.flags & kFirstReport) == 0) {
    // The verdict was lost with a pipe, and the others have moved on.
    Report late{link.shared_from_this(), header};
    return answer(late, ending_->verdict, ending_->cut, ending_->text);
  }

  const bool opens_round = reports_.empty();
  // A worker that could not be reached at an earlier barrier may only have been late to start.
  if (opens_round && (header.flags & kFirstReport) != 0) lost_.clear();
  lost_.erase(from);
  reports_[from] = {link.shared_from_this(), header};
  if (opens_round) {
    suspects_.clear();
    for (Peer& peer : agent_.roster().peers()) keep_watch_on(peer);
  }
  decide();
}

void Coordinator::keep_watch_on(Peer& peer) {
  const WorkerInfo& worker = peer.info;
  if (lost_.contains(worker.id)) return;
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    if (peer.links.empty() && Clock::now() < peer.silent_until)
      throw PeerLost(fmt::format("peer lost: worker \"{}\" gives no sign of life", worker.name));
    Link& link = agent_.membership().link_to(peer);
    if (worker.id < agent_.roster().self().info.id) link.tell(kRollCall);
  });
  if (failure) lost_.emplace(worker.id, *failure);
}

// Those who can reach it report there, so this round would never be complete.
void Coordinator::on_present(const WorkerInfo& worker) {
  if (worker.id >= agent_.roster().self().info.id) return;
  const std::string text =
      fmt::format("peer lost: worker \"{}\" is alive, but not every worker can reach it", worker.name);
  for (auto& [id, report] : std::exchange(reports_, {})) answer(report, Verdict::kPeerLost, 0, text);
}

void Coordinator::on_link_closed(const Link& link, bool last, const Error& reason) {
  const WorkerInfo& worker = link.peer();
  if (const auto report = reports_.find(worker.id);
      report != reports_.end() && report->second.link.get() == &link) {
    agent_.engine().dispose(std::move(report->second.link));
    reports_.erase(report);
  }
  // Closing its own pipes is no news of the others, who will turn to the next coordinator.
  if (!last || reports_.empty() || agent_.closed()) return;
  if (link.was_open() && !link.pipe().fell_silent() && suspects_.insert(worker.id).second) {
    keep_watch_on(*link.member());
  } else {
    lost_.insert_or_assign(worker.id, reason);
  }
  decide();
}

void Coordinator::decide() {
  if (reports_.size() + lost_.size() < agent_.roster().peers().size()) return;
  const auto cut_of = [](const auto& entry) { return entry.second.header.epoch; };
  const auto [lowest, highest] = std::ranges::minmax_element(reports_, {}, cut_of);
  const Epoch cut = cut_of(*highest);
  const bool agreed = cut_of(*lowest) == cut;

  if (!agreed && cut == kEveryEpoch) {
    const std::string text =
        fmt::format("worker \"{}\" is shutting down, so it will never reach this barrier",
                    highest->second.link->peer().name);
    for (auto& [id, report] : reports_) {
      if (report.header.epoch != kEveryEpoch) answer(report, Verdict::kMismatch, 0, text);
    }
    std::erase_if(reports_, [](const auto& entry) { return !entry.second.link; });
    return;
  }

  const auto restless = [](const auto& entry) { return (entry.second.header.flags & kRestless) != 0; };
  Verdict verdict = lost_.empty() ? Verdict::kDone : Verdict::kPeerLost;
  if (!agreed || std::ranges::any_of(reports_, restless)) verdict = Verdict::kAgain;
  const std::string text = verdict == Verdict::kPeerLost ? lost_.begin()->second.what() : "";
  if (verdict != Verdict::kAgain) ending_ = {cut, verdict, text};
  for (auto& [id, report] : std::exchange(reports_, {})) answer(report, verdict, cut, text);
}

void Coordinator::answer(Report& report, Verdict verdict, Epoch cut, std::string_view text) {
  report.link->acknowledge(report.header.id, WireWriter().put(verdict).put(cut).put_text(text).bytes());
  agent_.engine().dispose(std::move(report.link));
}

}  // namespace tensorway::rpc::detail
