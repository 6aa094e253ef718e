#include "membership.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

using Change = MemberEvent::Change;

/// `Seniority::since`, at a worker's first hello.
std::uint64_t seniority_now(bool dialled) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(now.count()) | (dialled ? std::uint64_t{1} << 63 : 0);
}

}  // namespace

Error left_error(const Peer& peer) {
  return with_cause(PeerLost(fmt::format("peer lost: worker \"{}\" has left the group", peer.info.name)),
                    peer);
}

Error with_cause(const Error& error, const Peer& peer) {
  if (peer.fatal_error.empty() || error.kind() != ErrorKind::kPeerLost) return error;
  const std::string cause =
      fmt::format(". Worker \"{}\" had failed with {}", peer.info.name, peer.fatal_error);
  return std::string_view(error.what()).ends_with(cause) ? error : PeerLost(error.what() + cause);
}

Membership::Membership(AgentCore& agent)
    : agent_(agent), redialler_(agent), incarnation_(WireReader(random_nonce()).get<std::uint64_t>() | 1U) {}

void Membership::start() {
  WorkerTable& worker_table = agent_.worker_table();
  worker_table.self().incarnation = incarnation_;
  for (auto& link : std::exchange(closed_before_start_, {})) {
    // In an open group such a pipe held no user's messages, since those are sent only after admission.
    if (Peer* peer = worker_table.find(link->pipe().peer_name()); peer != nullptr && !worker_table.open())
      link->admit(*peer);
    agent_.engine().dispose(std::move(link));
  }
  for (const auto& link : std::set(links_)) {
    if (link->hello() && !link->closed()) on_hello(*link);
  }
}

void Membership::close() {
  for (auto& link : std::exchange(closed_before_start_, {})) agent_.engine().dispose(std::move(link));
  claimants_.clear();
  redialler_.close();
  for (const auto& link : std::set(links_)) link->pipe().close(agent_.closed_error());
}

Link& Membership::link_to(Peer& peer) {
  if (agent_.closed()) agent_.closed_error().raise();
  if (peer.left) left_error(peer).raise();
  return peer.links.empty() ? dial(peer) : *peer.links.front();
}

Link& Membership::link_to(const std::string& url, const std::string& name) {
  if (agent_.closed()) agent_.closed_error().raise();
  for (const auto& link : links_) {
    if (link->admitted() && link->hello()->url == url) return *link;
  }
  return dial(url, name, nullptr);
}

std::vector<std::shared_ptr<Link>> Membership::links_with_requests() {
  std::vector<std::shared_ptr<Link>> all(links_.begin(), links_.end());
  for (const std::weak_ptr<Link>& closed : closed_with_requests_) {
    if (std::shared_ptr<Link> link = closed.lock())
      agent_.engine().dispose(all.emplace_back(std::move(link)));
  }
  return all;
}

Link& Membership::dial(const std::string& url, const std::string& name, Peer* peer) {
  auto link = std::make_shared<Link>(agent_.shared_from_this(), peer);
  link->attach(agent_.context()->connect(url, name, link));
  links_.insert(link);
  if (peer != nullptr) peer->links.push_back(link.get());
  send_hello(*link, peer != nullptr ? peer : agent_.worker_table().latest_at(url));
  return *link;
}

std::shared_ptr<Link> Membership::accept(std::shared_ptr<PipeEnd> pipe) {
  auto link = std::make_shared<Link>(agent_.shared_from_this(), nullptr);
  link->attach(std::move(pipe));
  return *links_.insert(std::move(link)).first;
}

void Membership::send_hello(Link& link, const Peer* peer) {
  link.number = ++last_pipe_;
  std::uint64_t oldest = peer != nullptr ? link.number : 0;
  for (const auto& other : links_) {
    // Count every link that may lead to this peer: one that was dialled by URL may reach any worker, and one
    // to an old incarnation may reach the new one.
    const Peer* member = other->member();
    if (other->number != 0 && peer != nullptr && (member == nullptr || member->info.name == peer->info.name))
      oldest = std::min(oldest, other->number);
  }
  Peer& self = agent_.worker_table().self();
  if (link.number == 1) self.since = seniority_now(/*dialled=*/!link.hello());
  const Hello hello{incarnation_, link.number, oldest,  self.info.id, agent_.worker_table().open(),
                    agent_.url(), self.since,  leaving_};
  link.send_control(kHello, hello.write().bytes());
}

bool Membership::in_open_group(const Peer& peer) const {
  return agent_.worker_table().open() && &peer != &agent_.worker_table().self();
}

Peer& Membership::add_incarnation(WorkerInfo info, Seniority seniority) {
  Peer* const earlier = agent_.worker_table().find(info.name);
  Peer& peer = agent_.worker_table().add(std::move(info));
  peer.incarnation = seniority.incarnation;
  peer.since = seniority.since;
  if (earlier != nullptr) {
    redialler_.stop(earlier->info.url);
    // Raising the earlier one's epoch supersedes its requests that are still queued.
    peer.epoch = earlier->epoch++;
    peer.restarted = true;
  }
  return peer;
}

