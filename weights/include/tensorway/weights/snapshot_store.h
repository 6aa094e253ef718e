#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "tensorway/weights/messages.h"

namespace tensorway::weights {

/// The versions that one rank holds. It has two snapshots, and a third while a subscriber or another rank is
/// slow. It never waits for a subscriber. One thread at a time may `add`, and any thread may use the rest.
class SnapshotStore {
  struct Snapshot;

 public:
  static constexpr std::size_t kMaxSnapshots = 3;

  /// Keeps a snapshot from being overwritten. `add` waits for it, so hold it only while packing one chunk.
  struct Reader {
    std::shared_ptr<Snapshot> snapshot;
    std::shared_lock<std::shared_mutex> lock;
    std::byte* data = nullptr;
  };

  explicit SnapshotStore(std::int64_t snapshot_bytes) : snapshot_bytes_(snapshot_bytes) {}
  SnapshotStore(const SnapshotStore&) = delete;
  SnapshotStore& operator=(const SnapshotStore&) = delete;
  ~SnapshotStore();

  /// Has `fill` write a new version. `complete` is the newest version that all ranks are known to hold, which
  /// is kept in any case.
  void add(Version version, Version complete, const std::function<void(std::byte*)>& fill);

  /// Its `data` is null if that version is not here.
  [[nodiscard]] Reader read(Version version) const;
  /// Asks to keep a version until `end_lease`. Returns nothing, and takes no lease, if it is not here.
  std::optional<Acquired> lease(Version version);
  void end_lease(Version version);

  [[nodiscard]] std::vector<Version> versions() const;
  [[nodiscard]] std::int64_t snapshot_bytes() const { return snapshot_bytes_; }
  /// Of all snapshots.
  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct Snapshot {
    explicit Snapshot(std::int64_t size) : memory(size) {}

    SharedMemory memory;
    std::shared_mutex readers;
    Version version = 0;
  };

  /// Takes out a snapshot to overwrite, or makes room for a new one and returns null.
  std::shared_ptr<Snapshot> claim(Version complete, std::vector<std::shared_ptr<Snapshot>>& dropped);
  [[nodiscard]] std::shared_ptr<Snapshot> find(Version version) const;

  const std::int64_t snapshot_bytes_;
  mutable std::mutex mutex_;
  /// Oldest first.
  std::vector<std::shared_ptr<Snapshot>> snapshots_;
  /// It counts one that has been taken out to be overwritten too.
  std::int64_t count_ = 0;
  std::multiset<Version> leases_;
  /// For how many versions in a row the third snapshot has not been needed.
  int spare_for_ = 0;
};

}  // namespace tensorway::weights
