#include "tensorway/weights/snapshot_store.h"

#include <algorithm>

namespace tensorway::weights {

SnapshotStore::~SnapshotStore() {
  for (const auto& snapshot : snapshots_) snapshot->memory.discard();
}

void SnapshotStore::add(Version version, Version complete, const std::function<void(std::byte*)>& fill) {
  std::vector<std::shared_ptr<Snapshot>> dropped;
  std::shared_ptr<Snapshot> snapshot = claim(complete, dropped);
  for (const auto& old : std::exchange(dropped, {})) {
    const std::lock_guard no_readers(old->readers);
    old->memory.discard();
  }
  if (!snapshot) snapshot = std::make_shared<Snapshot>(snapshot_bytes_);
  {
    const std::lock_guard no_readers(snapshot->readers);
    fill(snapshot->memory.data());
  }
  snapshot->memory.set_version(snapshot->version = version);
  const std::lock_guard lock(mutex_);
  snapshots_.push_back(std::move(snapshot));
  count_ = std::ssize(snapshots_);
}

std::shared_ptr<SnapshotStore::Snapshot> SnapshotStore::claim(
    Version complete, std::vector<std::shared_ptr<Snapshot>>& dropped) {
  // Fresh memory costs several copies, so a third snapshot stays until it has been spare so many times.
  constexpr int kKeepSpareFor = 4;
  const std::lock_guard lock(mutex_);
  const auto take = [&](auto place) {
    std::shared_ptr<Snapshot> snapshot = *place;
    snapshots_.erase(place);
    return snapshot;
  };
  const auto is_unused = [&](const auto& snapshot) {
    return snapshot->version < complete && !leases_.contains(snapshot->version);
  };

  const auto reusable = std::ranges::find_if(
      snapshots_, [&](const auto& snapshot) { return is_unused(snapshot) && snapshot->memory.try_claim(); });
  if (reusable != snapshots_.end()) {
    std::shared_ptr<Snapshot> snapshot = take(reusable);
    const auto spare = std::ranges::find_if(snapshots_, is_unused);
    spare_for_ = spare == snapshots_.end() ? 0 : spare_for_ + 1;
    if (spare_for_ >= kKeepSpareFor) dropped.push_back(take(spare));
    return snapshot;
  }
  spare_for_ = 0;
  if (snapshots_.size() < kMaxSnapshots) return nullptr;

  // One has to go, and the lowest cost chooses it. The oldest lease and the oldest incomplete version are
  // spared, since otherwise a slow subscriber might never finish, or slow ranks never complete a version.
  const auto oldest_incomplete =
      std::ranges::find_if(snapshots_, [&](const auto& snapshot) { return snapshot->version > complete; });
  const auto victim =
      std::ranges::min_element(snapshots_, {}, [&](const auto& snapshot) -> std::pair<int, Version> {
        // It is only pinned, and its readers keep the memory by themselves.
        if (is_unused(snapshot)) return {0, 0};
        if (snapshot->version < complete) return {2, -snapshot->version};
        if (snapshot->version == complete || snapshot == *oldest_incomplete) return {3, 0};
        return {1, snapshot->version};
      });
  std::shared_ptr<Snapshot> snapshot = take(victim);
  if (snapshot->memory.try_claim()) return snapshot;
  dropped.push_back(std::move(snapshot));
  return nullptr;
}

std::shared_ptr<SnapshotStore::Snapshot> SnapshotStore::find(Version version) const {
  const auto found =
      std::ranges::find(snapshots_, version, [](const auto& snapshot) { return snapshot->version; });
  return found == snapshots_.end() ? nullptr : *found;
}

SnapshotStore::Reader SnapshotStore::read(Version version) const {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Snapshot> snapshot = find(version);
  if (!snapshot) return {};
  // Only snapshots that have been taken out are locked for writing, so there is never a reason to wait.
  std::shared_lock reading(snapshot->readers, std::try_to_lock);
  if (!reading) return {};
  return {snapshot, std::move(reading), snapshot->memory.data()};
}

std::optional<Acquired> SnapshotStore::lease(Version version) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Snapshot> snapshot = find(version);
  if (!snapshot) return std::nullopt;
  leases_.insert(version);
  return Acquired{snapshot->memory.address()};
}

void SnapshotStore::end_lease(Version version) {
  const std::lock_guard lock(mutex_);
  leases_.extract(version);
}

std::vector<Version> SnapshotStore::versions() const {
  const std::lock_guard lock(mutex_);
  std::vector<Version> versions;
  versions.reserve(snapshots_.size());
  for (const auto& snapshot : snapshots_) versions.push_back(snapshot->version);
  return versions;
}

std::int64_t SnapshotStore::bytes() const {
  const std::lock_guard lock(mutex_);
  return count_ * snapshot_bytes_;
}

}  // namespace tensorway::weights
