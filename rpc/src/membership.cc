#include "membership.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

using Change = MemberEvent::Change;

void call_the_roll(const Peer& holder) {
  (*std::ranges::find_if(holder.links, &Link::admitted))->tell(kRollCall);
}

}  // namespace

Error departure_of(const Peer& peer) {
  return with_cause(PeerLost(fmt::format("peer lost: worker \"{}\" has left the group", peer.info.name)),
                    peer);
}

Error with_cause(const Error& error, const Peer& peer) {
  if (peer.failure.empty() || error.kind() != ErrorKind::kPeerLost) return error;
  const std::string cause = fmt::format(". Worker \"{}\" had failed with {}", peer.info.name, peer.failure);
  return std::string_view(error.what()).ends_with(cause) ? error : PeerLost(error.what() + cause);
}

Membership::Membership(AgentCore& agent)
    : agent_(agent), scout_(agent), incarnation_(WireReader(random_nonce()).get<std::uint64_t>() | 1U) {}

void Membership::start() {
  Roster& roster = agent_.roster();
  roster.self().incarnation = incarnation_;
  for (auto& link : std::exchange(departed_, {})) {
    // A member of an open group sends nothing of its user's before it has been admitted.
    if (Peer* peer = roster.find(link->pipe().peer_name()); peer != nullptr && !roster.open())
      link->admit(*peer);
    agent_.engine().dispose(std::move(link));
  }
  for (const auto& link : std::set(links_)) {
    if (link->hello() && !link->closed()) on_hello(*link);
  }
}

void Membership::close() {
  for (auto& link : std::exchange(departed_, {})) agent_.engine().dispose(std::move(link));
  challengers_.clear();
  scout_.close();
  for (const auto& link : std::set(links_)) link->pipe().close(agent_.closed_error());
}

Link& Membership::link_to(Peer& peer) {
  if (agent_.closed()) agent_.closed_error().raise();
  if (peer.gone) departure_of(peer).raise();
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
  say_hello(*link, peer != nullptr ? peer : agent_.roster().latest_at(url));
  return *link;
}

std::shared_ptr<Link> Membership::accept(std::shared_ptr<PipeEnd> pipe) {
  auto link = std::make_shared<Link>(agent_.shared_from_this(), nullptr);
  link->attach(std::move(pipe));
  return *links_.insert(std::move(link)).first;
}

void Membership::say_hello(Link& link, const Peer* peer) {
  link.number = ++last_pipe_;
  std::uint64_t oldest = peer != nullptr ? link.number : 0;
  for (const auto& other : links_) {
    // A link that was dialled by its URL may turn out to be anybody's, and one to an old incarnation the new
    // one's.
    const Peer* member = other->member();
    if (other->number != 0 && peer != nullptr && (member == nullptr || member->info.name == peer->info.name))
      oldest = std::min(oldest, other->number);
  }
  const Roster& roster = agent_.roster();
  link.tell(kHello,
            Hello{incarnation_, link.number, oldest, roster.self().info.id, roster.open(), agent_.url()}
                .write()
                .bytes());
}

std::vector<Peer*> Membership::in_contact() const {
  std::set<Peer*> peers;
  for (const auto& link : links_) {
    if (link->admitted() && !link->member()->gone) peers.insert(link->member());
  }
  peers.erase(&agent_.roster().self());
  return {peers.begin(), peers.end()};
}

void Membership::on_hello(Link& link) {
  if (!agent_.started() || !may_have_its_name(link)) return;
  Roster& roster = agent_.roster();
  const Hello& hello = *link.hello();
  const std::string& name = link.pipe().peer_name();
  Peer* peer = roster.find(name);
  const bool restarted = peer != nullptr && peer->incarnation != 0 && peer->incarnation != hello.incarnation;
  if (peer == nullptr || (restarted && roster.open())) {
    if (peer != nullptr) scout_.forget(peer->info.url);
    const std::uint64_t epoch = peer != nullptr ? peer->epoch++ : 0;
    peer = &roster.add({name, hello.id, hello.url});
    peer->epoch = epoch;
  }
  if (std::exchange(peer->incarnation, hello.incarnation) != hello.incarnation) {
    peer->oldest_pipe = 0;
    peer->failure.clear();
  }

  const PeerLost abandoned(fmt::format("peer lost: worker \"{}\" had given this pipe up", name));
  if (hello.pipe < peer->oldest_pipe) return link.pipe().close(abandoned);
  peer->oldest_pipe = std::max(peer->oldest_pipe, hello.oldest_pipe);
  for (Link* other : std::vector(peer->links)) {
    if (other->admitted() && other->hello()->pipe < peer->oldest_pipe) other->pipe().close(abandoned);
  }
  // Closing those may have let a challenger in.
  if (link.closed()) return;
  if (peer->incarnation != hello.incarnation || roster.find(name) != peer) return on_hello(link);
  admit(link, *peer, restarted);
}

