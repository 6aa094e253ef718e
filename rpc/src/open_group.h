#pragma once

#include "member_publisher.h"

namespace tensorway::rpc::detail {

struct MemberRecord;

/// Keeps this worker's view of an open group without a pipe to every member. Owned by the progress lock.
///
/// Each worker takes the most senior member that it knows to be present as its leader, keeps a pipe to it,
/// and learns from its `MemberPublisher` who comes and goes. The leader keeps a pipe to every member, and so
/// notices each death. Other pipes are dialled on the first call. There is no election: when the leader goes,
/// all turn to the next in seniority, which dials every member that it knows.
///
/// A worker's own pipes outrank the leader's word. It ignores records about a peer to which it has a pipe, or
/// whose pipe it has lost and is redialling.
///
/// Two workers with a pipe tell each other who their leaders are, and the one with the junior leader dials
/// the other's. So a single pipe merges two groups.
class OpenGroup {
 public:
  explicit OpenGroup(AgentCore& agent) : agent_(agent), publisher_(agent) {}

  /// The members that are present, by seniority and without this worker.
  [[nodiscard]] const std::map<Seniority, Peer*>& present() const { return present_; }
  MemberPublisher& publisher() { return publisher_; }

  /// Call this when a peer's `present` or `left` has changed, and then `follow_leader`.
  void on_change(Peer& peer);
  /// Dials and watches the current leader or, if that is this worker, dials all members.
  void follow_leader();

  void on_link_admitted(Link& link);
  void on_link_closed(Link& link);
  /// A peer has sent `kReject`.
  void on_rejected(std::string reason) { rejection_ = std::move(reason); }
  /// Handles `kMembers`, `kWatchMembers`, `kSyncMembers` and `kLeader`. Returns false for any other type.
  bool handle(Link& link, const Header& header, Bytes metadata);
  void close();

  // These take the lock as needed.

  /// Implements `Agent::introduce`.
  void introduce(const std::vector<std::string>& urls, Timeout timeout, InterruptCheck check);

  /// Waits until every reachable member knows that this worker has come, or is leaving, and this worker has
  /// the leader's list. `await` waits for one future; if it returns false, so does this.
  bool sync_with_leader(const std::function<bool(const Future<Message>&)>& await);

 private:
  /// Null if it is this worker.
  [[nodiscard]] Peer* leader() const;
  [[nodiscard]] const Peer& leader_or_self() const;
  /// How many of the most senior members this worker should have a pipe to.
  [[nodiscard]] std::size_t pipes_wanted() const;

  /// Sends the next long poll to the leader.
  void watch(bool first);
  /// Sends it once all of `flushes_` are done, since it acknowledges the last answer.
  void watch_after_flushes();
  /// Redials the members that were lost lately. Earlier leaders did so, and may be gone.
  void redial_lost();
  void apply_answer(std::string_view records, bool first);
  void apply(const MemberRecord& record);
  /// Applies a record of a living incarnation that is not in the worker table.
  void add(const MemberRecord& record);
  void drop_unconfirmed();

  void send_leader(Link& link) const;
  void on_leader(Link& link, WireReader metadata);

  /// Takes a contact's answer to `kMembers`: adds the members' URLs to `known`, and dials those that this
  /// worker needs a pipe to.
  void take_members(std::string_view records, std::set<std::string>& known);

  AgentCore& agent_;
  MemberPublisher publisher_;
  std::map<Seniority, Peer*> present_;

  /// The link on which the leader is watched. Null if this worker leads.
  std::shared_ptr<Link> leader_link_;
  /// Rises whenever `leader_link_` changes, so that answers to earlier polls are ignored.
  std::uint64_t generation_ = 0;
  /// Each shows that a member which is leaving has received the calls that this worker has made to it.
  std::vector<Future<Message>> flushes_;
  /// Since when no leader has answered. Empty while one does, or this worker leads.
  std::optional<Clock::time_point> leaderless_since_;

  /// Members that a new leader has not listed. It may not have met them yet, so they are given up only when
  /// the timer fires.
  std::set<Peer*> unconfirmed_;
  Engine::TimerId unconfirmed_timer_;

  /// Why a peer has last rejected this worker, for `introduce`.
  std::string rejection_;
};

}  // namespace tensorway::rpc::detail