void Membership::mark_present(Peer& peer, bool leaving) {
  if (peer.present && peer.left == leaving) return;
  peer.left = leaving;
  if (!std::exchange(peer.present, true)) {
    peer.loss_reason.clear();
    const bool known = peer.epoch++ > 0;
    report(peer, std::exchange(peer.restarted, false) ? Change::kRestarted
                 : known                              ? Change::kReturned
                                                      : Change::kJoined);
  }
  if (in_open_group(peer)) agent_.open_group().on_change(peer);
}

void Membership::mark_absent(Peer& peer, const std::string& reason) {
  peer.present = false;
  peer.absent_since = Clock::now();
  peer.loss_reason = peer.left ? "" : reason;
  peer.loss_reason.empty() ? report(peer, Change::kLeft, peer.fatal_error)
                           : report(peer, Change::kLost, reason);
  if (in_open_group(peer)) agent_.open_group().on_change(peer);
  for (const auto& claimant : take_claimants(peer)) {
    if (!claimant->closed()) on_hello(*claimant);
  }
}

std::vector<Future<Message>> Membership::announce_leaving(bool leaving) {
  leaving_ = leaving;
  std::vector<Future<Message>> answers;
  for (const auto& link : links_) {
    // A link without a hello from this end yet gets the news in that.
    if (link->number == 0 || link->member() == &agent_.worker_table().self()) continue;
    Future<Message> answer =
        agent_.call_control(*link, {.type = kLeave, .flags = leaving ? std::uint8_t{0} : kWithdrawn});
    // An attempt to redial a lost worker is not worth waiting for.
    if (link->member() != nullptr) answers.push_back(std::move(answer));
  }
  return answers;
}

void Membership::on_contact(Peer& peer, bool leaving) {
  // If it has been reported as left already, it must not be reported as back.
  if (peer.present || !peer.left || !leaving) mark_present(peer, leaving);
}

void Membership::on_hello(Link& link) {
  if (!agent_.started() || !check_identity(link)) return;
  WorkerTable& worker_table = agent_.worker_table();
  const Hello& hello = *link.hello();
  const std::string& name = link.pipe().peer_name();
  Peer* peer = worker_table.find(name);
  if (worker_table.open() && (peer == nullptr || peer->incarnation != hello.incarnation)) {
    peer = &add_incarnation({name, hello.id, hello.url}, {hello.since, hello.incarnation});
  } else if (peer->incarnation != hello.incarnation) {
    peer->restarted = std::exchange(peer->incarnation, hello.incarnation) != 0;
    peer->oldest_pipe = 0;
    peer->fatal_error.clear();
  }

  const PeerLost abandoned(fmt::format("peer lost: worker \"{}\" had given this pipe up", name));
  if (hello.pipe < peer->oldest_pipe) return link.pipe().close(abandoned);
  peer->oldest_pipe = std::max(peer->oldest_pipe, hello.oldest_pipe);
  for (Link* other : std::vector(peer->links)) {
    if (other->admitted() && other->hello()->pipe < peer->oldest_pipe) other->pipe().close(abandoned);
  }
  // Closing those links may have let a claimant take the name.
  if (link.closed()) return;
  if (peer->incarnation != hello.incarnation || worker_table.find(name) != peer) return on_hello(link);
  admit(link, *peer);
}

bool Membership::check_identity(Link& link) {
  const WorkerTable& worker_table = agent_.worker_table();
  const Hello& hello = *link.hello();
  const std::string& name = link.pipe().peer_name();
  if (hello.open_group != worker_table.open()) {
    // Programs written for PyTorch look for the first sentence.
    link.reject(
        "RPC group mixes statically and dynamically initialized members which is not supported. Give every "
        "worker the group's size, or none");
    return false;
  }
  if (worker_table.open() ? attempt(ErrorKind::kInvalidArgument, [&] { check_worker_name(name); }).has_value()
                          : worker_table.find(name) == nullptr) {
    link.reject(fmt::format("{} is not in this group", link.pipe().info().peer));
    return false;
  }
  for (Peer* holder :
       {worker_table.find(name), worker_table.open() ? worker_table.find(hello.id) : nullptr}) {
    if (holder == nullptr || holder->incarnation == hello.incarnation) continue;
    if (holder == &worker_table.self()) {
      reject_duplicate(link, *holder);
      return false;
    }
    if (!holder->present) continue;
    if (!holder->connected && (link.member() == holder || hello.url == holder->info.url)) {
      // The newcomer listens at the holder's address, so a ping would only reach the newcomer again.
      mark_absent(*holder, fmt::format("peer lost: worker \"{}\" has been replaced", holder->info.name));
      agent_.open_group().follow_leader();
      return check_identity(link);
    }
    claimants_[&link] = holder;
    ping(*holder);
    return false;
  }
  return true;
}

