#include "profiling.h"

#include <ATen/record_function.h>

#include <atomic>
#include <utility>

#include "common/wrapping.h"
#include "tensorway/rpc/detail/locking_promise.h"

namespace tensorway::rpc {
namespace detail {
namespace {

/// The running `CallRecorder`s. Owned by the mutex, but for `count`.
struct CallRecorders {
  struct Entry {
    /// The torch profiler whose threads the recorder covers, or null for all threads. Never dereferenced.
    const void* profiler;
    std::shared_ptr<EventLog> log;
  };

  /// Never destroyed, since calls may outlive `main`.
  static CallRecorders& get() {
    static auto* const recorders = new CallRecorders;
    return *recorders;
  }

  static inline std::atomic<std::size_t> count = 0;
  std::mutex mutex;
  std::vector<Entry> entries;
};

std::atomic<std::uint32_t> last_profiled_call = 0;
/// Spares every call a look into torch's thread-local state while nothing is profiled.
std::atomic<std::size_t> living_callee_profiles = 0;

/// Torch 2.11 has a fixed set of kinds, and uses this one only in its own tests.
c10::DebugInfoKind callee_profile_kind() { return c10::DebugInfoKind::TEST_INFO_2; }

CalleeProfile* callee_profile_here() {
  if (living_callee_profiles.load(std::memory_order_relaxed) == 0) return nullptr;
  return static_cast<CalleeProfile*>(c10::ThreadLocalDebugInfo::get(callee_profile_kind()));
}

const void* torch_profiler_here() {
  return c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE);
}

std::vector<std::shared_ptr<EventLog>> event_logs_here() {
  std::vector<std::shared_ptr<EventLog>> logs;
  if (const CalleeProfile* profile = callee_profile_here()) logs.push_back(profile->log());
  // A profiler is paused by removing its callback.
  const void* profiler = at::hasThreadLocalCallbacks() ? torch_profiler_here() : nullptr;
  CallRecorders& recorders = CallRecorders::get();
  const std::lock_guard lock(recorders.mutex);
  for (const CallRecorders::Entry& entry : recorders.entries) {
    if (entry.profiler == nullptr || entry.profiler == profiler) logs.push_back(entry.log);
  }
  return logs;
}

std::vector<std::int64_t> profiled_shape(const c10::IValue& input) {
  if (!input.isTensor()) return {};
  const at::Tensor& tensor = input.toTensor();
  const bool plain =
      tensor.defined() && !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  return plain ? tensor.sizes().vec() : std::vector<std::int64_t>();
}

/// Holds its log, because a range may end on another thread, or after its call.
struct ObservedEvent : at::ObserverContext {
  OpenEvent span;
};

std::unique_ptr<at::ObserverContext> observe_start(const at::RecordFunction& function) {
  const CalleeProfile* profile = callee_profile_here();
  if (profile == nullptr) return nullptr;
  using Kind = ProfiledEvent::Kind;
  const Kind kind = function.scope() == at::RecordScope::USER_SCOPE ? Kind::kRange : Kind::kOperator;
  ProfiledEvent event = profile->event(kind, function.name());
  if (profile->log()->wants_shapes()) {
    for (const c10::IValue& input : function.inputs()) event.shapes.push_back(profiled_shape(input));
  }
  auto observed = std::make_unique<ObservedEvent>();
  observed->span = {.log = profile->log(), .slot = profile->log()->open(std::move(event))};
  return observed;
}

std::unique_ptr<at::ObserverContext> observe_nothing(const at::RecordFunction& /*function*/) {
  return nullptr;
}

void observe_end(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  if (const auto* observed = static_cast<ObservedEvent*>(context))
    observed->span.log->close(observed->span.slot);
}

}  // namespace

bool profiling() {
  if (callee_profile_here() != nullptr) return true;
  return CallRecorders::count.load(std::memory_order_relaxed) != 0 && !event_logs_here().empty();
}

std::shared_ptr<ProfiledCall> ProfiledCall::begin(Message& request, std::string what,
                                                  const WorkerInfo& caller, const WorkerInfo& callee) {
  const ProfiledEvent event{.name = std::move(what) + "(" + caller.name + " -> " + callee.name + ")",
                            .worker = caller.name,
                            .worker_id = caller.id,
                            .call = std::uint64_t{caller.id} << 32 | ++last_profiled_call};
  auto call = std::make_shared<ProfiledCall>();
  call->callee_ = callee.id;
  bool shapes = false;
  for (const auto& log : event_logs_here()) {
    shapes = shapes || log->wants_shapes();
    call->spans_.push_back({.log = log, .slot = log->open(event)});
  }
  std::string fields;
  wire::Writer out(fields);
  out.put(shapes);
  out.put(event.call);
  out.put_text(event.name);
  wrap(request, MessageType::RUN_WITH_PROFILING_REQ, fields);
  return call;
}

ProfiledCall::~ProfiledCall() {
  for (const OpenEvent& span : spans_) span.log->close(span.slot);
}

Future<Message> ProfiledCall::follow(const Future<Message>& response) {
  using tensorway::detail::FutureAccess;
  auto promise = std::make_shared<LockingPromise<Message>>(response);
  Future<Message> recorded = promise->future();
  const auto end = [self = shared_from_this(), promise](const Future<Message>& ended) {
    std::call_once(self->ended_, [&] {
      const Failure failure = self->record(ended);
      failure ? promise->fail(*failure) : promise->succeed(std::move(ended.get()));
    });
  };
  // Whichever runs first does the work. `on_unlock` spares the waiter a thread switch; `continue_with` is a
  // task that `Agent::join` waits for.
  FutureAccess::on_unlock(response, end);
  FutureAccess::continue_with(response, end);
  return recorded;
}

Failure ProfiledCall::record(const Future<Message>& response) {
  const auto end = EventLog::now();
  Failure failure = response.failure();
  ProfileReport report;
  try {
    if (!failure) report = ProfileReport::decode(Unwrapper(response.get()).unwrap());
  } catch (const Error& error) {
    failure = error;
  }
  for (const OpenEvent& span : std::exchange(spans_, {}))
    failure ? span.log->close(span.slot) : span.log->close(span.slot, end, callee_, report);
  return failure;
}

CalleeProfile::CalleeProfile(std::string_view fields, const WorkerInfo& self)
    : worker_(self.name), worker_id_(self.id) {
  wire::Reader in(fields);
  log_ = std::make_shared<EventLog>(in.get<bool>(), ProfileReport::kMaxEvents);
  call_ = in.get<std::uint64_t>();
  name_ = "serve#" + std::string(in.get_text());
  in.expect_end();
  ++living_callee_profiles;
}

CalleeProfile::~CalleeProfile() { --living_callee_profiles; }

std::shared_ptr<CalleeProfile> CalleeProfile::current() {
  CalleeProfile* profile = callee_profile_here();
  return profile != nullptr ? profile->shared_from_this() : nullptr;
}

ProfiledEvent CalleeProfile::event(ProfiledEvent::Kind kind, std::string name) const {
  return {.kind = kind,
          .name = std::move(name),
          .worker = worker_,
          .worker_id = worker_id_,
          .call = call_,
          .thread = at::RecordFunction::currentThreadId()};
}

void CalleeProfile::finish(Message& response) {
  const ProfileReport report = log_->take();
  if (response.type != MessageType::EXCEPTION)
    wrap(response, MessageType::RUN_WITH_PROFILING_RESP, report.encode());
}

void CalleeProfile::Scope::enter(const std::shared_ptr<CalleeProfile>& profile) {
  const CalleeProfile* outer = callee_profile_here();
  if (outer == profile.get()) return;
  current_.emplace(callee_profile_kind(), profile);
  span_ = {.log = profile->log_,
           .slot = profile->log_->open(profile->event(ProfiledEvent::Kind::kServe, profile->name_))};
  // The outermost scope's callback records for the inner ones too, whose own only ask for the inputs.
  at::RecordFunctionCallback callback(outer == nullptr ? observe_start : observe_nothing, observe_end);
  callback_ = at::addThreadLocalCallback(callback.needsInputs(profile->log_->wants_shapes()));
}

void CalleeProfile::Scope::leave() {
  at::removeCallback(callback_);
  span_.log->close(span_.slot);
}

}  // namespace detail

CallRecorder::CallRecorder(bool shapes) : log_(std::make_shared<detail::EventLog>(shapes, SIZE_MAX)) {
  auto& recorders = detail::CallRecorders::get();
  const std::lock_guard lock(recorders.mutex);
  recorders.entries.push_back({.profiler = detail::torch_profiler_here(), .log = log_});
  ++detail::CallRecorders::count;
}

CallRecorder::~CallRecorder() { stop(); }

std::vector<ProfiledEvent> CallRecorder::stop() {
  auto& recorders = detail::CallRecorders::get();
  {
    const std::lock_guard lock(recorders.mutex);
    detail::CallRecorders::count -=
        std::erase_if(recorders.entries, [&](const auto& entry) { return entry.log == log_; });
  }
  std::vector<ProfiledEvent> events = log_->take().events;
  const auto to_system = std::chrono::system_clock::now().time_since_epoch() - detail::EventLog::now();
  for (ProfiledEvent& event : events) {
    event.start += to_system;
    event.end += to_system;
  }
  return events;
}

}  // namespace tensorway::rpc
