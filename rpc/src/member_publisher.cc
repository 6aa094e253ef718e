#include "member_publisher.h"

#include "agent_core.h"
#include "member_record.h"

namespace tensorway::rpc::detail {

WireWriter MemberPublisher::list_members() const {
  WorkerTable& table = agent_.worker_table();
  const Clock::time_point recently = Clock::now() - agent_.context()->config().peer_timeout;
  WireWriter records;
  for (const Peer& peer : table.peers()) {
    if (&peer != &table.self() && (peer.present || peer.absent_since > recently))
      MemberRecord::write(records, peer);
  }
  return records;
}

void MemberPublisher::publish(const Peer& peer) {
  MemberRecord::write(held_, peer);
  ++version_;
  release();
}

void MemberPublisher::release() {
  if (paused_) return;
  released_ = version_;
  const WireWriter changes = std::exchange(held_, {});
  if (changes.bytes().empty()) return;
  for (auto& [link, follower] : followers_) {
    follower.unsent.append(changes.bytes());
    if (follower.poll) answer_poll(*link, follower);
  }
}

void MemberPublisher::answer_poll(Link& link, Follower& follower) const {
  follower.sent = released_;
  link.acknowledge(*std::exchange(follower.poll, {}), std::exchange(follower.unsent, {}).bytes());
}

void MemberPublisher::on_watch(Link& link, const Header& header) {
  const auto found = followers_.find(&link);
  if (found != followers_.end() && found->second.poll)
    link.acknowledge(*std::exchange(found->second.poll, {}));
  if ((header.flags & kWithdrawn) != 0) {
    link.acknowledge(header.id);
    return on_link_closed(link);
  }
  if (found == followers_.end()) {
    // It is one version behind until it acknowledges the list.
    Follower& follower =
        followers_[&link] = {acknowledged_.insert(released_ - 1), 0, header.id, list_members()};
    return answer_poll(link, follower);
  }
  Follower& follower = found->second;
  acknowledged_.erase(std::exchange(follower.acknowledged, acknowledged_.insert(follower.sent)));
  follower.poll = header.id;
  if (!follower.unsent.bytes().empty()) answer_poll(link, follower);
  run_acknowledged();
}

void MemberPublisher::on_link_closed(Link& link) {
  const auto follower = followers_.extract(&link);
  if (follower.empty()) return;
  acknowledged_.erase(follower.mapped().acknowledged);
  run_acknowledged();
}

void MemberPublisher::when_acknowledged(Callback<void()> action) {
  actions_.emplace_back(version_, std::move(action));
  run_acknowledged();
}

void MemberPublisher::run_acknowledged() {
  while (!actions_.empty() &&
         actions_.front().first <= (acknowledged_.empty() ? released_ : *acknowledged_.begin())) {
    const Callback<void()> action = std::move(actions_.front().second);
    actions_.pop_front();
    action();
  }
}

Future<void> MemberPublisher::pause() {
  paused_ = true;
  Future<void> acknowledged = (pause_ = Promise<void>(agent_.engine())).future();
  when_acknowledged([this] { pause_.succeed(); });
  return acknowledged;
}

void MemberPublisher::resume() {
  paused_ = false;
  release();
  run_acknowledged();
}

void MemberPublisher::close() {
  followers_.clear();
  acknowledged_.clear();
  pause_.succeed();
  // Running them would tell peers of acknowledgements that never came.
  agent_.engine().defer([actions = std::exchange(actions_, {})] {});
}

}  // namespace tensorway::rpc::detail
