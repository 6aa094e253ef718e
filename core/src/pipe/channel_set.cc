#include "pipe/channel_set.h"

#include <fmt/format.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

enum class Report : std::uint8_t { kReceiving = 1, kSendingOnly = 2, kGaveUp = 3 };

bool may_pass(const Error& reason) { return reason.kind() != ErrorKind::kInvalidArgument; }

}  // namespace

class ChannelSet::Slot final : public ChannelHost {
 public:
  Slot(ChannelSet& set, std::uint16_t index, const ChannelFactory& factory)
      : index(index), factory(factory), set_(set), side_(set.context_, set.terms_) {
    use.name = factory.name();
    if (factory.reach() < set.terms_.distance) {
      use.unusable =
          factory.reach() == Reach::kHost ? "the peer is on another host" : "the peer is another process";
    }
  }

  void open() {
    if (state_ != State::kUntried) return;
    state_ = State::kOpening;
    set_.link_.send(FrameType::kChannelOpen, index);
    deadline_ = engine().start_timer(config().connect_timeout, [this] {
      const PeerLost late("it did not open within connect_timeout_s");
      // Once we have reported, the peer may be sending; only our own sending can be called off.
      state_ == State::kOpening ? give_up(late) : rule_out(late);
    });
    guard([this] {
      if (!use.unusable.empty()) throw InvalidArgument(use.unusable);
      channel = factory.create(*this);
      channel->open();
    });
  }

  void on_frame(FrameType type, Bytes body) {
    if (type == FrameType::kChannelOpen) return open();
    if (state_ == State::kUntried) throw InvalidMessage("a frame concerns a channel that was never opened");
    if (state_ == State::kEnded) return;
    WireReader reader(body);
    if (type == FrameType::kChannelState) return on_report(reader);
    guard([&] { type == FrameType::kSideInvite ? on_invite(reader) : channel->on_control(body); });
  }

  void abort(const Error& reason) {
    if (std::exchange(state_, State::kEnded) == State::kEnded) return;
    engine().cancel_timer(deadline_);
    side_.close();
    // The channel itself stays until the pipe goes: its side connection must not end before the goodbye.
    if (channel) channel->abort(reason);
  }

  [[nodiscard]] bool can_send() const {
    return state_ == State::kOpen && peer_receives_ && use.unusable.empty();
  }
  [[nodiscard]] bool can_receive() const { return state_ == State::kOpen && receives_; }

  Engine& engine() override { return set_.context_.engine(); }
  [[nodiscard]] const Config& config() const override { return set_.context_.config(); }
  void send_control(Bytes message) override { set_.link_.send(FrameType::kChannelControl, index, message); }

  void fail(const Error& reason) override {
    state_ == State::kOpening ? give_up(reason) : set_.owner_.on_channel_failed(reason);
  }

  void open_side(std::string_view transport, Transport::Load load, Gate::OnSide on_open) override {
    side_transport_ =
        transport.empty() ? set_.terms_.transport : &set_.context_.registry().transport(transport);
    side_load_ = load;
    on_side_ = std::move(on_open);
    if (set_.terms_.dialling()) return;
    WireWriter invitation;
    side_.invite(*side_transport_, invitation, hand_over());
    set_.link_.send(FrameType::kSideInvite, index, invitation.bytes());
  }

  void opened(const Failure& cannot_receive) override {
    if (state_ != State::kOpening) return;
    state_ = State::kOpen;
    receives_ = !cannot_receive;
    report(receives_ ? Report::kReceiving : Report::kSendingOnly,
           cannot_receive.value_or(InvalidArgument("")));
    decided();
  }

  const std::uint16_t index;
  const ChannelFactory& factory;
  std::shared_ptr<Channel> channel;
  ChannelUse use;
  bool logged = false;
  /// It is unusable for a reason that may pass, such as a time-out or a lack of descriptors.
  bool unlucky = false;

 private:
  enum class State { kUntried, kOpening, kOpen, kEnded };

  template <typename Action>
  void guard(Action action) {
    if (const Failure failure = attempt(action)) fail(*failure);
  }

