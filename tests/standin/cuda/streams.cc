// The entry points for streams, host functions and events.

#include <linux/futex.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <atomic>
#include <climits>

#include "cuda/driver.h"
#include "cuda/segments.h"

namespace standin {
namespace {

/// The part of an interprocess event that all its processes map. Records take tickets in turn.
struct SharedEvent {
  std::atomic<std::uint32_t> recorded, reached;
  std::atomic<bool> destroyed;
};

struct Event {
  Context* context = nullptr;
  Point point;
  std::shared_ptr<SharedEvent> shared;
  int segment = -1;
  bool imported = false;
};

struct EventHandle {
  std::uint64_t process;
  int segment;
};

struct Handles {
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<std::pair<const Context*, pid_t>, std::shared_ptr<Stream>> per_thread;
  std::map<CUevent, Event> events;
};

Handles& handles() {
  static auto* const instance = new Handles;
  return *instance;
}

template <typename Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(driver().next_id++ * 16);
}

Event& event_of(CUevent handle) {
  require(handle != nullptr, CUDA_ERROR_INVALID_HANDLE);
  const auto found = handles().events.find(handle);
  if (found == handles().events.end()) fatal("use of an event that was destroyed, or never created");
  return found->second;
}

Event& usable_event(CUevent handle) {
  Event& event = event_of(handle);
  if (event.imported && event.shared->destroyed)
    fatal("use of an imported event after its original was destroyed");
  healthy(*event.context);
  return event;
}

CUevent add_event(Event event) {
  ++driver().counters.events_created;
  return handles().events.emplace(new_handle<CUevent>(), std::move(event)).first->first;
}

std::shared_ptr<SharedEvent> own_mapping(void* address) {
  return {static_cast<SharedEvent*>(address), [](SharedEvent* mapped) { shmdt(mapped); }};
}

void reach_ticket(SharedEvent& event, std::uint32_t ticket) {
  std::uint32_t seen = event.reached;
  while (seen < ticket && !event.reached.compare_exchange_weak(seen, ticket)) {
  }
  syscall(SYS_futex, &event.reached, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

/// For ever, if the process that recorded it has died.
void await_ticket(Lock& lock, SharedEvent& event, std::uint32_t ticket) {
  lock.unlock();
  for (std::uint32_t seen = event.reached; seen < ticket; seen = event.reached) {
    syscall(SYS_futex, &event.reached, FUTEX_WAIT, seen, nullptr, nullptr, 0);
  }
  lock.lock();
}

void launch(CUstream handle, CUhostFn function, void* argument, bool serial) {
  require(function != nullptr);
  enqueue(stream_of(handle), {Work::Kind::kKernel, [=](Lock& lock) {
                                static bool taken = false;
                                if (serial) {
                                  driver().progress.wait(lock, [] { return !taken; });
                                  taken = true;
                                }
                                lock.unlock();
                                on_stream = true;
                                function(argument);
                                on_stream = false;
                                lock.lock();
                                if (serial) taken = false;
                              }});
}

}  // namespace

std::shared_ptr<Stream> stream_of(CUstream handle) {
  Context& context = current_context();
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return context.legacy;
  if (handle == CU_STREAM_PER_THREAD) {
    auto& stream = handles().per_thread[{&context, gettid()}];
    if (stream == nullptr) stream = new_stream(context, true);
    return stream;
  }
  const auto found = handles().streams.find(handle);
  if (found == handles().streams.end()) fatal("use of a stream that was destroyed, or never created");
  healthy(found->second->context);
  return found->second;
}

void drop_streams_and_events(const Context& context) {
  std::erase_if(handles().streams, [&](const auto& entry) { return &entry.second->context == &context; });
  std::erase_if(handles().per_thread, [&](const auto& entry) { return entry.first.first == &context; });
  std::erase_if(handles().events, [&](const auto& entry) { return entry.second.context == &context; });
}

}  // namespace standin

using namespace standin;

CUresult cuStreamCreate(CUstream* handle, unsigned int flags) {
  return api([&](Lock&) {
    Context& context = current_context();
    require(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING);
    *handle = new_handle<CUstream>();
    handles().streams[*handle] = new_stream(context, flags == CU_STREAM_DEFAULT);
  });
}

// A priority is a hint, which an adversary ignores.
CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned int flags, int) {
  return cuStreamCreate(handle, flags);
}

