#include "tensorway/weights/snapshot_server.h"

#include "tensorway/weights/checksum.h"
#include "tensorway/weights/delta.h"

namespace tensorway::weights {

void SnapshotServer::handle(const Peer& peer, const Message& message) {
  switch (message.kind) {
    case Kind::kAcquire:
      return acquire(peer, message.as<Acquire>());
    case Kind::kSelect:
      return select(peer, message.as<Select>(), message.body.bytes());
    case Kind::kLocate:
      return locate(peer, message.as<Locate>());
    case Kind::kRelease:
      return release(peer);
    case Kind::kFetch:
      return fetch(peer, message.as<Fetch>());
    default:
      throw InvalidArgument("the URL leads to a publisher, but not to that of rank 0");
  }
}

void SnapshotServer::forget(const Peer& peer) {
  const std::lock_guard lock(mutex_);
  const auto found = sessions_.find(peer);
  if (found == sessions_.end()) return;
  const Session& session = found->second;
  store_.end_lease(session.lease);
  if (session.group) {
    session.group->tree.remove(session.id);
    session.group->relays.erase(session.id);
  }
  sessions_.erase(found);
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
}

void SnapshotServer::acquire(const Peer& peer, const Acquire& request) {
  const std::lock_guard lock(mutex_);
  Session& session = sessions_[peer];
  store_.end_lease(std::exchange(session.lease, 0));
  const std::optional<Acquired> lease =
      request.rank_id == rank_id_ ? store_.lease(request.version) : std::nullopt;
  if (!lease) return peer->send(Gone{});
  session.lease = request.version;
  peer->send(*lease);
}

void SnapshotServer::select(const Peer& peer, const Select& request, Bytes selection) {
  auto parsed = std::make_shared<Group>(
      Group{parse_selection(selection, store_.snapshot_bytes()), RelayTree(rank_id_)});
  const std::lock_guard lock(mutex_);
  Session& session = sessions_[peer];
  if (session.group) throw InvalidMessage("a subscriber selects twice");
  std::weak_ptr<Group>& group = groups_[std::string(chars_of(selection))];
  session.group = group.lock();
  if (!session.group) group = session.group = std::move(parsed);
  session.group->tree.add(session.id, request.host, request.reach);
  session.group->relays[session.id] = request.relay;
}

void SnapshotServer::locate(const Peer& peer, const Locate& request) {
  const Version base = store_.read(request.base).data != nullptr ? request.base : 0;
  const std::lock_guard lock(mutex_);
  Session& session = sessions_[peer];
  if (!session.group || session.lease == 0)
    throw InvalidMessage("a subscriber asks for a source out of turn");
  session.located = true;
  const std::optional<RelayTree::Id> relay = session.group->tree.assign(session.id, session.lease, base);
  peer->send(relay ? session.group->relays.at(*relay) : Source{});
}

void SnapshotServer::release(const Peer& peer) {
  const std::lock_guard lock(mutex_);
  Session& session = sessions_[peer];
  store_.end_lease(std::exchange(session.lease, 0));
  if (std::exchange(session.located, false)) session.group->tree.finish(session.id);
}

Buffer SnapshotServer::pack(const Chunk& chunk, const std::byte* snapshot) {
  Buffer packed = allocate_body(context_, chunk.packed_bytes());
  pack_from_snapshot(chunk, snapshot, packed.bytes().data(), context_.registry());
  return packed;
}

Buffer SnapshotServer::view_or_pack(const Chunk& chunk, std::byte* snapshot) {
  return chunk.is_packed_in_snapshot() ? Buffer{snapshot + chunk.slices[0].position, chunk.packed_bytes()}
                                       : pack(chunk, snapshot);
}

void SnapshotServer::fetch(const Peer& peer, const Fetch& request) {
  std::shared_ptr<Group> group;
  {
    const std::lock_guard lock(mutex_);
    group = sessions_[peer].group;
  }
  if (!group || request.chunk >= group->selection.size())
    throw InvalidMessage("a subscriber asks for a chunk that it has not selected");
  const Chunk& chunk = group->selection[request.chunk];
  const SnapshotStore::Reader snapshot = store_.read(request.version);
  if (snapshot.data == nullptr) return peer->send(Gone{});
  Buffer packed = view_or_pack(chunk, snapshot.data);
  Buffer body;
  Version base = 0;
  if (const auto older = store_.read(request.base < request.version ? request.base : 0);
      older.data != nullptr) {
    // Applying a longer delta would cost more than its bytes save.
    body = allocate_body(context_, packed.size / 2);
    const std::optional<std::size_t> size =
        encode_delta(view_or_pack(chunk, older.data).bytes(), packed.bytes(), body.bytes());
    body.size = size.value_or(0);
    if (size) base = request.base;
  }
  if (base == 0) {
    // The pipe gets a copy, so a subscriber that stalls keeps no snapshot from being reused.
    if (!packed.owner) packed = pack(chunk, snapshot.data);
    body = packed;
  }
  bytes_sent += static_cast<std::int64_t>(body.size);
  bytes_saved += static_cast<std::int64_t>(packed.size - body.size);
  peer->send(Payload{request.chunk, base, checksum(packed.bytes())}, body);
}

}  // namespace tensorway::weights