  Gate::OnSide hand_over() {
    return [this](std::unique_ptr<Connection> side) { guard([&] { on_side_(std::move(side)); }); };
  }

  void on_invite(WireReader& invitation) {
    if (side_transport_ == nullptr || !set_.terms_.dialling() || std::exchange(invited_, true)) {
      throw InvalidMessage("an invitation to a side connection that nobody asked for");
    }
    side_.answer(*side_transport_, side_load_, invitation, hand_over(),
                 [this](const Error& error) { fail(error); });
  }

  void on_report(WireReader& reader) {
    const auto report = reader.get<Report>();
    const bool passing = reader.get<std::uint8_t>() != 0;
    const Error reason(passing ? ErrorKind::kPeerLost : ErrorKind::kInvalidArgument, reader.get_text());
    if (std::exchange(peer_reported_, true)) throw InvalidMessage("a channel's state was reported twice");
    peer_receives_ = report == Report::kReceiving;
    if (peer_receives_) return decided();
    if (report == Report::kGaveUp) abort(reason);
    rule_out(reason);
  }

  void report(Report what, const Error& reason) {
    const std::uint8_t passing = may_pass(reason) ? 1 : 0;
    set_.link_.send(FrameType::kChannelState, index,
                    WireWriter().put(what).put(passing).put_text(reason.what()).bytes());
  }

  void give_up(const Error& reason) {
    report(Report::kGaveUp, reason);
    abort(reason);
    rule_out(reason);
  }

  void rule_out(const Error& reason) {
    if (use.unusable.empty()) {
      use.unusable = *reason.what() == '\0' ? "the peer gave no reason" : reason.what();
      unlucky = may_pass(reason);
    }
    decided();
  }

  void decided() {
    if (state_ != State::kOpening && peer_reported_) engine().cancel_timer(deadline_);
    set_.owner_.on_routes_changed();
  }

  ChannelSet& set_;
  State state_ = State::kUntried;
  Engine::TimerId deadline_;
  bool receives_ = false;
  bool peer_reported_ = false;
  bool peer_receives_ = false;

  SideCall side_;
  const Transport* side_transport_ = nullptr;
  Transport::Load side_load_ = Transport::Load::kNone;
  Gate::OnSide on_side_;
  bool invited_ = false;
};

ChannelSet::ChannelSet(ContextCore& context, const Terms& terms, FrameLink& link, Owner& owner)
    : context_(context), terms_(terms), link_(link), owner_(owner) {}

ChannelSet::~ChannelSet() = default;

void ChannelSet::start() {
  for (const std::string& name : terms_.channels) {
    slots_.push_back(std::make_unique<Slot>(*this, slots_.size(), context_.registry().channel(name)));
  }
  for (const std::string& name : context_.config().channels) {
    for (const auto& slot : slots_) {
      if (slot->use.name == name && slot->use.unusable.empty()) preferred_.push_back(slot.get());
    }
  }
  started_ = true;
}

void ChannelSet::abort(const Error& reason) {
  for (const auto& slot : slots_) slot->abort(reason);
}

void ChannelSet::release() {
  for (const auto& slot : slots_) context_.engine().dispose(std::move(slot->channel));
}

std::optional<std::uint16_t> ChannelSet::choose(Device source, Device target, std::size_t bytes) {
  if (!started_) return std::nullopt;
  for (Slot* slot : preferred_) {
    if (!slot->factory.carries(source.type, target.type)) continue;
    slot->open();
    if (!slot->use.unusable.empty()) continue;
    if (!slot->can_send()) return std::nullopt;
    log_fallbacks(*slot);
    if (Slot* quicker = stand_in(*slot, source.type, target.type, bytes)) {
      quicker->open();
      if (quicker->use.unusable.empty())
        return quicker->can_send() ? std::optional(quicker->index) : std::nullopt;
    }
    return slot->index;
  }
  std::string reasons;
  for (const auto& slot : slots_) {
    reasons += fmt::format("; {}: {}", slot->use.name,
                           slot->use.unusable.empty() ? "not for these devices" : slot->use.unusable);
  }
  const std::string text =
      fmt::format("no channel that both ends configured can carry a buffer from {} to {}{}",
                  to_string(source), to_string(target), reasons);
  const auto worth_a_new_pipe = [&](const Slot* slot) {
    return slot->unlucky && slot->factory.carries(source.type, target.type);
  };
  if (std::ranges::any_of(preferred_, worth_a_new_pipe)) owner_.on_channel_failed(PeerLost(text));
  throw InvalidArgument(fmt::format("cannot send to {}: {}", owner_.label(), text));
}