CUresult cuStreamDestroy(CUstream handle) {
  return api([&](Lock&) {
    require(handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD,
            CUDA_ERROR_INVALID_HANDLE);
    if (handles().streams.erase(handle) == 0) fatal("cuStreamDestroy of a stream that does not exist");
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return api([&](Lock&) { *context = reinterpret_cast<CUcontext>(&stream_of(handle)->context); });
}

CUresult cuStreamQuery(CUstream handle) {
  return api([&](Lock&) {
    require_no_capture();
    return ends_of(stream_of(handle)).empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return api([&](Lock& lock) {
    const auto stream = stream_of(handle);
    ++driver().counters.synchronizations;
    await(lock, stream->context, ends_of(stream));
    healthy(stream->context);
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned int flags) {
  return api([&](Lock&) {
    require(flags == CU_EVENT_WAIT_DEFAULT);
    const auto stream = stream_of(handle);
    const Event& event = usable_event(event_handle);
    if (event.shared == nullptr) return enqueue_wait(stream, event.point);
    enqueue(stream, {Work::Kind::kWait, [shared = event.shared, ticket = event.shared->recorded.load()](
                                            Lock& lock) { await_ticket(lock, *shared, ticket); }});
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  static const bool serial = setting("STANDIN_SERIAL_HOST_FUNCTIONS", 0) != 0;
  return api([&](Lock&) { launch(handle, function, argument, serial); });
}

int standin_launch_kernel(void* stream, void (*kernel)(void*), void* argument) {
  return api([&](Lock&) { launch(static_cast<CUstream>(stream), kernel, argument, false); });
}

CUresult cuEventCreate(CUevent* handle, unsigned int flags) {
  return api([&](Lock&) {
    Event event;
    event.context = &current_context();
    require((flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)) == 0);
    if ((flags & CU_EVENT_INTERPROCESS) != 0) {
      require((flags & CU_EVENT_DISABLE_TIMING) != 0);
      void* address = nullptr;
      event.segment = create_segment(address, sizeof(SharedEvent));
      event.shared = own_mapping(address);
    }
    *handle = add_event(std::move(event));
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return api([&](Lock&) {
    const Event& event = event_of(handle);
    if (event.shared != nullptr && !event.imported) event.shared->destroyed = true;
    handles().events.erase(handle);
    ++driver().counters.events_destroyed;
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return api([&](Lock&) {
    const auto stream = stream_of(stream_handle);
    Event& event = usable_event(handle);
    require(event.context == &stream->context, CUDA_ERROR_INVALID_HANDLE);
    const std::uint32_t ticket = event.shared != nullptr ? ++event.shared->recorded : 0;
    event.point = enqueue(stream, {Work::Kind::kMarker, [shared = event.shared, ticket](Lock&) {
                                     if (shared != nullptr) reach_ticket(*shared, ticket);
                                   }});
  });
}

CUresult cuEventQuery(CUevent handle) {
  return api([&](Lock&) {
    require_no_capture();
    const Event& event = usable_event(handle);
    const bool done =
        event.shared != nullptr ? event.shared->reached >= event.shared->recorded : event.point.reached();
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return api([&](Lock& lock) {
    const Event event = usable_event(handle);
    ++driver().counters.synchronizations;
    if (event.shared != nullptr) {
      await_ticket(lock, *event.shared, event.shared->recorded);
    } else {
      await(lock, *event.context, {event.point});
    }
    healthy(*event.context);
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* result, CUevent handle) {
  return api([&](Lock&) {
    const Event& event = usable_event(handle);
    require(event.shared != nullptr && !event.imported, CUDA_ERROR_INVALID_HANDLE);
    const EventHandle exported{process_identity(), event.segment};
    *result = {};
    std::memcpy(result, &exported, sizeof exported);
  });
}

CUresult cuIpcOpenEventHandle(CUevent* result, CUipcEventHandle handle) {
  return api([&](Lock&) {
    Event event;
    event.context = &current_context();
    EventHandle exported{};
    std::memcpy(&exported, &handle, sizeof exported);
    require(exported.process != process_identity(), CUDA_ERROR_INVALID_CONTEXT);
    void* address = map_segment(exported.segment, nullptr, sizeof(SharedEvent));
    require(address != nullptr, CUDA_ERROR_INVALID_HANDLE);
    event.shared = own_mapping(address);
    event.imported = true;
    *result = add_event(std::move(event));
  });
}
