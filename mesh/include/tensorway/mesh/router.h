#pragma once

#include <map>
#include <set>
#include <span>

#include "tensorway/mesh/batch.h"
#include "tensorway/mesh/nd_slice.h"

namespace tensorway::mesh {

/// Decides to whom the controller sends each batch, and tracks which ranks have yet to answer. Its work
/// grows with the number of hosts, apart from one number that it copies for each rank. It does no I/O and is
/// not thread-safe.
///
/// A batch for several hosts is relayed on each by the lowest living rank that it is for. So a rank that
/// stalls can delay only batches that it has to run itself. A batch for one host goes to its ranks directly.
class Router {
 public:
  /// The commands of a batch for one mesh, which is given by its index in the call of `route`.
  struct Part {
    BatchId batch = 0;
    std::size_t mesh = 0;
  };
  /// What the caller has to do after a method has returned, in this order.
  struct Actions {
    /// Each of these parts will never be answered by that rank.
    std::vector<std::pair<Part, std::uint32_t>> losses;
    /// All their ranks have answered or are lost.
    std::vector<Part> completed;
    /// All their parts are complete, so they will not be sent again.
    std::vector<BatchId> finished;
    /// Each goes to its lowest target. Their `constants` are left empty.
    std::vector<BatchHeader> sends;
    /// Why a relay has failed although none of its ranks was lost. Given once for each host.
    std::vector<std::string> warnings;
  };

  /// Adds a host with `count` ranks, which follow those of the earlier hosts.
  void add_host(std::uint32_t count);
  /// Throws `InvalidArgument` for a rank that no host has.
  [[nodiscard]] RanksByHost ranks_by_host(const NDSlice& ranks) const;

  /// Numbers a new batch, which has commands for these meshes.
  BatchId route(StreamId stream, std::span<const RanksByHost* const> meshes, Actions& actions);
  /// Returns those of the ranks whose answer is new. What the others report must be ignored.
  RankMask on_answer(BatchId batch, RankSet ranks, Actions& actions);
  /// A relay has failed to deliver the batch, but may be alive.
  void on_relay_failed(BatchId batch, std::uint32_t host, const std::string& reason, Actions& actions);
  /// A batch that found no room in the queue to `rank` is to be sent again, unless the rank has it by now.
  void resend(BatchId batch, RankSet rank, Actions& actions);
  /// The rank stays lost, since it misses commands from now on.
  void on_rank_lost(std::uint32_t rank, Actions& actions);

  /// The number of hosts that the latest unfinished batch is for, or 0.
  [[nodiscard]] std::size_t busy_hosts() const {
    return in_flight_.empty() ? 0 : in_flight_.rbegin()->second.deliveries.size();
  }

 private:
  struct HostStream {
    /// For each of the host's ranks, the latest batch that was for it.
    std::vector<BatchId> latest;
    std::set<BatchId> unanswered;
  };
  struct Host {
    std::uint32_t count = 0;
    RankMask lost = 0;
    /// Set once a relay has failed among living ranks. From then on batches go to each rank directly.
    bool relay_given_up = false;
    std::map<StreamId, HostStream> streams{};
  };
  /// One batch on one host.
  struct Delivery {
    BatchHeader header;
    /// The ranks that have neither answered nor been lost.
    RankMask pending = 0;
    /// Until the relay fails.
    bool relayed = false;
    std::string relay_error{};
  };
  struct InFlight {
    /// By the host's first rank.
    std::map<std::uint32_t, Delivery> deliveries;
    /// For each mesh, and for the whole batch: the number of hosts that have pending ranks.
    std::vector<std::size_t> pending_hosts_of_mesh;
    std::size_t pending_hosts = 0;
  };

  /// The first rank of the host that has `rank`.
  [[nodiscard]] std::uint32_t host_of(std::uint32_t rank) const;
  /// Null once the batch has finished.
  Delivery* find(BatchId batch, std::uint32_t host);
  static void send_directly(Delivery& delivery, Actions& actions);
  /// Stops waiting for those of `ranks` that are pending, as lost ones if they are.
  void remove_pending(InFlight& batch, Delivery& delivery, RankMask ranks, Actions& actions);
  void erase_finished(const Actions& actions);

  /// By their first ranks.
  std::map<std::uint32_t, Host> hosts_;
  std::uint32_t rank_count_ = 0;
  BatchId last_batch_ = 0;
  std::map<BatchId, InFlight> in_flight_;
};

}  // namespace tensorway::mesh
