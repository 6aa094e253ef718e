#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "tensorway/weights/catalog.h"
#include "tensorway/weights/server.h"

namespace tensorway::weights {

/// Rank 0's record of one run: the catalog, and which versions each rank holds. No weights pass through it.
/// Any thread may use it.
///
/// Each rank can be joined by only one publisher, ever, and a publisher joins only one run. So shards from
/// before and after a restart are never taken for one version.
class Directory {
 public:
  struct Audience {
    std::size_t subscribers = 0;
    /// How many versions the one that is furthest behind lacks.
    Version lag = 0;
  };

  /// `own` is rank 0's catalog.
  Directory(std::uint32_t world_size, Catalog own);
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  ~Directory();

  /// Changes rank 0's own `Report`.
  Status report(const std::function<void(Report&)>& change);
  [[nodiscard]] Status status() const;
  [[nodiscard]] Audience audience() const;

  /// Returns false if the message is not for the directory.
  bool handle(const Peer& peer, const Message& message);
  void forget(const Peer& peer);

 private:
  struct RankState {
    /// 0 until it has joined.
    std::uint64_t id = 0;
    /// Null for rank 0, and while the rank is not connected.
    Peer peer;
    Report report;
  };

  struct Client {
    /// Empty for a subscriber.
    std::optional<std::uint32_t> rank;
    std::uint64_t serial = 0;
    Version version = 0;
    std::int64_t received = 0;
    bool finished = false;
  };

  void join(const Peer& peer, const Join& join, Catalog own);
  void add_catalog(std::uint32_t rank, Catalog own);
  void update_status();
  void check_versions_agree();
  void update_last_version();
  void update_awaited();
  void send_status(const Peer& peer, const Client& client) const;
  /// The body of `announcer_`. With a thread of its own, `publish` takes no longer for more subscribers.
  void announce_changes();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<RankState> ranks_;
  /// The ranks' own, until all have joined.
  std::vector<Catalog> catalogs_;
  Buffer catalog_;
  Status status_;
  std::map<Peer, Client> clients_;
  /// The version that subscribers are to have before the ranks close, or 0.
  Version last_version_ = 0;
  bool unannounced_ = false;
  /// The same for a change that does not concern subscribers.
  bool unannounced_to_ranks_ = false;
  bool closed_ = false;
  std::thread announcer_;
};

}  // namespace tensorway::weights
