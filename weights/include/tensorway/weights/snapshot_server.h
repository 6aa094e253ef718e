#pragma once

#include <atomic>

#include "tensorway/weights/chunk.h"
#include "tensorway/weights/server.h"
#include "tensorway/weights/snapshot_store.h"

namespace tensorway::weights {

/// How a rank serves subscribers: it leases versions, sends each subscriber to a source, and is the first
/// source itself. It slices, casts and compares when a chunk is asked for, so none of that delays `publish`.
/// The server's threads call it.
class SnapshotServer {
 public:
  SnapshotServer(Context& context, SnapshotStore& store, std::uint64_t rank_id)
      : context_(context), store_(store), rank_id_(rank_id) {}

  void handle(const Peer& peer, const Message& message);
  void forget(const Peer& peer);

  std::atomic<std::int64_t> bytes_sent = 0;
  /// By sending deltas in place of chunks.
  std::atomic<std::int64_t> bytes_saved = 0;

 private:
  /// The subscribers that have one selection.
  struct Group {
    Selection selection;
    RelayTree tree;
    std::map<RelayTree::Id, Source> relays{};
  };

  struct Session {
    RelayTree::Id id = random_id();
    Version lease = 0;
    /// Whether it has asked for a source of that version.
    bool located = false;
    std::shared_ptr<Group> group;
  };

  void acquire(const Peer& peer, const Acquire& request);
  void select(const Peer& peer, const Select& request, Bytes selection);
  void locate(const Peer& peer, const Locate& request);
  void release(const Peer& peer);
  void fetch(const Peer& peer, const Fetch& request);
  Buffer pack(const Chunk& chunk, const std::byte* snapshot);
  /// Has no owner if it is the snapshot's own bytes.
  Buffer view_or_pack(const Chunk& chunk, std::byte* snapshot);

  Context& context_;
  SnapshotStore& store_;
  const std::uint64_t rank_id_;

  std::mutex mutex_;
  std::map<Peer, Session> sessions_;
  /// By the selection's encoding.
  std::map<std::string, std::weak_ptr<Group>> groups_;
};

}  // namespace tensorway::weights