void Membership::ping(Peer& holder) {
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    const auto admitted = std::ranges::find_if(holder.links, &Link::admitted);
    Link& link = admitted != holder.links.end() ? **admitted
                 : holder.links.empty()         ? link_to(holder)
                                                : *holder.links.front();
    link.send_control(kPing);
  });
  if (!failure) return;
  mark_absent(holder, failure->what());
  agent_.open_group().follow_leader();
}

void Membership::reject_duplicate(Link& link, const Peer& holder) {
  const WorkerInfo& info = holder.info;
  link.reject(info.name == link.pipe().peer_name()
                  ? fmt::format("the worker name \"{}\" is not unique: a living worker has it", info.name)
                  : fmt::format("the worker id {} is not unique: \"{}\" has it", info.id, info.name));
}

void Membership::admit(Link& link, Peer& peer) {
  if (link.member() != &peer) {
    if (link.member() != nullptr) std::erase(link.member()->links, &link);
    peer.links.push_back(&link);
  }
  if (!std::exchange(peer.connected, true)) {
    peer.said_goodbye = false;
    peer.assumed_dead_until = {};
    on_contact(peer, link.hello()->leaving && in_open_group(peer));
  }
  if (link.number == 0) send_hello(link, &peer);
  redialler_.stop(peer.info.url);
  if (in_open_group(peer)) agent_.open_group().on_link_admitted(link);
  agent_.coordinator().on_link_open(peer.info);
  link.admit(peer);
}

std::vector<std::shared_ptr<Link>> Membership::take_claimants(const Peer& holder) {
  std::vector<std::shared_ptr<Link>> taken;
  for (const auto& [link, claimed] : claimants_) {
    if (claimed == &holder) taken.push_back(link->shared_from_this());
  }
  for (const auto& link : taken) {
    claimants_.erase(link.get());
    agent_.engine().dispose(link);
  }
  return taken;
}

void Membership::on_pong(const Peer& peer) {
  for (const auto& link : take_claimants(peer)) reject_duplicate(*link, peer);
}

void Membership::on_link_closed(Link& link, const Error& reason, bool orderly) {
  links_.erase(link.shared_from_this());
  claimants_.erase(&link);
  std::erase_if(closed_with_requests_, std::mem_fn(&std::weak_ptr<Link>::expired));
  if (!link.dispatcher().requests().empty()) closed_with_requests_.push_back(link.weak_from_this());
  redialler_.on_link_closed(link);
  if (link.member() == nullptr) {
    if (link.has_early_messages() && !agent_.started() && !agent_.closed())
      closed_before_start_.push_back(link.shared_from_this());
    return;
  }
  Peer& peer = *link.member();
  std::erase(peer.links, &link);
  const bool reachable = std::ranges::any_of(peer.links, &Link::admitted);
  if (!reachable && link.pipe().fell_silent())
    peer.assumed_dead_until = Clock::now() + agent_.context()->config().peer_timeout;
  // The ping may have been lost with this pipe.
  if (reachable && std::ranges::any_of(claimants_, [&](const auto& entry) { return entry.second == &peer; }))
    ping(peer);
  // The references must learn of the loss before a claimant takes the name, below.
  const bool ended = peer.connected ? !reachable : peer.links.empty();
  const bool current = agent_.worker_table().find(peer.info.id) == &peer;
  agent_.references().on_link_closed(peer.info.id, ended && current ? Failure(reason) : std::nullopt);
  peer.connected = reachable;
  if (ended && peer.present) {
    peer.said_goodbye = orderly;
    if (in_open_group(peer)) {
      peer.left |= orderly;
      if (!peer.left) redialler_.redial(peer.info.url, peer.info.name);
    }
    mark_absent(peer, orderly ? "" : reason.what());
  }
  if (in_open_group(peer)) agent_.open_group().on_link_closed(link);
  agent_.coordinator().on_link_closed(link, peer.links.empty(), reason);
}

void Membership::report(const Peer& peer, Change change, std::string reason) {
  if (!on_change_ || &peer == &agent_.worker_table().self()) return;
  events_.push_back({peer.info, change, peer.incarnation, peer.epoch, std::move(reason)});
  if (events_.size() == 1) deliver_next();
}

void Membership::deliver_next() {
  if (events_.empty() || !on_change_) return;
  auto deliver = [this, agent = agent_.shared_from_this(), callback = on_change_, event = events_.front()] {
    std::exception_ptr thrown;
    try {
      (*callback)(event);
    } catch (...) {
      thrown = std::current_exception();
    }
    const Engine::Lock lock(agent->engine());
    events_.pop_front();
    deliver_next();
    // For the engine to log.
    if (thrown) std::rethrow_exception(thrown);
  };
  agent_.engine().post(Engine::Queue::kCallbacks, std::move(deliver));
}

}  // namespace tensorway::rpc::detail
