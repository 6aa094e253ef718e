#include "membership.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

using Change = MemberEvent::Change;

void ping(const Peer& holder) { (*std::ranges::find_if(holder.links, &Link::admitted))->send_control(kPing); }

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
  return peer.links.empty() ? dial(peer.info.url, &peer) : *peer.links.front();
}

Link& Membership::link_to(const std::string& url) {
  if (agent_.closed()) agent_.closed_error().raise();
  for (const auto& link : links_) {
    if (link->admitted() && link->hello()->url == url) return *link;
  }
  return dial(url, nullptr);
}

Link& Membership::dial(const std::string& url, Peer* peer) {
  auto link = std::make_shared<Link>(agent_.shared_from_this(), peer);
  link->attach(agent_.context()->connect(url, peer != nullptr ? peer->info.name : "", link));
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
  const WorkerTable& worker_table = agent_.worker_table();
  link.send_control(kHello, Hello{incarnation_, link.number, oldest, worker_table.self().info.id,
                                  worker_table.open(), agent_.url()}
                                .write()
                                .bytes());
}

std::vector<Peer*> Membership::connected() const {
  std::set<Peer*> peers;
  for (const auto& link : links_) {
    if (link->admitted() && !link->member()->left) peers.insert(link->member());
  }
  peers.erase(&agent_.worker_table().self());
  return {peers.begin(), peers.end()};
}

void Membership::on_hello(Link& link) {
  if (!agent_.started() || !check_identity(link)) return;
  WorkerTable& worker_table = agent_.worker_table();
  const Hello& hello = *link.hello();
  const std::string& name = link.pipe().peer_name();
  Peer* peer = worker_table.find(name);
  const bool restarted = peer != nullptr && peer->incarnation != 0 && peer->incarnation != hello.incarnation;
  if (peer == nullptr || (restarted && worker_table.open())) {
    if (peer != nullptr) redialler_.stop(peer->info.url);
    const std::uint64_t epoch = peer != nullptr ? peer->epoch++ : 0;
    peer = &worker_table.add({name, hello.id, hello.url});
    peer->epoch = epoch;
  }
  if (std::exchange(peer->incarnation, hello.incarnation) != hello.incarnation) {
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
  admit(link, *peer, restarted);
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
    if (!holder->connected) continue;
    claimants_[&link] = holder;
    ping(*holder);
    return false;
  }
  return true;
}

void Membership::reject_duplicate(Link& link, const Peer& holder) {
  const WorkerInfo& info = holder.info;
  link.reject(info.name == link.pipe().peer_name()
                  ? fmt::format("the worker name \"{}\" is not unique: a living worker has it", info.name)
                  : fmt::format("the worker id {} is not unique: \"{}\" has it", info.id, info.name));
}

void Membership::admit(Link& link, Peer& peer, bool restarted) {
  if (link.member() != &peer) {
    if (link.member() != nullptr) std::erase(link.member()->links, &link);
    peer.links.push_back(&link);
  }
  const bool first = !std::exchange(peer.connected, true);
  if (first) {
    peer.left = false;
    peer.assumed_dead_until = {};
    const bool known = peer.epoch++ > 0;
    report(peer, restarted ? Change::kRestarted : known ? Change::kReturned : Change::kJoined);
  }
  if (link.number == 0) send_hello(link, &peer);
  redialler_.stop(peer.info.url);
  // Ask for the peer's members. Then, of any two workers that are connected to a third, the later one learns
  // of the earlier.
  if (first && agent_.worker_table().open()) agent_.call_control(link, kMembers);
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
  const bool ended =
      (peer.connected ? !reachable : peer.links.empty()) && agent_.worker_table().find(peer.info.id) == &peer;
  agent_.references().on_link_closed(peer.info.id, ended ? Failure(reason) : std::nullopt);
  if (!reachable && peer.connected) {
    peer.connected = false;
    peer.left |= orderly && agent_.worker_table().open();
    orderly || peer.left ? report(peer, Change::kLeft, peer.fatal_error)
                         : report(peer, Change::kLost, reason.what());
    if (agent_.worker_table().open() && !peer.left) redialler_.redial(peer.info.url);
    for (const auto& claimant : take_claimants(peer)) {
      if (!claimant->closed()) on_hello(*claimant);
    }
  }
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