bool Membership::may_have_its_name(Link& link) {
  const Roster& roster = agent_.roster();
  const Hello& hello = *link.hello();
  const std::string& name = link.pipe().peer_name();
  if (hello.open_group != roster.open()) {
    // Programs written for PyTorch look for the first sentence.
    link.turn_away(
        "RPC group mixes statically and dynamically initialized members which is not supported. Give every "
        "worker the group's size, or none");
    return false;
  }
  if (roster.open() ? attempt(ErrorKind::kInvalidArgument, [&] { check_worker_name(name); }).has_value()
                    : roster.find(name) == nullptr) {
    link.turn_away(fmt::format("{} is not in this group", link.pipe().info().peer));
    return false;
  }
  for (Peer* holder : {roster.find(name), roster.open() ? roster.find(hello.id) : nullptr}) {
    if (holder == nullptr || holder->incarnation == hello.incarnation) continue;
    if (holder == &roster.self()) {
      refuse_as_double(link, *holder);
      return false;
    }
    if (!holder->in_contact) continue;
    challengers_[&link] = holder;
    call_the_roll(*holder);
    return false;
  }
  return true;
}

void Membership::refuse_as_double(Link& link, const Peer& holder) {
  const WorkerInfo& info = holder.info;
  link.turn_away(info.name == link.pipe().peer_name()
                     ? fmt::format("the worker name \"{}\" is not unique: a living worker has it", info.name)
                     : fmt::format("the worker id {} is not unique: \"{}\" has it", info.id, info.name));
}

void Membership::admit(Link& link, Peer& peer, bool restarted) {
  if (link.member() != &peer) {
    if (link.member() != nullptr) std::erase(link.member()->links, &link);
    peer.links.push_back(&link);
  }
  const bool first = !std::exchange(peer.in_contact, true);
  if (first) {
    peer.gone = false;
    peer.silent_until = {};
    const bool known = peer.epoch++ > 0;
    report(peer, restarted ? Change::kRestarted : known ? Change::kReturned : Change::kJoined);
  }
  if (link.number == 0) say_hello(link, &peer);
  scout_.forget(peer.info.url);
  // So of any two that a worker is in contact with, the later hears of the earlier.
  if (first && agent_.roster().open()) agent_.call_own(link, kMembers);
  agent_.coordinator().on_link_open(peer.info);
  link.admit(peer);
}

std::vector<std::shared_ptr<Link>> Membership::take_challengers(const Peer& holder) {
  std::vector<std::shared_ptr<Link>> taken;
  for (const auto& [link, challenged] : challengers_) {
    if (challenged == &holder) taken.push_back(link->shared_from_this());
  }
  for (const auto& link : taken) {
    challengers_.erase(link.get());
    agent_.engine().dispose(link);
  }
  return taken;
}

void Membership::on_present(const Peer& peer) {
  for (const auto& link : take_challengers(peer)) refuse_as_double(*link, peer);
}

void Membership::on_link_closed(Link& link, const Error& reason, bool orderly) {
  links_.erase(link.shared_from_this());
  challengers_.erase(&link);
  scout_.on_link_closed(link);
  if (link.member() == nullptr) {
    if (link.holds_messages() && !agent_.started() && !agent_.closed())
      departed_.push_back(link.shared_from_this());
    return;
  }
  Peer& peer = *link.member();
  std::erase(peer.links, &link);
  const bool reachable = std::ranges::any_of(peer.links, &Link::admitted);
  if (!reachable && link.pipe().fell_silent())
    peer.silent_until = Clock::now() + agent_.context()->config().peer_timeout;
  // The roll call may have gone down with this pipe.
  if (reachable &&
      std::ranges::any_of(challengers_, [&](const auto& entry) { return entry.second == &peer; }))
    call_the_roll(peer);
  // Before a challenger takes the name.
  const bool ended =
      (peer.in_contact ? !reachable : peer.links.empty()) && agent_.roster().find(peer.info.id) == &peer;
  agent_.references().on_link_closed(peer.info.id, ended ? Failure(reason) : std::nullopt);
  if (!reachable && peer.in_contact) {
    peer.in_contact = false;
    peer.gone |= orderly && agent_.roster().open();
    orderly || peer.gone ? report(peer, Change::kLeft, peer.failure)
                         : report(peer, Change::kLost, reason.what());
    if (agent_.roster().open() && !peer.gone) scout_.seek(peer.info.url);
    for (const auto& challenger : take_challengers(peer)) {
      if (!challenger->closed()) on_hello(*challenger);
    }
  }
  agent_.coordinator().on_link_closed(link, peer.links.empty(), reason);
}

void Membership::report(const Peer& peer, Change change, std::string reason) {
  if (!on_change_ || &peer == &agent_.roster().self()) return;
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
