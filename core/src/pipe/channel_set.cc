#include "pipe/channel_set.h"

#include <fmt/format.h>

#include <algorithm>

namespace tensorway::detail {

using Usability = ChannelSlot::Usability;

void ChannelSet::start() {
  for (const std::string& name : pipe_.negotiated.channels) {
    const auto index = static_cast<std::uint16_t>(latest_.size());
    slots_[index] =
        std::make_shared<ChannelSlot>(pipe_, *this, index, pipe_.context->registry().channel(name));
    latest_.push_back(slots_[index].get());
  }
  for (const std::string& name : pipe_.config.channels) {
    for (ChannelSlot* slot : latest_) {
      if (slot->name == name && !slot->ruled_out()) preferred_.push_back(slot);
    }
  }
}

void ChannelSet::abort(const Error& reason) {
  for (auto& [id, send] : std::exchange(unrouted_, {})) fail(id, send, reason);
  for (const auto& [index, slot] : slots_) slot->abort(reason);
}

void ChannelSet::release() {
  for (const auto& [index, slot] : slots_) pipe_.engine.dispose(std::move(slot->channel));
}

void ChannelSet::send(TransferId id, Ranges source, Completion done) {
  // No retry while transfers wait for a channel, or they might never get past one that keeps failing.
  for (const ChannelSlot* slot : preferred_) {
    if (unrouted_.empty() && slot->retry_at && Clock::now() >= *slot->retry_at) retry(*slot);
  }
  Send send{source, std::move(done)};
  if (!try_start(id, send)) unrouted_.emplace(id, std::move(send));
}

TransferId ChannelSet::send_inner(std::uint16_t outer_slot, Bytes note, Ranges source, Completion done) {
  const TransferId id = next_inner_id_++;
  Send send{source, std::move(done), outer_slot, {note.begin(), note.end()}};
  const bool others_wait = unrouted_.lower_bound(kFirstInnerId) != unrouted_.end();
  if (others_wait || !try_start(id, send)) unrouted_.emplace(id, std::move(send));
  return id;
}

void ChannelSet::revoke(TransferId id) {
  if (const auto node = unrouted_.extract(id); !node.empty()) return fail(id, node.mapped(), revoked());
  for (ChannelSlot* slot : latest_) slot->revoke(id);
}

void ChannelSet::cancel(TransferId id, const Error& reason) {
  const std::string_view text = reason.kind() == ErrorKind::kTimedOut ? "" : reason.what();
  if (!pipe_.closed) pipe_.link.send(FrameType::kCancel, 0, WireWriter().put(id).put_text(text).bytes());
}

void ChannelSet::route() {
  for (auto next = unrouted_.begin(); next != unrouted_.end();) {
    const bool started = try_start(next->first, next->second);
    if (!started && next->first >= kFirstInnerId) return;
    next = started ? unrouted_.erase(next) : std::next(next);
  }
}

bool ChannelSet::try_start(TransferId id, Send& send) {
  const bool inner = id >= kFirstInnerId;
  const Range devices = inner ? Range() : send.source.front();
  ChannelSlot* slot = nullptr;
  const Failure no_route = attempt(ErrorKind::kInvalidArgument, [&] {
    slot = choose(devices.device, devices.peer_device, total_size(send.source));
  });
  if (no_route) fail(id, send, *no_route);
  if (slot == nullptr) return no_route.has_value();
  slot->send(id, send.source, std::move(send.done));
  if (inner) {
    pipe_.link.send(FrameType::kInner, send.outer_slot,
                    WireWriter().put(InnerTransfer{id, slot->index}).append(send.note).bytes());
  } else {
    pipe_.link.send(FrameType::kStart, slot->index, bytes_of(id));
  }
  return true;
}

void ChannelSet::fail(TransferId id, Send& send, const Error& reason) {
  if (id < kFirstInnerId) cancel(id, reason);
  pipe_.completions->push([done = std::move(send.done), reason] { done(reason); });
}

ChannelSlot* ChannelSet::choose(Device source, Device target, std::size_t bytes) {
  for (ChannelSlot* slot : preferred_) {
    if (!slot->factory.carries(source.type, target.type) || slot->ruled_out()) continue;
    // The channel for smaller transfers first, so that those do not open the one for large transfers.
    for (ChannelSlot* candidate : {deferred_to(*slot, source.type, target.type, bytes), slot}) {
      const Usability usability =
          candidate != nullptr ? candidate->try_use(source, target) : Usability::kUnusable;
      if (usability == Usability::kUnusable) continue;
      if (usability == Usability::kUnknown) return nullptr;
      log_fallbacks(*slot, source, target);
      return candidate;
    }
  }
  report_no_route(source, target);
  return nullptr;
}

ChannelSlot* ChannelSet::deferred_to(const ChannelSlot& slot, DeviceType source, DeviceType target,
                                     std::size_t bytes) const {
  const ChannelFactory::Deference deference = slot.factory.defers_to();
  if (bytes >= deference.bytes) return nullptr;
  const auto found = std::ranges::find_if(preferred_, [&](const ChannelSlot* other) {
    return other->name == deference.channel && !other->ruled_out() && other->factory.carries(source, target);
  });
  return found == preferred_.end() ? nullptr : *found;
}

// Throws `Overloaded` if an end is out of descriptors, and `InvalidArgument` if the configuration is at
// fault. If a new pipe might fare better, it has this one end instead, which fails the transfer.
void ChannelSet::report_no_route(Device source, Device target) {
  std::string text = fmt::format("no channel that both ends configured can carry a buffer from {} to {}",
                                 to_string(source), to_string(target));
  bool transient = false;
  bool will_retry = false;
  for (ChannelSlot* slot : latest_) {
    const ChannelSlot::Obstacle* obstacle = slot->obstacle(source, target);
    text +=
        fmt::format("; {}: {}", slot->name, obstacle != nullptr ? obstacle->reason : "not for these devices");
    transient |= obstacle != nullptr && obstacle->transient;
    if (obstacle == nullptr || !slot->retry_at || slot->index + latest_.size() > UINT16_MAX) continue;
    will_retry = true;
    // At the next send already, since no other channel can take over meanwhile.
    slot->retry_at = Clock::now();
  }
  if (will_retry) throw Overloaded(fmt::format("cannot send to {} now: {}", pipe_.label, text));
  if (!transient) throw InvalidArgument(fmt::format("cannot send to {}: {}", pipe_.label, text));
  pipe_.completions->push([this, text] { pipe_.fail(PeerLost(text)); });
}

void ChannelSet::log_fallbacks(const ChannelSlot& chosen, Device source, Device target) {
  for (ChannelSlot* slot : preferred_) {
    if (slot == &chosen) return;
    ChannelSlot::Obstacle* obstacle = slot->obstacle(source, target);
    if (obstacle == nullptr) continue;
    ++slot->metrics.fallbacks;
    if (std::exchange(obstacle->logged, true)) continue;
    const std::string devices =
        slot->ruled_out() ? "" : fmt::format(" from {} to {}", to_string(source), to_string(target));
    pipe_.context->log_once(LogLevel::kWarning, slot->name + obstacle->reason,
                            fmt::format("channel {} is unusable{} towards {}, so {} takes over: {}",
                                        slot->name, devices, pipe_.label, chosen.name, obstacle->reason));
  }
}

void ChannelSet::retry(const ChannelSlot& ended) {
  const std::size_t index = ended.index + latest_.size();
  if (index > UINT16_MAX) return;
  slots_[index] =
      std::make_shared<ChannelSlot>(pipe_, *this, static_cast<std::uint16_t>(index), ended.factory);
  ChannelSlot* const slot = latest_[index % latest_.size()] = slots_[index].get();
  slot->metrics = ended.metrics;
  std::ranges::replace(preferred_, &ended, slot);
}

ChannelSlot& ChannelSet::at(std::uint64_t slot) const {
  const auto found = slots_.find(slot);
  if (found == slots_.end()) throw InvalidMessage("a frame names a channel that was not agreed");
  return *found->second;
}

ChannelSlot& ChannelSet::receiving_slot(std::uint64_t slot, Device source, Device target) const {
  ChannelSlot& named = at(slot);
  if (!named.can_receive() || !named.factory.carries(source.type, target.type))
    throw InvalidMessage("a transfer uses a channel that cannot carry it");
  return named;
}

InnerTransfer ChannelSet::read_inner(WireReader& frame) {
  const auto transfer = frame.get<InnerTransfer>();
  if (transfer.id < next_incoming_inner_id_ || transfer.id >= 2 * kFirstInnerId)
    throw InvalidMessage("it starts an inner transfer out of turn");
  next_incoming_inner_id_ = transfer.id + 1;
  return {transfer.id, receiving_slot(transfer.channel, {}, {}).index};
}

void ChannelSet::on_frame(const FrameHeader& header, Bytes body) {
  if (header.type == FrameType::kChannelOpen) {
    const ChannelSlot& latest = *latest_[header.slot % latest_.size()];
    if (latest.ended() && header.slot == latest.index + latest_.size()) retry(latest);
  }
  at(header.slot).on_frame(header.type, body);
}

void ChannelSet::describe(PipeInfo& info) const {
  for (const ChannelSlot* slot : latest_) info.channels.push_back(slot->describe());
  for (const DeviceType source : {DeviceType::kCpu, DeviceType::kCuda}) {
    for (const DeviceType target : {DeviceType::kCpu, DeviceType::kCuda})
      describe_routes(source, target, info.routes);
  }
}

void ChannelSet::describe(PeerMetrics& metrics) const {
  for (const ChannelSlot* slot : latest_) metrics.channels[slot->name] = slot->metrics;
}

void ChannelSet::describe_routes(DeviceType source, DeviceType target, std::vector<Route>& routes) const {
  Route route{source, target, 0, {}};
  const ChannelSlot* best = nullptr;
  for (const ChannelSlot* slot : preferred_) {
    if (!slot->factory.carries(source, target) || slot->ruled_out()) continue;
    route.channels.push_back(slot->name);
    if (best == nullptr) best = slot;
  }
  if (best == nullptr) return;
  if (const ChannelSlot* for_small = deferred_to(*best, source, target, 0)) {
    std::vector<std::string>& names = routes.emplace_back(route).channels;
    std::erase(names, for_small->name);
    names.insert(names.begin(), for_small->name);
    route.min_bytes = best->factory.defers_to().bytes;
  }
  routes.push_back(std::move(route));
}

}  // namespace tensorway::detail
