#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "event_log.h"
#include "tensorway/future.h"
#include "tensorway/rpc/agent.h"
#include "tensorway/rpc/message.h"

// A RUN_WITH_PROFILING_REQ holds whether to record shapes, and the call's number and name. A
// RUN_WITH_PROFILING_RESP holds a `ProfileReport`.

namespace tensorway::rpc::detail {

/// Whether a call from this thread should be profiled: a `CallRecorder` covers the thread, or it is in a
/// `CalleeProfile::Scope`.
bool profiling();

/// An event that has started.
struct OpenEvent {
  std::shared_ptr<EventLog> log;
  EventLog::Slot slot;
};

/// The caller's side of a profiled call. Owned by the calling thread, and after `follow` by the one that ends
/// the call.
class ProfiledCall : public std::enable_shared_from_this<ProfiledCall> {
 public:
  /// Wraps the finished `request` as `RUN_WITH_PROFILING_REQ`. `what` is like "rpc_sync#aten::add".
  static std::shared_ptr<ProfiledCall> begin(Message& request, std::string what, const WorkerInfo& caller,
                                             const WorkerInfo& callee);

  /// Ends the span of a call that was never sent.
  ~ProfiledCall();

  /// Takes over the result of `Agent::call`, and gives a future that ends once the events are recorded. The
  /// response keeps its wrapper.
  Future<Message> follow(const Future<Message>& response);

 private:
  /// Records the call's events, and returns its error, if any.
  Failure record(const Future<Message>& response);

  WorkerId callee_ = 0;
  /// One for each log. There are several where a served call runs a profiler of its own.
  std::vector<OpenEvent> spans_;
  std::once_flag ended_;
};

/// What the callee records of one profiled call. Any thread may use it.
class CalleeProfile : public c10::DebugInfoBase, public std::enable_shared_from_this<CalleeProfile> {
 public:
  /// Records this thread while it lasts, and those to which torch hands its `ThreadLocalState`. A null
  /// profile does nothing.
  class Scope {
   public:
    explicit Scope(const std::shared_ptr<CalleeProfile>& profile) {
      if (profile) enter(profile);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (current_) leave();
    }

   private:
    void enter(const std::shared_ptr<CalleeProfile>& profile);
    void leave();

    std::optional<c10::DebugInfoGuard> current_;
    OpenEvent span_;
    std::uint64_t callback_ = 0;
  };

  /// From the fields of the request's wrapper. Throws `InvalidMessage`.
  CalleeProfile(std::string_view fields, const WorkerInfo& self);
  CalleeProfile(const CalleeProfile&) = delete;
  CalleeProfile& operator=(const CalleeProfile&) = delete;
  ~CalleeProfile() override;

  /// The profile of this thread's innermost `Scope`, or null.
  static std::shared_ptr<CalleeProfile> current();

  /// Ends the recording, and wraps `response` as `RUN_WITH_PROFILING_RESP` unless it is an `EXCEPTION`.
  void finish(Message& response);

  [[nodiscard]] const std::shared_ptr<EventLog>& log() const { return log_; }
  /// An event of this call on this thread.
  [[nodiscard]] ProfiledEvent event(ProfiledEvent::Kind kind, std::string name) const;

 private:
  const std::string worker_;
  const WorkerId worker_id_;
  std::uint64_t call_ = 0;
  std::string name_;
  std::shared_ptr<EventLog> log_;
};

}  // namespace tensorway::rpc::detail
