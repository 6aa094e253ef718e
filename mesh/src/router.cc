#include "tensorway/mesh/router.h"

#include <algorithm>
#include <utility>

namespace tensorway::mesh {

void Router::add_host(std::uint32_t count) {
  while (count > 0) {
    const std::uint32_t taken = std::min(count, RankSet::kCapacity);
    hosts_.emplace(rank_count_, Host{taken});
    rank_count_ += taken;
    count -= taken;
  }
}

std::uint32_t Router::host_of(std::uint32_t rank) const {
  if (rank >= rank_count_) throw InvalidArgument("no host has rank " + std::to_string(rank));
  return std::prev(hosts_.upper_bound(rank))->first;
}

RanksByHost Router::ranks_by_host(const NDSlice& ranks) const {
  std::map<std::uint32_t, RankMask> masks;
  for (std::int64_t index = 0; index < ranks.size(); ++index) {
    const auto rank = static_cast<std::uint32_t>(ranks.at(index));
    const RankSet set{host_of(rank)};
    masks[set.host] |= set.bit_of(rank);
  }
  RanksByHost sets;
  for (const auto& [host, mask] : masks) sets.push_back({host, mask});
  return sets;
}

BatchId Router::route(StreamId stream, std::span<const RanksByHost* const> meshes, Actions& actions) {
  const BatchId id = ++last_batch_;
  InFlight& batch = in_flight_[id];
  for (std::size_t mesh = 0; mesh < meshes.size(); ++mesh) {
    batch.pending_hosts_of_mesh.push_back(meshes[mesh]->size());
    for (const auto& [host, mask] : *meshes[mesh]) {
      Delivery& delivery = batch.deliveries[host];
      delivery.pending |= mask;
      delivery.header.meshes.resize(meshes.size());
      delivery.header.meshes[mesh] = mask;
    }
  }
  batch.pending_hosts = batch.deliveries.size();

  for (auto& [first_rank, delivery] : batch.deliveries) {
    Host& host = hosts_.at(first_rank);
    HostStream& state = host.streams[stream];
    state.latest.resize(host.count);
    state.unanswered.insert(id);
    BatchHeader& header = delivery.header;
    header.batch = id;
    header.stream = stream;
    header.oldest_unanswered = *state.unanswered.begin();
    header.targets = {first_rank, delivery.pending & ~host.lost};
    for (RankMask rest = header.targets.mask; rest != 0; rest &= rest - 1)
      header.previous.push_back(std::exchange(state.latest[std::countr_zero(rest)], id));

    remove_pending(batch, delivery, host.lost, actions);
    delivery.relayed = batch.deliveries.size() > 1 && header.needs_relay() && !host.relay_given_up;
    if (delivery.relayed) {
      actions.sends.push_back(header);
    } else {
      send_directly(delivery, actions);
    }
  }
  erase_finished(actions);
  return id;
}

Router::Delivery* Router::find(BatchId batch, std::uint32_t host) {
  const auto found = in_flight_.find(batch);
  if (found == in_flight_.end()) return nullptr;
  const auto delivery = found->second.deliveries.find(host);
  return delivery == found->second.deliveries.end() ? nullptr : &delivery->second;
}

void Router::send_directly(Delivery& delivery, Actions& actions) {
  delivery.relayed = false;
  for (const std::uint32_t rank : RankSet{delivery.header.targets.host, delivery.pending}.ranks())
    actions.sends.push_back(delivery.header.for_rank(rank));
}

void Router::remove_pending(InFlight& batch, Delivery& delivery, RankMask ranks, Actions& actions) {
  ranks &= delivery.pending;
  if (ranks == 0) return;
  delivery.pending &= ~ranks;
  const BatchHeader& header = delivery.header;
  Host& host = hosts_.at(header.targets.host);
  for (std::size_t mesh = 0; mesh < header.meshes.size(); ++mesh) {
    const RankMask removed = header.meshes[mesh] & ranks;
    if (removed == 0) continue;
    if (const RankSet lost{header.targets.host, removed & host.lost}; lost.mask != 0)
      actions.losses.emplace_back(Part{header.batch, mesh}, lost.lowest());
    if ((header.meshes[mesh] & delivery.pending) == 0 && --batch.pending_hosts_of_mesh[mesh] == 0)
      actions.completed.push_back({header.batch, mesh});
  }
  if (delivery.pending != 0) return;
  host.streams.at(header.stream).unanswered.erase(header.batch);
  if (--batch.pending_hosts == 0) actions.finished.push_back(header.batch);
  const bool unexplained = !delivery.relay_error.empty() && (header.targets.mask & host.lost) == 0;
  if (unexplained && !std::exchange(host.relay_given_up, true)) {
    actions.warnings.push_back("rank " + std::to_string(header.targets.lowest()) +
                               " could not pass commands on to the other ranks of its host, so the "
                               "controller now sends them to each, which is slower: " +
                               delivery.relay_error);
  }
}

void Router::erase_finished(const Actions& actions) {
  for (const BatchId batch : actions.finished) in_flight_.erase(batch);
}

RankMask Router::on_answer(BatchId batch, RankSet ranks, Actions& actions) {
  Delivery* const delivery = find(batch, ranks.host);
  if (delivery == nullptr) return 0;
  const RankMask fresh = ranks.mask & delivery->pending;
  remove_pending(in_flight_.at(batch), *delivery, fresh, actions);
  erase_finished(actions);
  return fresh;
}

void Router::on_relay_failed(BatchId batch, std::uint32_t host, const std::string& reason, Actions& actions) {
  Delivery* const delivery = find(batch, host);
  if (delivery == nullptr || !delivery->relayed) return;
  delivery->relay_error = reason;
  send_directly(*delivery, actions);
}

void Router::resend(BatchId batch, RankSet rank, Actions& actions) {
  const Delivery* const delivery = find(batch, rank.host);
  if (delivery != nullptr && (delivery->pending & rank.mask) != 0)
    actions.sends.push_back(delivery->header.for_rank(rank.lowest()));
}

void Router::on_rank_lost(std::uint32_t rank, Actions& actions) {
  const RankSet set{host_of(rank)};
  const RankMask bit = set.bit_of(rank);
  Host& host = hosts_.at(set.host);
  if ((host.lost & bit) != 0) return;
  host.lost |= bit;
  for (auto& [id, batch] : in_flight_) {
    Delivery* const delivery = find(id, set.host);
    if (delivery == nullptr || (delivery->header.targets.mask & bit) == 0) continue;
    remove_pending(batch, *delivery, bit, actions);
    // Either the relay itself is lost, or it may hold back the others' answers while it waits for this rank.
    if (delivery->relayed) send_directly(*delivery, actions);
  }
  erase_finished(actions);
}

}  // namespace tensorway::mesh
