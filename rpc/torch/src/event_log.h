#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "tensorway/torch/call_recorder.h"

namespace tensorway::rpc::detail {

/// The events of a recording, on the steady clock of the host that made it.
struct ProfileReport {
  /// The limit for one call, including the calls nested in it.
  static constexpr std::size_t kMaxEvents = 65'536;
  static constexpr std::size_t kMaxNameBytes = 512;
  static constexpr std::size_t kMaxShapes = 32;

  /// Throws `InvalidMessage`, also for a report that is over a limit.
  static ProfileReport decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;

  std::chrono::nanoseconds start{};
  std::chrono::nanoseconds end{};
  std::uint64_t dropped = 0;
  std::vector<ProfiledEvent> events{};
};

/// Gathers the events of a profiler or of one served call. Owned by its mutex.
class EventLog {
 public:
  /// Empty for an event that was not kept.
  using Slot = std::optional<std::size_t>;

  /// The earliest events are the ones kept, so none loses the ranges around it.
  EventLog(bool shapes, std::size_t max_events);

  [[nodiscard]] bool wants_shapes() const { return shapes_; }

  /// Starts `event` now.
  Slot open(ProfiledEvent event);
  void close(Slot slot);
  /// Closes a call, and adds the events of its callee, moved to this host's clock and inside the call.
  void close(Slot call, std::chrono::nanoseconds end, WorkerId callee, ProfileReport report);

  /// Ends the recording. Whatever comes later is ignored.
  ProfileReport take();

  static std::chrono::nanoseconds now() { return Clock::now().time_since_epoch(); }

 private:
  static constexpr std::chrono::nanoseconds kOpen = std::chrono::nanoseconds::max();

  /// Bounds on the offset from a callee's clock to this host's.
  struct Offsets {
    std::chrono::nanoseconds least;
    std::chrono::nanoseconds most;
  };

  std::chrono::nanoseconds offset_of(WorkerId callee, Offsets possible);

  const bool shapes_;
  const std::size_t max_events_;
  std::mutex mutex_;
  ProfileReport report_;
  bool taken_ = false;
  std::map<WorkerId, Offsets> offsets_;
};

}  // namespace tensorway::rpc::detail
