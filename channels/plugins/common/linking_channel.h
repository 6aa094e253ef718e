#pragma once

#include <map>
#include <vector>

#include "tensorway/backend/offload.h"

namespace tensorway::channels {

/// The way between one device here and one at the peer. A channel derives from it. Owned by the progress
/// lock.
struct DeviceLink {
  /// What this end does on the link.
  enum class Role : std::uint8_t { kBoth = 0, kSends = 1, kReceives = 2 };

  [[nodiscard]] bool up() const { return reported && peer_reported && !failure; }

  Device own;
  Device peer;
  Role role = Role::kBoth;
  /// The pipe waits to hear whether the link comes up.
  bool awaited = false;
  bool started = false;
  bool address_sent = false;
  std::optional<std::vector<std::byte>> peer_address;
  bool reported = false;
  bool peer_reported = false;
  Failure failure;
};

/// Sets up a link for each pair of devices when either end first needs it. So whatever keeps two devices
/// apart is known while another channel can still take over. Called under the progress lock.
///
///     each end: `create`, "address"; once it has both addresses, `connect`, "linked" with how that went
template <typename Link>
class LinkingChannel : public Channel, public std::enable_shared_from_this<LinkingChannel<Link>> {
 public:
  void open() override { host_.opened(std::nullopt); }

  bool probe(Device source, Device target) final {
    Link& link = link_for(source, target, /*sending=*/true);
    link.awaited = true;
    start(link);
    inform_pipe(link);
    return true;
  }

 protected:
  using Role = DeviceLink::Role;
  /// Starts each control message, of this class and its subclasses.
  enum class Verb : std::uint8_t { kOwn = 1, kAddress, kGo, kReceiverResult, kSenderResult, kLinked };

  /// If `one_way`, each direction between two devices has a link of its own.
  LinkingChannel(ChannelHost& host, bool one_way) : host_(host), one_way_(one_way) {}

  /// Makes this end of the link. Leads to `send_address`, or to `report_link` with a failure.
  virtual void create(Link& link) = 0;
  /// Leads to `report_link`. May throw `InvalidMessage`.
  virtual void connect(Link& link, WireReader /*peer_address*/) { report_link(link, std::nullopt); }
  /// The link has come up, or has failed. The pipe's end fails every link.
  virtual void on_link_changed(Link& /*link*/) {}

  /// Runs `work`, which may block, without the lock. Then runs `then`, unless that or the link has failed.
  void set_up(Link& link, Task work, Task then) {
    run_blocking(engine_, std::move(work),
                 [this, self = keep_alive(), &link, then = std::move(then)](const Failure& failure) {
                   if (failure) return after_polling([this, &link, failure] { report_link(link, failure); });
                   if (!link.failure) then();
                 });
  }

  /// Runs `action` once what the peer has sent is read, unless the pipe has ended by then. A library fails
  /// when the peer closes, and the peer's goodbye is then the better explanation.
  void after_polling(Task action) {
    engine_.start_timer({}, [this, weak = this->weak_from_this(), action = std::move(action)] {
      const auto self = weak.lock();
      if (!self) return;
      engine_.dispose(self);
      if (!aborted_) action();
    });
  }

  void send_address(Link& link, Bytes address) {
    link.address_sent = true;
    tell(about(link, Verb::kAddress).append(address));
    connect_if_ready(link);
  }

  /// Only the first call counts.
  void report_link(Link& link, const Failure& failure) {
    if (link.failure || std::exchange(link.reported, true)) return;
    tell(with_outcome(about(link, Verb::kLinked), failure));
    update(link, failure);
  }

  Link& link_for(Device own, Device peer, bool sending) {
    const Role role = !one_way_ ? Role::kBoth : sending ? Role::kSends : Role::kReceives;
    Link& link = links_[{own, peer, role}];
    std::tie(link.own, link.peer, link.role) = std::tie(own, peer, role);
    return link;
  }

  void on_link_message(Verb verb, WireReader& message) {
    const auto own = message.get<Device>();
    const auto peer = message.get<Device>();
    Link& link = link_for(own, peer, message.get<Role>() == Role::kReceives);
    if (std::max(own.type, peer.type) > DeviceType::kCuda || link.peer_reported ||
        (verb == Verb::kAddress && link.peer_address))
      throw InvalidMessage("it links devices out of turn");
    if (verb == Verb::kAddress) {
      link.peer_address.emplace(message.rest().begin(), message.rest().end());
      connect_if_ready(link);
      return start(link);
    }
    link.peer_reported = true;
    const Failure failure = read_outcome(message);
    const std::string place = link.role == Role::kSends ? "at the receiver, " : "at the other end, ";
    update(link, failure ? Error(failure->kind(), place + failure->what()) : failure);
  }

  void abort_links(const Error& reason) {
    aborted_ = true;
    for (auto& entry : links_) update(entry.second, reason);
  }

  void tell(const WireWriter& message) {
    if (!aborted_) host_.send_control(message.bytes());
  }

  static WireWriter with_outcome(WireWriter message, const Failure& failure) {
    failure ? message.put(failure->kind()).put_text(failure->what()) : message.put(ErrorKind{});
    return message;
  }

  static Failure read_outcome(WireReader& message) {
    const auto kind = message.get<ErrorKind>();
    if (kind > ErrorKind::kRemote) throw InvalidMessage("it reports an unknown kind of error");
    return kind == ErrorKind{} ? Failure() : Error(kind, message.get_text());
  }

  /// Without the lock. Throws if there is none.
  [[nodiscard]] DeviceDriver& driver() const { return registry_.driver(DeviceType::kCuda); }
  /// Keeps the channel alive, for a job to capture.
  [[nodiscard]] std::shared_ptr<void> keep_alive() { return this->shared_from_this(); }

  /// Not to be used once `aborted_`.
  ChannelHost& host_;
  Engine& engine_ = host_.engine();
  bool aborted_ = false;
  /// A subclass that cannot `create` yet clears this, and calls `probe` when it can.
  bool may_create_ = true;

 private:
  static WireWriter about(const Link& link, Verb verb) {
    return std::move(WireWriter().put(verb).put(link.peer).put(link.own).put(link.role));
  }

  void start(Link& link) {
    if (may_create_ && !link.failure && !std::exchange(link.started, true)) create(link);
  }

  void connect_if_ready(Link& link) {
    if (!link.address_sent || !link.peer_address || link.failure) return;
    const Failure failure =
        attempt(ErrorKind::kInvalidMessage, [&] { connect(link, WireReader(*link.peer_address)); });
    if (failure) report_link(link, failure);
  }

  void update(Link& link, const Failure& failure) {
    if (link.failure) return;
    link.failure = failure;
    if (link.failure || link.up()) on_link_changed(link);
    inform_pipe(link);
  }

  void inform_pipe(const Link& link) {
    if (!link.awaited || aborted_ || (!link.failure && !link.up())) return;
    if (!link.own.is_cpu() || !link.peer.is_cpu()) return host_.probed(link.own, link.peer, link.failure);
    // The pipe never probes from CPU to CPU: a channel that needs that link opens with it.
    link.failure ? host_.fail(*link.failure) : host_.opened(std::nullopt);
  }

  const bool one_way_;
  /// A copy, since jobs may outlast the context.
  const Registry registry_ = host_.registry();
  std::map<std::tuple<Device, Device, Role>, Link> links_;
};

}  // namespace tensorway::channels
