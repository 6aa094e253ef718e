#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "tensorway/weights/chunk.h"
#include "tensorway/weights/server.h"

namespace tensorway::weights {

/// A subscriber's counters; docs/weights.md describes them.
struct Traffic {
  std::atomic<std::int64_t> bytes_received = 0;
  std::atomic<std::int64_t> bytes_from_relays = 0;
  std::atomic<std::int64_t> bytes_from_shared_memory = 0;
  std::atomic<std::int64_t> bytes_relayed = 0;
  std::atomic<std::int64_t> bytes_saved = 0;
  std::atomic<std::int64_t> retries = 0;
};

/// The chunks that a subscriber has fetched: the base for the next deltas, and what it relays. They lie in
/// staging buffers, or in place in the targets. Any thread may use it, but only one may fetch for each rank.
class ChunkStore {
 public:
  using Targets = std::shared_ptr<const std::vector<Array>>;

  ChunkStore(Context& context, Targets targets, std::vector<Selection> by_rank, bool in_place,
             Traffic& traffic);

  /// What a `Fetch` of this rank's chunks must name.
  [[nodiscard]] std::uint64_t id(std::uint32_t rank) const;
  [[nodiscard]] const Selection& selection(std::uint32_t rank) const { return ranks_[rank].selection; }
  [[nodiscard]] Version version_of(std::uint32_t rank, std::uint32_t chunk) const;
  /// Staging buffers and CPU targets can be read at any time, but a GPU is not used between updates.
  [[nodiscard]] bool can_relay() const { return can_relay_; }

  /// Says which version of a rank's chunks is on its way. Requests for that one wait for it.
  void expect(std::uint32_t rank, Version version);
  /// Turns away all who were sent here for this rank's chunks so far, by changing the id. Otherwise the next
  /// try could be sent to one of them, and each would wait for the other.
  void abandon(std::uint32_t rank);

  /// Takes a chunk of the expected version. Returns false if a delta has not led to the right checksum, as
  /// after the user has written to a target: the chunk then has no version. Throws `InvalidMessage`.
  bool accept(std::uint32_t rank, const Payload& payload, Buffer body);

  /// Copies a staged chunk to the targets.
  void commit(std::uint32_t rank, std::uint32_t chunk) const;

  /// Answers another subscriber, now or when the chunk has arrived.
  void serve(const Peer& peer, const Fetch& request);

 private:
  struct Entry {
    Version version = 0;
    std::uint64_t checksum = 0;
    /// The staging buffer. In place, a recent chunk that is kept for relaying.
    Buffer packed{};
    /// The delta from `base` that led here, while it is kept for relaying.
    Version base = 0;
    Buffer delta{};
  };

  struct RankChunks {
    Selection selection;
    std::vector<Entry> entries;
    std::uint64_t id = random_id();
    Version expected = 0;
    /// By chunk.
    std::multimap<std::uint32_t, std::pair<Peer, Fetch>> waiting{};
  };

  /// What is kept only for relaying.
  struct Cached {
    Entry* entry;
    Version version;
    std::size_t bytes;
  };

  /// The chunk as it is here, in a buffer that nobody else reads.
  Buffer writable_base(const Chunk& chunk, Buffer packed) const;
  /// Under the lock.
  void cache(Entry& entry);

  Context& context_;
  const Targets targets_;
  const bool in_place_;
  const bool can_relay_;
  Traffic& traffic_;

  mutable std::mutex mutex_;
  std::vector<RankChunks> ranks_;
  /// Oldest first.
  std::deque<Cached> cached_;
  std::size_t cached_bytes_ = 0;
  std::size_t max_cached_bytes_;
};

}  // namespace tensorway::weights
