#pragma once

#include <set>

#include "redialler.h"

namespace tensorway::rpc::detail {

/// The error for a call to a worker that has left.
Error left_error(const Peer& peer);
/// Appends to a `PeerLost` the cause that the peer gave to `Agent::announce_failure`, if any.
Error with_cause(const Error& error, const Peer& peer);

/// Owns an agent's links, matches each to a worker, and reports workers that join, leave or are lost. Owned
/// by the progress lock.
///
/// A worker sends its requests on the first pipe that it has to a peer, whoever dialled. If two dial each
/// other at once both pipes stay, each carrying one side's requests, so no message ever changes pipes. A call
/// to itself goes through a pipe like any other.
///
/// There is no consensus step. A new incarnation gets a worker's name as soon as the old one is no longer
/// present, and is rejected if the old one answers a ping.
class Membership {
 public:
  using OnChange = std::function<void(const MemberEvent&)>;

  explicit Membership(AgentCore& agent);

  /// Before the start. Returns the previous callback, which must not be dropped under the lock.
  std::shared_ptr<const OnChange> set_callback(std::shared_ptr<const OnChange> callback) {
    return std::exchange(on_change_, std::move(callback));
  }
  void start();
  void close();

  /// Dials if need be. These throw `Closed`, `InvalidArgument` for a malformed URL, or `PeerLost` if the peer
  /// has left an open group.
  Link& link_to(Peer& peer);
  /// Also dials a peer that is leaving.
  Link& dial(Peer& peer) { return dial(peer.info.url, peer.info.name, &peer); }
  /// A new pipe fails unless it reaches a worker called `name`, if that is given.
  Link& link_to(const std::string& url, const std::string& name = {});
  std::shared_ptr<Link> accept(std::shared_ptr<PipeEnd> pipe);

  [[nodiscard]] const std::set<std::shared_ptr<Link>>& links() const { return links_; }
  /// Those, and the closed links whose handlers are still running.
  std::vector<std::shared_ptr<Link>> links_with_requests();

  Redialler& redialler() { return redialler_; }

  /// Adds a worker of an open group, which is not present yet. It takes over from whoever had its name or id.
  Peer& add_incarnation(WorkerInfo info, Seniority seniority);
  /// Sets `Peer::present` and `Peer::left`, and reports the change, if any.
  void mark_present(Peer& peer, bool leaving);
  /// Reports a present peer as lost for `reason`, or as left if that is empty or the peer was leaving.
  void mark_absent(Peer& peer, const std::string& reason);

  /// Tells the peers of an open group that this worker leaves, or that it stays after all. Each future is a
  /// peer's answer to `kLeave`.
  std::vector<Future<Message>> announce_leaving(bool leaving);
  [[nodiscard]] bool leaving() const { return leaving_; }

  void on_hello(Link& link);
  /// The peer itself has shown that it is alive, and said whether it is leaving: by a hello or a `kLeave`.
  void on_contact(Peer& peer, bool leaving);
  void on_pong(const Peer& peer);
  /// `reason` is what callers are told; `orderly` if the peer said goodbye.
  void on_link_closed(Link& link, const Error& reason, bool orderly);

 private:
  Link& dial(const std::string& url, const std::string& name, Peer* peer);
  void send_hello(Link& link, const Peer* peer);
  /// Checks the name and id in the link's hello. Returns false if the link was rejected, or must wait for the
  /// answer to a ping of their current holder.
  bool check_identity(Link& link);
  void reject_duplicate(Link& link, const Peer& holder);
  void admit(Link& link, Peer& peer);
  void ping(Peer& holder);
  /// Whether `peer` is another member of an open group.
  [[nodiscard]] bool in_open_group(const Peer& peer) const;
  /// Removes and returns the links that wait to learn whether `holder` is alive.
  std::vector<std::shared_ptr<Link>> take_claimants(const Peer& holder);
  void report(const Peer& peer, MemberEvent::Change change, std::string reason = {});
  void deliver_next();

  AgentCore& agent_;
  Redialler redialler_;
  const std::uint64_t incarnation_;
  std::uint64_t last_pipe_ = 0;
  /// Set while peers may have been told that this worker leaves.
  bool leaving_ = false;
  std::set<std::shared_ptr<Link>> links_;
  std::vector<std::weak_ptr<Link>> closed_with_requests_;
  /// Pipes that ended before the start, with messages still to be handled.
  std::vector<std::shared_ptr<Link>> closed_before_start_;
  /// Links whose hello claims a name or id that a present worker has, each with that worker.
  std::map<Link*, const Peer*> claimants_;

  std::shared_ptr<const OnChange> on_change_;
  /// Events for `on_change_`. The first is being delivered.
  std::deque<MemberEvent> events_;
};

}  // namespace tensorway::rpc::detail
