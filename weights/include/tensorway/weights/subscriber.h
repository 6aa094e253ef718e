#pragma once

#include <future>

#include "tensorway/weights/directory_client.h"
#include "tensorway/weights/rank_fetcher.h"

namespace tensorway::weights {

/// One copy of a model, or of a part of it; docs/weights.md says what it promises. Any thread may use it.
class Subscriber {
 public:
  /// The context is the subscriber's alone, which closes it. Throws `InvalidArgument`.
  Subscriber(Context& context, std::string url, std::vector<Array> targets, bool in_place);
  Subscriber(const Subscriber&) = delete;
  Subscriber& operator=(const Subscriber&) = delete;
  ~Subscriber();

  /// Of the targets. 0 if they have none, or parts of several.
  [[nodiscard]] Version version() const { return version_; }

  /// Has later updates write to other memory, which has no version yet.
  void set_targets(std::vector<Array> targets, const StopCheck& check);

  /// Brings the targets to the newest version, once that is at least `wanted`, and returns it. With 0, it
  /// waits only if there is no version at all.
  Version update(Version wanted, Timeout timeout, const StopCheck& check);
  /// The same, but it leaves the last, local step to `update`. In place, it only waits and plans.
  Version prefetch(Version wanted, const StopCheck& check);

  [[nodiscard]] std::map<std::string, std::int64_t> metrics() const;
  /// Why a rank on this host is not read through shared memory. It is given once, and else empty.
  std::string take_warning();

 private:
  /// Who fetches what in one run of the trainer.
  struct Plan {
    std::uint64_t run;
    std::shared_ptr<ChunkStore> store;
    std::deque<RankFetcher> fetchers{};
  };

  struct Request {
    Version wanted;
    bool commits;
    /// Throws what `interrupt` does, and at the deadline.
    const StopCheck& check;
    const StopCheck& interrupt;
  };

  Version advance(Version wanted, bool commits, Timeout timeout, const StopCheck& interrupt);
  /// Returns nothing if it has to wait for the trainer. These run under `mutex_`.
  std::optional<Version> try_advance(const Request& request);
  void make_plan(std::uint64_t run, const StopCheck& check);
  void drop_plan();
  void stage(Version version, const StopCheck& check);
  void commit(const Request& request);
  void set_version(std::uint64_t run, Version version);
  void begin_writing();
  /// Tells autograd, which wants to know both before and after.
  void note_writes() const;
  /// Starts the relay's server at first use.
  Select describe_relay();

  /// Starts `fetch_last_version` on a thread of its own, once for each run.
  void on_last_version(std::uint64_t run);
  /// Prefetches for a trainer that is closing, and tells it when it may go.
  void fetch_last_version(std::uint64_t run);

  void warn(const std::string& warning);
  void relay(const Peer& peer, const Message& message);
  void unmap_snapshots();

  Context& context_;
  const std::string url_;
  const bool in_place_;
  std::atomic<Version> version_ = 0;
  /// The run that `version_` is of.
  std::atomic<std::uint64_t> run_ = 0;
  /// The version that the plan's fetchers have in full and that has yet to be committed, or 0.
  std::atomic<Version> staged_ = 0;
  /// How often writing to the targets has begun.
  std::atomic<std::uint64_t> writes_begun_ = 0;
  /// How many calls of `update` are under way.
  std::atomic<int> updates_ = 0;
  std::atomic<bool> closed_ = false;
  Traffic traffic_;

  /// Guards the next four. It is held while a version is fetched and committed, but not while one is awaited.
  std::timed_mutex mutex_;
  ChunkStore::Targets targets_;
  std::unique_ptr<Plan> plan_;
  std::optional<Server> server_;
  std::string host_;

  /// Guards the next three, and is held only briefly.
  std::mutex shared_mutex_;
  std::shared_ptr<ChunkStore> relayed_store_;
  std::string warning_;
  bool warned_ = false;

  /// Guards the next two.
  std::mutex last_fetch_mutex_;
  std::future<void> last_fetch_;
  std::uint64_t last_fetch_run_ = 0;

  DirectoryClient directory_;
};

}  // namespace tensorway::weights