ChannelSet::Slot* ChannelSet::stand_in(const Slot& slot, DeviceType source, DeviceType target,
                                       std::size_t bytes) const {
  const ChannelFactory::Deference deference = slot.factory.defers_to();
  if (bytes >= deference.bytes) return nullptr;
  const auto found = std::ranges::find_if(preferred_, [&](const Slot* other) {
    return other->use.name == deference.channel && other->use.unusable.empty() &&
           other->factory.carries(source, target);
  });
  return found == preferred_.end() ? nullptr : *found;
}

void ChannelSet::log_fallbacks(const Slot& chosen) {
  for (Slot* slot : preferred_) {
    if (slot == &chosen) return;
    if (slot->use.unusable.empty() || std::exchange(slot->logged, true)) continue;
    context_.log_once(LogLevel::kWarning, slot->use.name + slot->use.unusable,
                      fmt::format("channel {} is unusable towards {}, so {} takes over: {}", slot->use.name,
                                  owner_.label(), chosen.use.name, slot->use.unusable));
  }
}

ChannelSet::Slot& ChannelSet::at(std::uint16_t slot) const {
  if (slot >= slots_.size()) throw InvalidMessage("a frame names a channel that was not agreed");
  return *slots_[slot];
}

void ChannelSet::send(std::uint16_t slot, TransferId id, Ranges source, Completion done) {
  at(slot).use.bytes_sent += total_size(source);
  at(slot).channel->send(id, source, std::move(done));
}

void ChannelSet::revoke(std::uint16_t slot, TransferId id) { at(slot).channel->revoke(id); }

void ChannelSet::check_receiving(std::uint16_t slot, Device source, Device target) const {
  if (!at(slot).can_receive() || !at(slot).factory.carries(source.type, target.type)) {
    throw InvalidMessage("a transfer uses a channel that cannot carry it");
  }
}

void ChannelSet::recv(std::uint16_t slot, TransferId id, Ranges target, Completion done) {
  at(slot).use.bytes_received += total_size(target);
  at(slot).channel->recv(id, target, std::move(done));
}

void ChannelSet::discard(std::uint16_t slot, TransferId id) { at(slot).channel->discard(id); }

void ChannelSet::on_frame(const FrameHeader& header, Bytes body) {
  at(header.slot).on_frame(header.type, body);
}

void ChannelSet::describe(PipeInfo& info) const {
  for (const auto& slot : slots_) info.channels.push_back(slot->use);
  for (const DeviceType source : {DeviceType::kCpu, DeviceType::kCuda}) {
    for (const DeviceType target : {DeviceType::kCpu, DeviceType::kCuda}) {
      describe_routes(source, target, info.routes);
    }
  }
}

void ChannelSet::describe_routes(DeviceType source, DeviceType target, std::vector<Route>& routes) const {
  Route route{source, target, 0, {}};
  const Slot* best = nullptr;
  for (const Slot* slot : preferred_) {
    if (!slot->factory.carries(source, target) || !slot->use.unusable.empty()) continue;
    route.channels.push_back(slot->use.name);
    if (best == nullptr) best = slot;
  }
  if (best == nullptr) return;
  if (const Slot* quicker = stand_in(*best, source, target, 0)) {
    std::vector<std::string>& small = routes.emplace_back(route).channels;
    std::erase(small, quicker->use.name);
    small.insert(small.begin(), quicker->use.name);
    route.min_bytes = best->factory.defers_to().bytes;
  }
  routes.push_back(std::move(route));
}

}  // namespace tensorway::detail
