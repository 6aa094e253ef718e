#include "tensorway/weights/chunk_store.h"

#include <algorithm>

#include "tensorway/weights/checksum.h"
#include "tensorway/weights/delta.h"

namespace tensorway::weights {

ChunkStore::ChunkStore(Context& context, Targets targets, std::vector<Selection> by_rank, bool in_place,
                       Traffic& traffic)
    : context_(context),
      targets_(std::move(targets)),
      in_place_(in_place),
      can_relay_(
          !in_place ||
          std::ranges::all_of(*targets_, [](const Array& target) { return target.memory.device.is_cpu(); })),
      traffic_(traffic) {
  const std::size_t min_cache_bytes = std::size_t{in_place ? 4U : 8U} << 20;
  std::size_t staging_bytes = 0;
  for (Selection& selection : by_rank) {
    for (const Chunk& chunk : selection) staging_bytes += in_place ? 0 : chunk.packed_bytes();
    std::vector<Entry> entries(selection.size());
    ranks_.push_back({std::move(selection), std::move(entries)});
  }
  // A sixteenth holds all deltas of a step that changes 3% of bfloat16 weights.
  max_cached_bytes_ = can_relay_ ? std::max(min_cache_bytes, staging_bytes / 16) : 0;
}

std::uint64_t ChunkStore::id(std::uint32_t rank) const {
  const std::lock_guard lock(mutex_);
  return ranks_[rank].id;
}

Version ChunkStore::version_of(std::uint32_t rank, std::uint32_t chunk) const {
  const std::lock_guard lock(mutex_);
  return ranks_[rank].entries[chunk].version;
}

void ChunkStore::expect(std::uint32_t rank, Version version) {
  const std::lock_guard lock(mutex_);
  ranks_[rank].expected = version;
  for (const auto& [chunk, request] : std::exchange(ranks_[rank].waiting, {})) request.first->send(Gone{});
}

void ChunkStore::abandon(std::uint32_t rank) {
  expect(rank, 0);
  const std::lock_guard lock(mutex_);
  ranks_[rank].id = random_id();
}

Buffer ChunkStore::writable_base(const Chunk& chunk, Buffer packed) const {
  if (!in_place_ && packed.owner.use_count() == 1) {
    // Dropping a copy acquires the count, which orders the writes to come after the last reader's reads.
    static_cast<void>(std::shared_ptr(packed.owner));
    return packed;
  }
  Buffer copy = allocate_body(context_, chunk.packed_bytes());
  if (packed.size > 0) {
    std::memcpy(copy.data, packed.data, copy.size);
  } else {
    copy_from_arrays(chunk, Form::kPacked, copy.bytes().data(), *targets_, context_.registry());
  }
  return copy;
}

bool ChunkStore::accept(std::uint32_t rank, const Payload& payload, Buffer body) {
  RankChunks& chunks = ranks_[rank];
  const Chunk& chunk = chunks.selection[payload.chunk];
  Entry& entry = chunks.entries[payload.chunk];
  const std::size_t size = chunk.packed_bytes();
  Entry old;
  {
    const std::lock_guard lock(mutex_);
    if (payload.base == 0 ? body.size != size : payload.base != entry.version || body.size > size)
      throw InvalidMessage("a source sends another chunk than was asked for");
    old = std::exchange(entry, {});
  }
  traffic_.bytes_received += static_cast<std::int64_t>(body.size);
  const Buffer packed = payload.base == 0 ? body : writable_base(chunk, std::move(old.packed));
  if (payload.base != 0) apply_delta(body.bytes(), packed.bytes());
  if (checksum(packed.bytes()) != payload.checksum) {
    if (payload.base != 0) return false;
    throw InvalidMessage("a chunk of weights does not match its checksum");
  }
  traffic_.bytes_saved += static_cast<std::int64_t>(size - body.size);
  if (in_place_) copy_to_arrays(chunk, Form::kPacked, packed.bytes().data(), *targets_, context_.registry());

  std::vector<std::pair<Peer, Fetch>> waiting;
  {
    const std::lock_guard lock(mutex_);
    entry = {chunks.expected, payload.checksum, in_place_ && payload.base != 0 ? Buffer() : packed,
             payload.base, payload.base != 0 ? std::move(body) : Buffer()};
    cache(entry);
    while (auto request = chunks.waiting.extract(payload.chunk))
      waiting.push_back(std::move(request.mapped()));
  }
  for (const auto& [peer, request] : waiting) serve(peer, request);
  return true;
}

void ChunkStore::cache(Entry& entry) {
  // A record also counts for itself, or empty deltas would pile up.
  const std::size_t bytes = sizeof(Cached) + entry.delta.size + (in_place_ ? entry.packed.size : 0);
  if (entry.base == 0 && !in_place_) return;
  cached_.push_back({&entry, entry.version, bytes});
  for (cached_bytes_ += bytes; cached_bytes_ > max_cached_bytes_; cached_.pop_front()) {
    const Cached& oldest = cached_.front();
    cached_bytes_ -= oldest.bytes;
    if (oldest.entry->version != oldest.version) continue;
    oldest.entry->base = 0;
    oldest.entry->delta = {};
    if (in_place_) oldest.entry->packed = {};
  }
}

void ChunkStore::commit(std::uint32_t rank, std::uint32_t chunk) const {
  if (in_place_) return;
  // Only `accept` changes a staging buffer, so no lock is needed.
  const RankChunks& chunks = ranks_[rank];
  copy_to_arrays(chunks.selection[chunk], Form::kPacked, chunks.entries[chunk].packed.bytes().data(),
                 *targets_, context_.registry());
}

void ChunkStore::serve(const Peer& peer, const Fetch& request) {
  if (request.rank >= ranks_.size()) return peer->send(Gone{});
  RankChunks& chunks = ranks_[request.rank];
  Entry entry;
  {
    const std::lock_guard lock(mutex_);
    if (request.store != chunks.id) return peer->send(Gone{});
    if (!can_relay_ || request.chunk >= chunks.entries.size() || request.version <= 0)
      throw InvalidMessage("a subscriber asks for a chunk that its relay never has");
    entry = chunks.entries[request.chunk];
    if (entry.version != request.version) {
      if (chunks.expected != request.version) return peer->send(Gone{});
      chunks.waiting.emplace(request.chunk, std::pair(peer, request));
      return;
    }
  }
  const bool sends_delta = entry.base != 0 && entry.base == request.base;
  Buffer body = sends_delta ? entry.delta : entry.packed;
  if (!sends_delta && body.size == 0) {
    // The user, or the next update, may be writing to the targets. The checksum tells.
    body = writable_base(chunks.selection[request.chunk], {});
    if (checksum(body.bytes()) != entry.checksum) return peer->send(Gone{});
  }
  traffic_.bytes_relayed += static_cast<std::int64_t>(body.size);
  peer->send(Payload{request.chunk, sends_delta ? entry.base : 0, entry.checksum}, body);
}

}  // namespace tensorway::weights
