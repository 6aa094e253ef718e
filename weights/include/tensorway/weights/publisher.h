#pragma once

#include "tensorway/weights/directory.h"
#include "tensorway/weights/directory_client.h"
#include "tensorway/weights/snapshot_server.h"

namespace tensorway::weights {

/// One rank of a trainer; docs/weights.md says what it promises. Any thread may use it.
class Publisher {
 public:
  struct Options {
    /// Where rank 0 listens. Empty, on rank 0: a free port.
    std::string url;
    std::uint32_t rank = 0;
    std::uint32_t world_size = 1;
  };

  /// The context is the publisher's alone, which closes it. Throws `InvalidArgument`.
  Publisher(Context& context, std::vector<Array> sources, const Options& options);
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;
  ~Publisher();

  /// Rank 0's, with the real port.
  [[nodiscard]] const std::string& url() const { return url_; }

  /// Has later versions read from other memory, with the same names, types, boxes and ties.
  void set_sources(std::vector<Array> sources, const StopCheck& check);

  /// Copies the sources as `version`, by default the last one plus 1, and returns that.
  Version publish(std::optional<Version> version, const StopCheck& check);

  /// Call this before destroying it, and publish no more. Waits until the subscribers have fetched the last
  /// version, or none of them has made progress for `peer_timeout`.
  void finish(const StopCheck& check);

  [[nodiscard]] std::map<std::string, std::int64_t> metrics() const;

 private:
  /// Tells the directory which versions are here, and learns which is complete.
  void report(const StopCheck& check);
  /// Changes this rank's report, and returns the directory's answer.
  DirectoryClient::State tell_directory(const std::function<void(Report&)>& change, const StopCheck& check);
  [[nodiscard]] Status status() const;

  Context& context_;
  std::string url_;
  std::atomic<Version> published_ = 0;

  /// Guards the next five, and is held for a whole call.
  std::timed_mutex mutex_;
  std::vector<Array> sources_;
  Catalog catalog_;
  Selection copies_;
  Version complete_ = 0;
  /// The version before `published_`.
  Version previous_ = 0;

  SnapshotStore store_;
  SnapshotServer snapshot_server_;
  Server server_;
  /// Rank 0 has the first, and the others have the second.
  std::optional<Directory> directory_;
  std::optional<DirectoryClient> directory_client_;
};

}  // namespace tensorway::weights
