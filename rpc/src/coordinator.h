#pragma once

#include <map>

#include "link.h"

namespace tensorway::rpc::detail {

/// The bits of a barrier request's word.
inline constexpr std::uint32_t kJoining = 1;
/// Something has begun on that worker since its last report.
inline constexpr std::uint32_t kRestless = 2;

/// The first byte of the answer. After `kPeerLost` and `kMismatch` comes the text of the error.
enum class Verdict : char { kAgain = 'a', kDone = 'd', kPeerLost = 'l', kMismatch = 'm' };

/// The gathering side of barriers, which the living worker with the lowest id plays: once every worker that
/// is not lost has reported, it tells them all whether any was restless. Owned by the progress lock.
class Coordinator {
 public:
  explicit Coordinator(AgentCore& agent) : agent_(agent) {}

  void on_arrival(Link& link, const Header& header);
  void on_found(const WorkerInfo& worker) { lost_.erase(worker.id); }
  void on_lost(const WorkerInfo& worker, const Error& reason);

 private:
  struct Report {
    std::shared_ptr<Link> link;
    MessageId id = 0;
    std::uint32_t word = 0;
  };

  void decide();
  void answer(Report& report, Verdict verdict, std::string_view text = {});

  AgentCore& agent_;
  std::map<WorkerId, Report> reports_;
  std::map<WorkerId, Error> lost_;
};

}  // namespace tensorway::rpc::detail
