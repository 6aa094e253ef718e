#include "member_publisher.h"

#include <algorithm>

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
  start_syncs_if_all_follow();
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
    answer_poll(link, follower);
    return start_syncs_if_all_follow();
  }
  Follower& follower = found->second;
  acknowledged_.erase(std::exchange(follower.acknowledged, acknowledged_.insert(follower.sent)));
  follower.poll = header.id;
  if (!follower.unsent.bytes().empty()) answer_poll(link, follower);
  run_acknowledged();
}

void MemberPublisher::on_link_closed(Link& link) {
  // If it has only stopped watching, it asks its new leader once it has these answers.
  while (const auto sync = syncs_.extract(&link)) answer_when_acknowledged(link, sync.mapped());
  const auto follower = followers_.extract(&link);
  if (follower.empty()) return;
  acknowledged_.erase(follower.mapped().acknowledged);
  run_acknowledged();
}

void MemberPublisher::on_sync(Link& link, MessageId id) {
  if (syncs_.empty()) {
    agent_.engine().cancel_timer(syncs_timer_);
    syncs_timer_ = agent_.engine().start_timer(agent_.context()->config().peer_timeout, [this] {
      syncs_timer_ = {};
      start_syncs();
    });
  }
  syncs_.emplace(&link, id);
  start_syncs_if_all_follow();
}

void MemberPublisher::start_syncs_if_all_follow() {
  const std::map<Seniority, Peer*>& present = agent_.open_group().present();
  if (syncs_.empty() || followers_.size() < present.size()) return;
  const auto follows = [this](const auto& member) {
    return std::ranges::any_of(member.second->links,
                               [this](Link* link) { return followers_.contains(link); });
  };
  if (std::ranges::all_of(present, follows)) start_syncs();
}

void MemberPublisher::start_syncs() {
  agent_.engine().cancel_timer(syncs_timer_);
  while (!syncs_.empty()) {
    const auto sync = syncs_.extract(syncs_.begin());
    answer_when_acknowledged(*sync.key(), sync.mapped());
  }
}

void MemberPublisher::answer_when_acknowledged(Link& link, MessageId id) {
  when_acknowledged([this, weak = link.weak_from_this(), id] {
    const std::shared_ptr<Link> asker = weak.lock();
    if (asker && !asker->closed()) asker->acknowledge(id);
    agent_.engine().dispose(asker);
  });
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
  syncs_.clear();
  agent_.engine().cancel_timer(syncs_timer_);
  pause_.succeed();
  // Running them would tell peers of acknowledgements that never came.
  agent_.engine().defer([actions = std::exchange(actions_, {})] {});
}

}  // namespace tensorway::rpc::detail
