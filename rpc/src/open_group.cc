#include "open_group.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"
#include "member_record.h"

namespace tensorway::rpc::detail {
namespace {

/// A dial to a host that has vanished takes `peer_timeout` to fail. So after each round of dials that has
/// found nobody, the next tries this many times more workers at once.
constexpr std::size_t kDialGrowth = 8;

}  // namespace

Peer* OpenGroup::leader() const {
  const bool leads = present_.empty() || agent_.worker_table().self().seniority() < present_.begin()->first;
  return leads ? nullptr : present_.begin()->second;
}

const Peer& OpenGroup::leader_or_self() const {
  const Peer* peer = leader();
  return peer != nullptr ? *peer : agent_.worker_table().self();
}

void OpenGroup::on_change(Peer& peer) {
  if (peer.present) {
    present_.emplace(peer.seniority(), &peer);
  } else {
    present_.erase(peer.seniority());
  }
  publisher_.publish(peer);
}

std::size_t OpenGroup::pipes_wanted() const {
  if (leader() == nullptr) return present_.size();
  std::size_t count = 1;
  if (!leaderless_since_) return count;
  const Clock::duration timeout = agent_.context()->config().peer_timeout;
  for (auto rounds = (Clock::now() - *leaderless_since_ + timeout / 2) / timeout;
       rounds > 0 && count < present_.size(); --rounds)
    count *= kDialGrowth;
  return std::min(count, present_.size());
}

void OpenGroup::follow_leader() {
  if (agent_.closed()) return;
  Membership& membership = agent_.membership();
  auto next = present_.begin();
  for (std::size_t count = pipes_wanted(); count > 0; --count) {
    Peer& peer = *next++->second;
    if (!peer.links.empty()) continue;
    // Even one that is leaving, which may take long: those that have a pipe to it take it as their leader.
    if (const Failure failure = attempt(ErrorKind::kPeerLost, [&] { membership.dial(peer); })) {
      membership.mark_absent(peer, failure->what());
      return follow_leader();
    }
  }

  const Peer* const peer = leader();
  Link* const link = peer != nullptr ? peer->links.front() : nullptr;
  if (link == leader_link_.get()) return;
  if (leader_link_ && !leader_link_->closed())
    agent_.call_control(*leader_link_, {.type = kWatchMembers, .flags = kWithdrawn});
  agent_.engine().dispose(std::exchange(leader_link_, link != nullptr ? link->shared_from_this() : nullptr));
  ++generation_;
  agent_.engine().cancel_timer(unconfirmed_timer_);
  if (link == nullptr) {
    leaderless_since_.reset();
    redial_lost();
  } else {
    if (!leaderless_since_) leaderless_since_ = Clock::now();
    watch(/*first=*/true);
  }
  for (const auto& other : membership.links()) {
    if (other->admitted()) send_leader(*other);
  }
}

void OpenGroup::watch(bool first) {
  const Future<Message> answer = agent_.call_control(*leader_link_, {.type = kWatchMembers});
  when_done(agent_.engine(), answer,
            [this, agent = agent_.shared_from_this(), link = leader_link_, generation = generation_, answer,
             first] {
              if (generation != generation_) return;
              if (const Failure failure =
                      attempt(ErrorKind::kPeerLost, [&] { apply_answer(answer.get().payload, first); }))
                return link->pipe().close(PeerLost(std::string("peer lost: ") + failure->what()));
              follow_leader();
              if (generation == generation_) watch_after_flushes();
            });
}

void OpenGroup::watch_after_flushes() {
  std::erase_if(flushes_, [](const Future<Message>& flush) { return flush.done(); });
  if (flushes_.empty()) return watch(/*first=*/false);
  when_done(agent_.engine(), flushes_.back(),
            [this, agent = agent_.shared_from_this(), generation = generation_] {
              if (generation == generation_) watch_after_flushes();
            });
}

void OpenGroup::redial_lost() {
  const Clock::duration timeout = agent_.context()->config().peer_timeout;
  const Clock::time_point now = Clock::now();
  for (const Peer& peer : agent_.worker_table().peers()) {
    if (!peer.present && !peer.left && !peer.loss_reason.empty() &&
        (now - peer.absent_since) / timeout < Redialler::kMaxAttempts)
      agent_.membership().redialler().redial(peer.info.url, peer.info.name);
  }
}

void OpenGroup::apply_answer(std::string_view records, bool first) {
  if (first) {
    leaderless_since_.reset();
    unconfirmed_.clear();
    for (const auto& [seniority, peer] : present_) unconfirmed_.insert(peer);
    unconfirmed_timer_ =
        agent_.engine().start_timer(agent_.context()->config().peer_timeout, [this] { drop_unconfirmed(); });
  }
  for (const MemberRecord& record : MemberRecord::read_all(records)) {
    // A leader that was cut off has lost members that are well. They stay unconfirmed while they reconnect.
    if (!first || record.state != MemberRecord::State::kLost) apply(record);
  }
}

void OpenGroup::drop_unconfirmed() {
  unconfirmed_timer_ = {};
  for (Peer* peer : std::exchange(unconfirmed_, {})) {
    if (peer->present && peer->links.empty()) {
      agent_.membership().mark_absent(
          *peer,
          fmt::format("peer lost: worker \"{}\" has not found the group's new leader", peer->info.name));
    }
  }
  follow_leader();
}

void OpenGroup::apply(const MemberRecord& record) {
  using State = MemberRecord::State;
  Membership& membership = agent_.membership();
  Peer* const peer = agent_.worker_table().find(record.info.name);
  if (peer == nullptr || peer->incarnation != record.seniority.incarnation) {
    if (record.state == State::kAlive) add(record);
    return;
  }
  unconfirmed_.erase(peer);
  if (record.state == State::kLeaving && peer->present && !peer->links.empty())
    flushes_.push_back(agent_.call_control(*peer->links.front(), {.type = kFlush}));
  if (peer->connected || peer == &agent_.worker_table().self()) return;
  if (record.state == State::kAlive) {
    if (!peer->said_goodbye && !membership.redialler().is_redialling(peer->info.url))
      membership.mark_present(*peer, /*leaving=*/false);
    return;
  }
  if (!record.fatal_error.empty()) peer->fatal_error = record.fatal_error;
  if (record.state != State::kLost) {
    peer->left = true;
    membership.redialler().stop(peer->info.url);
  }
  // Otherwise the dial that is under way decides.
  if (record.state != State::kLeaving && peer->present && peer->links.empty())
    membership.mark_absent(*peer, record.loss_reason);
}

void OpenGroup::add(const MemberRecord& record) {
  Membership& membership = agent_.membership();
  const WorkerTable& table = agent_.worker_table();
  for (Peer* holder : {table.find(record.info.name), table.find(record.info.id)}) {
    if (holder == nullptr) continue;
    if (holder == &table.self()) return;
    // The pipe to the holder may be about to time out. Dialling the newcomer settles which one is alive.
    if (holder->connected) return membership.redialler().redial(record.info.url, record.info.name);
    if (!holder->present) continue;
    membership.mark_absent(*holder,
                           fmt::format("peer lost: worker \"{}\" has been replaced", holder->info.name));
    // That may have admitted a link that was waiting for the name.
    return apply(record);
  }
  membership.mark_present(membership.add_incarnation(record.info, record.seniority), /*leaving=*/false);
}

void OpenGroup::on_link_admitted(Link& link) {
  follow_leader();
  send_leader(link);
}

void OpenGroup::on_link_closed(Link& link) {
  publisher_.on_link_closed(link);
  follow_leader();
}

void OpenGroup::send_leader(Link& link) const {
  const Peer& peer = leader_or_self();
  link.send_control_in_metadata(
      kLeader, WireWriter().put(peer.seniority()).put_text(peer.info.url).put_text(peer.info.name).bytes());
}

void OpenGroup::on_leader(Link& link, WireReader metadata) {
  const auto theirs = metadata.get<Seniority>();
  const std::string url = metadata.get_text();
  const std::string name = metadata.get_text();
  const Seniority ours = leader_or_self().seniority();
  if (ours < theirs) return send_leader(link);
  // The sender may not have heard yet that its leader has left.
  const Peer* known = agent_.worker_table().latest_at(url);
  if (theirs < ours && !(known != nullptr && known->left && known->seniority() == theirs))
    agent_.membership().redialler().redial(url, name);
}

bool OpenGroup::handle(Link& link, const Header& header, Bytes metadata) {
  if (header.type == kMembers) {
    link.acknowledge(header.id, publisher_.list_members().bytes());
  } else if (header.type == kWatchMembers) {
    publisher_.on_watch(link, header);
  } else if (header.type == kSyncMembers) {
    publisher_.on_sync(link, header.id);
  } else if (header.type == kLeader) {
    on_leader(link, WireReader(metadata));
  } else {
    return false;
  }
  return true;
}

void OpenGroup::close() {
  publisher_.close();
  flushes_.clear();
  ++generation_;
  agent_.engine().dispose(std::move(leader_link_));
  agent_.engine().cancel_timer(unconfirmed_timer_);
}

bool OpenGroup::sync_with_leader(const std::function<bool(const Future<Message>&)>& await) {
  for (;;) {
    std::vector<Future<Message>> answers;
    std::uint64_t generation = 0;
    Seniority asked;
    {
      const Engine::Lock lock(agent_.engine());
      if (agent_.closed()) return true;
      generation = generation_;
      asked = leader_or_self().seniority();
      if (leader_link_) {
        answers.push_back(agent_.call_control(*leader_link_, {.type = kSyncMembers}));
      } else {
        // As the leader, this worker has dialled every member, and each learns of it from its hello.
        for (const auto& [seniority, peer] : present_) {
          if (!peer->connected && !peer->links.empty())
            answers.push_back(agent_.call_control(*peer->links.front(), {.type = kFlush}));
        }
      }
    }
    if (!std::ranges::all_of(answers, await)) return false;
    const Engine::Lock lock(agent_.engine());
    if (generation == generation_) return true;
    // A worker that leaves needs no list from the next leader, once all have heard from the last. But if a
    // senior one has turned up, the answer may have come before all had heard.
    const auto failed = [](const Future<Message>& answer) { return answer.failure().has_value(); };
    if (agent_.membership().leaving() && asked < leader_or_self().seniority() && !answers.empty() &&
        std::ranges::none_of(answers, failed))
      return true;
  }
}

void OpenGroup::take_members(std::string_view records, std::set<std::string>& known) {
  std::vector<MemberRecord> members = MemberRecord::read_all(records);
  std::ranges::sort(members, {}, &MemberRecord::seniority);
  // A leader's own list is more current than the contact's, but the leader may go before it has sent one.
  const bool listed = leader_link_ && !leaderless_since_;
  for (const MemberRecord& member : members) {
    const bool senior = member.seniority < leader_or_self().seniority();
    // It leads until it has gone.
    if (member.state == MemberRecord::State::kLeaving && senior)
      agent_.membership().link_to(member.info.url, member.info.name);
    if (member.state != MemberRecord::State::kAlive) continue;
    known.insert(member.info.url);
    if (!listed || senior) apply(member);
  }
  follow_leader();
}

void OpenGroup::introduce(const std::vector<std::string>& urls, Timeout timeout, InterruptCheck check) {
  const Clock::time_point began = Clock::now();
  const auto await = [&](const Future<Message>& answer) {
    if (!answer.wait_for(timeout ? *timeout - (Clock::now() - began) : Clock::duration::max(), check)) {
      throw TimedOut(fmt::format("not every member of the group has answered within {:g} s",
                                 std::chrono::duration<double>(*timeout).count()));
    }
    const Engine::Lock lock(agent_.engine());
    if (agent_.closed()) agent_.closed_error().raise();
    if (!rejection_.empty()) throw InvalidArgument(rejection_);
    return true;
  };
  {
    const Engine::Lock lock(agent_.engine());
    rejection_.clear();
  }

  // Once a contact has answered, only the URLs that it did not list are left to try: other groups, or the
  // dead.
  std::set<std::string> known{agent_.url()};
  bool reached = false;
  Failure best_error;
  auto next = urls.begin();
  for (std::size_t at_once = 1; next != urls.end(); at_once = reached ? urls.size() : at_once * kDialGrowth) {
    std::vector<std::pair<std::string, Future<Message>>> answers;
    for (; next != urls.end() && answers.size() < at_once; ++next) {
      if (!known.insert(*next).second) continue;
      const Engine::Lock lock(agent_.engine());
      answers.emplace_back(*next,
                           agent_.call_control(agent_.membership().link_to(*next), {.type = kMembers}));
    }
    for (const auto& [url, answer] : answers) {
      await(answer);
      const Engine::Lock lock(agent_.engine());
      const Failure& failure = answer.failure();
      if (!failure) {
        reached = true;
        take_members(answer.get().payload, known);
        continue;
      }
      // It may only be cut off, and then knows nothing of this worker.
      if (failure->kind() == ErrorKind::kPeerLost) agent_.membership().redialler().redial(url, /*name=*/{});
      // A wrong secret says more than a dead address does.
      if (!best_error || best_error->kind() == ErrorKind::kPeerLost) best_error = failure;
    }
  }
  if (!reached && best_error) best_error->raise();
  sync_with_leader(await);
}

}  // namespace tensorway::rpc::detail
