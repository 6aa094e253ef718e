#include "coordinator.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {

void Coordinator::on_arrival(Link& link, const Header& header) {
  if (reports_.empty()) {
    // Only a pipe tells of a worker that dies, or has died, without reporting.
    for (const WorkerInfo& worker : agent_.roster().workers()) {
      try {
        if (!lost_.contains(worker.id)) agent_.link_to(worker);
      } catch (const Error& error) {
        lost_.emplace(worker.id, error);
      }
    }
  }
  Report& report = reports_[link.peer().id];
  if (report.link) answer(report, Verdict::kAgain);  // The worker gave up on that wait, and is back.
  report = {link.shared_from_this(), header.id, header.word};
  decide();
}

void Coordinator::on_lost(const WorkerInfo& worker, const Error& reason) {
  lost_.insert_or_assign(worker.id, reason);
  if (const auto report = reports_.extract(worker.id)) agent_.engine().dispose(report.mapped().link);
  decide();
}

void Coordinator::decide() {
  // Closing its own pipes is no news of the others, who will turn to the next coordinator.
  if (agent_.closed() || reports_.empty() ||
      reports_.size() + lost_.size() < agent_.roster().workers().size())
    return;
  const auto first_with = [this](std::uint32_t bit, bool set) {
    return std::ranges::find_if(reports_,
                                [=](const auto& entry) { return ((entry.second.word & bit) != 0) == set; });
  };

  const auto joining = first_with(kJoining, true);
  if (joining != reports_.end() && first_with(kJoining, false) != reports_.end()) {
    const std::string text =
        fmt::format("worker \"{}\" is shutting down, so it will never reach this barrier",
                    joining->second.link->peer().name);
    for (auto& [id, report] : reports_) {
      if ((report.word & kJoining) == 0) answer(report, Verdict::kMismatch, text);
    }
    std::erase_if(reports_, [](const auto& entry) { return !entry.second.link; });
    return;
  }

  Verdict verdict = lost_.empty() ? Verdict::kDone : Verdict::kPeerLost;
  if (first_with(kRestless, true) != reports_.end()) verdict = Verdict::kAgain;
  for (auto& [id, report] : std::exchange(reports_, {})) {
    answer(report, verdict, verdict == Verdict::kPeerLost ? lost_.begin()->second.what() : "");
  }
}

void Coordinator::answer(Report& report, Verdict verdict, std::string_view text) {
  report.link->acknowledge(report.id, static_cast<char>(verdict) + std::string(text));
  agent_.engine().dispose(std::move(report.link));
}

}  // namespace tensorway::rpc::detail
