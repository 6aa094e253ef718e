#pragma once

#include "tensorway/weights/catalog.h"
#include "tensorway/weights/chunk_store.h"

namespace tensorway::weights {

/// A subscriber fetches from so many ranks at once.
inline constexpr std::size_t kMaxFetchThreads = 8;

/// Gets a subscriber's selection from one rank: by pinning its shared memory, or chunk by chunk from the rank
/// or a relay. One thread at a time may use it. For each version: `request`, `acquire`, `replace_pin`,
/// `fetch` unless it is pinned, `commit`, and `unpin`; after any failure, `abandon`.
///
/// It throws `PeerLost` if the rank cannot be reached, and `Cancelled` if the rank has dropped the version.
class RankFetcher {
 public:
  RankFetcher(Context& context, std::uint32_t index, Rank rank, ChunkStore& store, Traffic& traffic)
      : context_(context), index_(index), rank_(std::move(rank)), store_(store), traffic_(traffic) {}

  /// Asks for a lease, without waiting, so that all ranks can answer at once.
  void request(Version version);
  /// Waits for the lease. If the rank is on this host, it pins the snapshot, or says in `warning` why not.
  void acquire(const StopCheck& check, std::string& warning);
  /// Lets go of the last version's snapshot, and takes the one that `acquire` has pinned, if any.
  void replace_pin();
  [[nodiscard]] bool pinned() const { return pinned_ != nullptr; }

  /// `self` says how this subscriber relays, and `window` for how many chunks it may wait at once.
  void fetch(Select self, std::size_t window, const StopCheck& check);

  [[nodiscard]] std::size_t chunk_count() const { return store_.selection(index_).size(); }
  /// Copies a chunk from the pinned snapshot or from staging to the targets. Any thread may call it.
  void commit(std::uint32_t chunk, std::span<const Array> targets) const;

  void unpin();
  /// Undoes `acquire`, and ends the requests under way. The chunks that have arrived stay, and so does a
  /// connection with no request under way: while a new one is dialled, a fast trainer drops the next version.
  void abandon();
  /// Unmaps the snapshots that are not pinned.
  void unmap() { mapped_.clear(); }

 private:
  [[nodiscard]] bool may_share_memory();
  void pin(const Acquired& lease);
  void fetch_from_relay(const Source& source, const StopCheck& check);
  void fetch_missing(Connection& source, std::uint64_t store, const std::function<Message()>& receive,
                     const StopCheck& check);
  Message receive_from_rank(const StopCheck& check);
  Message receive_from_relay(const StopCheck& check);

  Context& context_;
  const std::uint32_t index_;
  const Rank rank_;
  ChunkStore& store_;
  Traffic& traffic_;

  Version version_ = 0;
  /// The last version that was fetched in full.
  Version base_ = 0;
  std::size_t window_ = 0;
  bool leased_ = false;
  /// Whether `connection_` may still bring answers, so that it cannot serve another version.
  bool busy_ = false;
  std::optional<Connection> connection_;
  /// Whether `connection_` has had the selection.
  bool selected_ = false;
  std::optional<Connection> relay_;
  std::string relay_url_;
  /// By id. They stay mapped between versions, since mapping costs more than the copy.
  std::map<std::uint64_t, std::shared_ptr<SharedMemory>> mapped_;
  std::shared_ptr<SharedMemory> pinned_;
  /// From `acquire` until `replace_pin`.
  std::shared_ptr<SharedMemory> next_pinned_;
};

}  // namespace tensorway::weights
