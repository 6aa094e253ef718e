#include "pipe/channel_set.h"

#include <fmt/format.h>

#include <algorithm>

#include "pipe/channel_slot.h"
#include "pipe/inner_traffic.h"

namespace tensorway::detail {

ChannelSet::ChannelSet(ContextCore& context, const Terms& terms, FrameLink& link, Owner& owner)
    : context_(context),
      terms_(terms),
      link_(link),
      owner_(owner),
      completions_(std::make_shared<CompletionQueue>(context.engine())),
      inner_(std::make_unique<InnerTraffic>(*this, link, *completions_)) {}

ChannelSet::~ChannelSet() = default;

void ChannelSet::start() {
  for (const std::string& name : terms_.channels) {
    const auto index = static_cast<std::uint16_t>(latest_.size());
    slots_[index] = std::make_shared<Slot>(*this, index, context_.registry().channel(name));
    latest_.push_back(slots_[index].get());
  }
  for (const std::string& name : context_.config().channels) {
    for (Slot* slot : latest_) {
      if (slot->use.name == name && !slot->ruled_out()) preferred_.push_back(slot);
    }
  }
  started_ = true;
}

void ChannelSet::abort(const Error& reason) {
  inner_->abort(reason);
  for (const auto& [index, slot] : slots_) slot->abort(reason);
}

void ChannelSet::release() {
  for (const auto& [index, slot] : slots_) context_.engine().dispose(std::move(slot->channel));
}

void ChannelSet::routes_changed() {
  inner_->route();
  owner_.on_routes_changed();
}

std::optional<std::uint16_t> ChannelSet::choose(Device source, Device target, std::size_t bytes) {
  if (!started_) return std::nullopt;
  for (Slot* slot : preferred_) {
    if (!slot->factory.carries(source.type, target.type)) continue;
    const Slot::Answer answer = slot->ask(source, target);
    if (answer == Slot::Answer::kNo) continue;
    if (answer == Slot::Answer::kNotYet) return std::nullopt;
    log_fallbacks(*slot, source, target);
    if (Slot* quicker = stand_in(*slot, source.type, target.type, bytes)) {
      const Slot::Answer other = quicker->ask(source, target);
      if (other != Slot::Answer::kNo)
        return other == Slot::Answer::kYes ? std::optional(quicker->index) : std::nullopt;
    }
    return slot->index;
  }
  no_route(source, target);
  return std::nullopt;
}

void ChannelSet::retry_starved() {
  for (const Slot* slot : preferred_) {
    if (slot->retry_at && Clock::now() >= *slot->retry_at) successor_of(*slot);
  }
}

ChannelSet::Slot* ChannelSet::successor_of(const Slot& ended) {
  const std::size_t next = ended.index + latest_.size();
  if (next > UINT16_MAX) return nullptr;
  const auto index = static_cast<std::uint16_t>(next);
  Slot* const slot = (slots_[index] = std::make_shared<Slot>(*this, index, ended.factory)).get();
  slot->meter = ended.meter;
  std::ranges::replace(preferred_, &ended, slot);
  return latest_[index % latest_.size()] = slot;
}

void ChannelSet::no_route(Device source, Device target) {
  std::string text = fmt::format("no channel that both ends configured can carry a buffer from {} to {}",
                                 to_string(source), to_string(target));
  bool worth_a_new_pipe = false;
  bool starved = false;
  for (Slot* slot : latest_) {
    const Slot::Obstacle* obstacle =
        slot->factory.carries(source.type, target.type) ? slot->obstacle(source, target) : nullptr;
    text += fmt::format("; {}: {}", slot->use.name,
                        obstacle != nullptr ? obstacle->reason : "not for these devices");
    worth_a_new_pipe |= obstacle != nullptr && obstacle->unlucky;
    if (obstacle == nullptr || !slot->retry_at || slot->index + latest_.size() > UINT16_MAX) continue;
    starved = true;
    // No other channel stands in for it meanwhile.
    slot->retry_at = Clock::now();
  }
  if (starved) throw Overloaded(fmt::format("cannot send to {} now: {}", owner_.label(), text));
  if (worth_a_new_pipe) return completions_->push([this, text] { owner_.on_channel_failed(PeerLost(text)); });
  throw InvalidArgument(fmt::format("cannot send to {}: {}", owner_.label(), text));
}

ChannelSet::Slot* ChannelSet::stand_in(const Slot& slot, DeviceType source, DeviceType target,
                                       std::size_t bytes) const {
  const ChannelFactory::Deference deference = slot.factory.defers_to();
  if (bytes >= deference.bytes) return nullptr;
  const auto found = std::ranges::find_if(preferred_, [&](const Slot* other) {
    return other->use.name == deference.channel && !other->ruled_out() &&
           other->factory.carries(source, target);
  });
  return found == preferred_.end() ? nullptr : *found;
}

void ChannelSet::log_fallbacks(const Slot& chosen, Device source, Device target) {
  for (Slot* slot : preferred_) {
    if (slot == &chosen) return;
    if (!slot->factory.carries(source.type, target.type)) continue;
    Slot::Obstacle* obstacle = slot->obstacle(source, target);
    if (obstacle == nullptr) continue;
    ++slot->meter.fallbacks;
    if (std::exchange(obstacle->logged, true)) continue;
    const std::string devices =
        slot->ruled_out() ? "" : fmt::format(" from {} to {}", to_string(source), to_string(target));
    context_.log_once(LogLevel::kWarning, slot->use.name + obstacle->reason,
                      fmt::format("channel {} is unusable{} towards {}, so {} takes over: {}", slot->use.name,
                                  devices, owner_.label(), chosen.use.name, obstacle->reason));
  }
}

ChannelSet::Slot& ChannelSet::at(std::uint16_t slot) const {
  const auto found = slots_.find(slot);
  if (found == slots_.end()) throw InvalidMessage("a frame names a channel that was not agreed");
  return *found->second;
}

void ChannelSet::send(std::uint16_t slot, TransferId id, Ranges source, Completion done) {
  at(slot).send(id, source, std::move(done));
}

void ChannelSet::revoke(std::uint16_t slot, TransferId id) { at(slot).revoke(id); }

void ChannelSet::check_receiving(std::uint16_t slot, Device source, Device target) const {
  if (!at(slot).can_receive() || !at(slot).factory.carries(source.type, target.type)) {
    throw InvalidMessage("a transfer uses a channel that cannot carry it");
  }
}

void ChannelSet::recv(std::uint16_t slot, TransferId id, Ranges target, Completion done) {
  at(slot).recv(id, target, std::move(done));
}

void ChannelSet::discard(std::uint16_t slot, TransferId id) { at(slot).discard(id); }

bool ChannelSet::stop_receiving(std::uint16_t slot, TransferId id) { return at(slot).stop_receiving(id); }

void ChannelSet::on_frame(const FrameHeader& header, Bytes body) {
  if (header.type == FrameType::kChannelOpen) {
    const Slot& latest = *latest_[header.slot % latest_.size()];
    if (latest.ended() && header.slot == latest.index + latest_.size()) successor_of(latest);
  }
  at(header.slot).on_frame(header.type, body);
}

void ChannelSet::describe(PipeInfo& info) const {
  for (const Slot* slot : latest_) info.channels.push_back(slot->describe());
  for (const DeviceType source : {DeviceType::kCpu, DeviceType::kCuda}) {
    for (const DeviceType target : {DeviceType::kCpu, DeviceType::kCuda}) {
      describe_routes(source, target, info.routes);
    }
  }
}

void ChannelSet::describe(PeerMetrics& metrics) const {
  for (const Slot* slot : latest_) {
    ChannelMetrics& channel = metrics.channels[slot->use.name] = slot->meter;
    channel.bytes_sent = slot->use.bytes_sent;
    channel.bytes_received = slot->use.bytes_received;
  }
}

void ChannelSet::describe_routes(DeviceType source, DeviceType target, std::vector<Route>& routes) const {
  Route route{source, target, 0, {}};
  const Slot* best = nullptr;
  for (const Slot* slot : preferred_) {
    if (!slot->factory.carries(source, target) || slot->ruled_out()) continue;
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
