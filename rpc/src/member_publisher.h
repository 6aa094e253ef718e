#pragma once

#include <set>

#include "link.h"

namespace tensorway::rpc::detail {

/// The leader's side of an open group: tells the workers that follow this one about every change among the
/// members. Owned by the progress lock.
///
/// A follower long-polls with `kWatchMembers`. The first answer lists all members, and each later one the
/// changes since the last. The next poll acknowledges an answer, so changes are batched while a follower is
/// slow.
class MemberPublisher {
 public:
  explicit MemberPublisher(AgentCore& agent) : agent_(agent) {}

  /// The `MemberRecord`s of the members, and of those that went within the last `peer_timeout`. A follower
  /// may have missed these while it changed its leader.
  [[nodiscard]] WireWriter list_members() const;

  /// Sends the new state of `peer` to all followers.
  void publish(const Peer& peer);

  void on_watch(Link& link, const Header& header);
  void on_link_closed(Link& link);

  /// Answers `kSyncMembers` once every member has acknowledged all changes up to now. A new leader first
  /// waits for the members to follow it, since it might shut down before they have asked for its list. That
  /// wait ends after `peer_timeout`, because in a split group some follow another leader.
  void on_sync(Link& link, MessageId id);

  /// Holds back later changes until `resume`. A leader does this just before it shuts down, so that each
  /// change reaches either all followers or none. The future succeeds once all have the earlier ones.
  Future<void> pause();
  void resume();
  void close();

 private:
  /// Counts changes, from 1.
  using Version = std::uint64_t;

  struct Follower {
    /// Its entry in `acknowledged_`.
    std::multiset<Version>::iterator acknowledged;
    /// The version that its last answer reached.
    Version sent = 0;
    /// The poll that waits for an answer.
    std::optional<MessageId> poll{};
    WireWriter unsent{};
  };

  /// Gives all followers the changes that are in `held_`, unless paused.
  void release();
  void answer_poll(Link& link, Follower& follower) const;
  /// Runs `action`, under the lock, once every follower has acknowledged all changes up to now.
  void when_acknowledged(Callback<void()> action);
  void run_acknowledged();
  void answer_when_acknowledged(Link& link, MessageId id);
  void start_syncs();
  void start_syncs_if_all_follow();

  AgentCore& agent_;
  Version version_ = 1;
  /// The changes after this version are still in `held_`.
  Version released_ = 1;
  WireWriter held_;
  bool paused_ = false;
  Promise<void> pause_;
  std::map<Link*, Follower> followers_;
  /// For each follower, the version that it has acknowledged.
  std::multiset<Version> acknowledged_;
  std::deque<std::pair<Version, Callback<void()>>> actions_;
  /// The `kSyncMembers` requests that wait for members to follow, and the timer that ends their wait.
  std::multimap<Link*, MessageId> syncs_;
  Engine::TimerId syncs_timer_;
};

}  // namespace tensorway::rpc::detail
