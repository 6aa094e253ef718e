#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "tensorway/weights/connection.h"

namespace tensorway::weights {

/// A rank's or a subscriber's connection to the directory. Its thread keeps the status current, and dials
/// again for as long as rank 0 is not there. Any thread may use it.
class DirectoryClient {
 public:
  struct Hooks {
    /// Sends what comes first on each new connection. `run` is the one that it has last heard of, or 0.
    std::function<void(Connection&, std::uint64_t run)> on_connect{};
    /// Called when a connection has ended or could not be made.
    std::function<void()> on_lost{};
    /// Called after each change of the state to a status whose version is the last of `run`.
    std::function<void(std::uint64_t run)> on_last_version{};
  };

  struct State {
    /// All zero while there is no connection.
    Status status;
    /// Why there is none.
    Failure failure;
    /// Rises whenever the rest may have changed.
    std::uint64_t generation = 0;

    /// Throws what waiting will not mend: a refusal, another secret, or ranks that disagree.
    void raise_if_refused() const;
  };

  /// Throws `InvalidArgument` for a malformed URL.
  DirectoryClient(Context& context, std::string url, Hooks hooks);
  DirectoryClient(const DirectoryClient&) = delete;
  DirectoryClient& operator=(const DirectoryClient&) = delete;
  ~DirectoryClient();

  /// Changes what the directory is told of this process, now and on later connections. Does not wait.
  void report(const std::function<void(Report&)>& change);
  /// Returns when the directory has answered, and so has all earlier reports, or a new attempt to reach it
  /// has failed. With `patience` it also returns after that long, and then at once until the directory has
  /// been heard from again, so that a frozen rank 0 does not delay every call.
  void synchronize(Timeout patience, const StopCheck& check);

  [[nodiscard]] State state() const;
  /// Returns when the state is newer than `generation`, or after `kCheckInterval`.
  void wait_for_change(std::uint64_t generation);

 private:
  void keep_connected(std::shared_ptr<Connection> connection);
  void follow(const std::shared_ptr<Connection>& connection);
  /// Under the lock.
  void send_report();

  Context& context_;
  const std::string url_;
  const Hooks hooks_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Connection> connection_;
  State state_;
  Report report_;
  /// The serial of the last report that was answered, or that could not be delivered.
  std::uint64_t settled_ = 0;
  std::uint64_t last_run_ = 0;
  /// Whether an answer has taken longer than somebody's patience, and has yet to come.
  bool silent_ = false;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace tensorway::weights
