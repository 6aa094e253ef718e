#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "tensorway/backend/engine.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class Link;

/// Throws `InvalidArgument`.
void check_worker_name(std::string_view name);

/// Orders the members of an open group: the lowest leads. Constant for an incarnation.
struct Seniority {
  /// Nanoseconds of the system clock at the worker's first hello. The top bit is set if it had dialled that
  /// pipe, so a group's founder comes before all who join it. Clocks that disagree only change who leads.
  std::uint64_t since = 0;
  std::uint64_t incarnation = 0;

  auto operator<=>(const Seniority&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0
};

/// Another worker, or this one, and the state of this worker's links to it. All but `info` is owned by the
/// progress lock.
struct Peer {
  const WorkerInfo info;
  /// The links that are being dialled or are admitted. This worker's requests take the first.
  std::vector<Link*> links{};
  /// Zero until it is known.
  std::uint64_t incarnation = 0;
  /// `Seniority::since`.
  std::uint64_t since = 0;
  /// From its latest hello: it has closed all pipes that it numbered lower than this.
  std::uint64_t oldest_pipe = 0;
  /// `MemberEvent::epoch`.
  std::uint64_t epoch = 0;
  /// Whether one of the links is admitted.
  bool connected = false;
  /// Whether it counts as alive: it is connected, or the leader of an open group lists it.
  bool present = false;
  /// Only in an open group: it is leaving or has left, or another has its name or id now.
  bool left = false;
  /// Whether it has taken over from another incarnation, and has not been reported since.
  bool restarted = false;
  /// Whether it closed its last pipe to this worker itself.
  bool said_goodbye = false;
  /// When it last ceased to be present, and why if it was lost. The reason is empty if it left.
  Clock::time_point absent_since = Clock::time_point::min();
  std::string loss_reason{};
  /// After it was given up for silence, barriers skip it until this time without dialling it again.
  Clock::time_point assumed_dead_until{};
  /// The cause that it gave to `Agent::announce_failure`.
  std::string fatal_error{};

  [[nodiscard]] Seniority seniority() const { return {since, incarnation}; }
};

/// Finds workers by name or id. Any thread may do that; adding needs the progress lock too.
class WorkerTable {
 public:
  /// Throws `InvalidArgument`.
  WorkerTable(std::vector<WorkerInfo> workers, std::string_view own_name, bool open);

  [[nodiscard]] bool open() const { return open_; }
  [[nodiscard]] Peer& self() const { return *self_; }
  /// Under the progress lock. Every worker that was ever added; for a fixed group, in the order of their ids.
  [[nodiscard]] std::deque<Peer>& peers() { return peers_; }

  [[nodiscard]] Peer* find(std::string_view name) const;
  [[nodiscard]] Peer* find(WorkerId id) const;
  /// Under the progress lock. The last to have published `url`, if any has.
  [[nodiscard]] const Peer* latest_at(std::string_view url) const;
  /// These throw `InvalidArgument`.
  [[nodiscard]] Peer& at(std::string_view name) const;
  [[nodiscard]] Peer& at(WorkerId id) const;

  /// Adds a worker. Whoever had its name or id is marked as `left`.
  Peer& add(WorkerInfo worker);
  /// Adds a worker, or throws `InvalidArgument` if its name or id is taken.
  void add_unique(WorkerInfo worker);

 private:
  [[noreturn]] void unknown(std::string_view what) const;

  const bool open_;
  /// Never shrinks, since users hold references.
  std::deque<Peer> peers_;
  Peer* self_ = nullptr;
  mutable std::mutex mutex_;
  std::map<std::string_view, Peer*> by_name_;
  std::map<WorkerId, Peer*> by_id_;
};

}  // namespace tensorway::rpc::detail
