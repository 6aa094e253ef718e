#include "tensorway/torch/agent.h"

#include <torch/csrc/distributed/rpc/utils.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "backend/early_deletes.h"
#include "backend/expired_call.h"
#include "codec/send_buffers.h"
#include "common/device_memory.h"
#include "common/torch_state.h"
#include "common/wire.h"
#include "tensorway/detail/promise.h"
#include "tensorway/torch/detail/seconds.h"
#include "tensorway/torch/devices.h"
#include "tensorway/torch/tensors.h"

// A TORCH_CALL or TORCH_RET holds torch's type in two bytes, then torch's payload, then its tensors as
// `attach_tensors` writes them.

namespace tensorway::rpc {
namespace {

using detail::to_timeout;
using tensorway::detail::FutureAccess;
using torch_rpc::JitFuture;
using TorchMessage = c10::intrusive_ptr<torch_rpc::Message>;
using TorchType = torch_rpc::MessageType;

thread_local bool wait_expected = false;
/// `next_reference_id` before this thread began to write its next message.
thread_local std::int64_t earlier_reference_id = -1;
/// The interrupt check of the `send` that this thread is in.
thread_local InterruptCheck send_check = nullptr;

void wait_for_room(const Future<void>& room) { room.wait(send_check); }

Message wrap(MessageType type, const torch_rpc::Message& inner, detail::SendBuffers&& send_buffers = {}) {
  Message message{.type = type};
  wire::Writer(message.payload).put(static_cast<std::uint16_t>(inner.type()));
  message.payload.append(inner.payload().data(), inner.payload().size());
  detail::attach_tensors(message, inner.tensors(), send_buffers);
  return message;
}

/// As `wrap`, with a snapshot of the tensors.
Message wrap_snapshot(const Agent& agent, MessageType type, const torch_rpc::Message& inner,
                      bool honor_borrowed = true) {
  detail::SendBuffers send_buffers;
  send_buffers.snapshot(agent, inner.tensors(), {}, honor_borrowed);
  return wrap(type, inner, std::move(send_buffers));
}

TorchMessage unwrap(const Message& message) {
  Contents contents = read_contents(message);
  const auto type = wire::Reader(contents.payload).get<std::uint16_t>();
  const unsigned role = message.is_request() ? torch_rpc::REQUEST_TYPE : torch_rpc::RESPONSE_TYPE;
  wire::require((type & ~0xffU) == role, "its type is not one of torch's");
  return c10::make_intrusive<torch_rpc::Message>(
      std::vector<char>(contents.payload.begin() + sizeof type, contents.payload.end()),
      std::move(contents.tensors), static_cast<TorchType>(type), static_cast<std::int64_t>(message.id));
}

/// For a request that only keeps count of references or autograd contexts, the type of its empty response.
std::optional<TorchType> ack_type_for(TorchType request) {
  switch (request) {
    case TorchType::RREF_USER_DELETE:
    case TorchType::RREF_FORK_REQUEST:
    case TorchType::RREF_CHILD_ACCEPT:
      return TorchType::RREF_ACK;
    case TorchType::CLEANUP_AUTOGRAD_CONTEXT_REQ:
      return TorchType::CLEANUP_AUTOGRAD_CONTEXT_RESP;
    default:
      return std::nullopt;
  }
}

/// Whether a failed bookkeeping request should be reported to torch as a success. Otherwise torch would retry
/// for seconds and then throw on a thread that does not catch, and would hold back every call with the
/// unconfirmed reference for ever.
bool can_ignore_failure(TorchType request, const Error& error) {
  // Confirming a reference during a shutdown would start the call that waits for it.
  return error.kind() == ErrorKind::kPeerLost ||
         (error.kind() == ErrorKind::kClosed && request != TorchType::RREF_FORK_REQUEST);
}

/// Whether torch's own callback for the response only updates reference counts. It then runs on the polling
/// thread, since waking another would cost more than the whole call.
bool is_bookkeeping(TorchType request) {
  return request == TorchType::PYTHON_REMOTE_CALL || request == TorchType::SCRIPT_REMOTE_CALL ||
         (ack_type_for(request) && request != TorchType::RREF_FORK_REQUEST);
}

/// Autograd and the profiler wrap any kind of request.
bool may_make_reference(TorchType request) {
  return request == TorchType::PYTHON_REMOTE_CALL || request == TorchType::SCRIPT_REMOTE_CALL ||
         request == TorchType::FORWARD_AUTOGRAD_REQ || request == TorchType::RUN_WITH_PROFILING_REQ;
}

/// Torch reads an error's kind out of its text. If the making of a reference fails with no kind, torch throws
/// in a callback, which skips the later ones and leaves the reference pending.
Error to_torch_error(TorchType request, const Error& error) {
  if (error.kind() == ErrorKind::kTimedOut) {
    const std::string opening = "RPC ran for more than its time-out";
    const std::string text = error.what();
    const bool opened = text.find(opening) != std::string::npos;
    return TimedOut(torch_rpc::makeRPCError(opened ? text : opening + ": " + text, torch_rpc::TIMEOUT));
  }
  if (!may_make_reference(request)) return error;
  return {error.kind(), torch_rpc::makeRPCError(error.what(), torch_rpc::INTENTIONAL_FAILURE)};
}

/// Adds one to a counter until `end` or its destruction.
class ScopedCount {
 public:
  explicit ScopedCount(std::atomic<std::int64_t>& count) : count_(&count) { ++count; }
  ScopedCount(ScopedCount&& other) noexcept : count_(std::exchange(other.count_, nullptr)) {}
  ScopedCount& operator=(ScopedCount&& other) = delete;
  ~ScopedCount() { end(); }

  void end() {
    if (count_ != nullptr) --*std::exchange(count_, nullptr);
  }

 private:
  std::atomic<std::int64_t>* count_;
};

/// A request that torch has yet to answer.
struct ServedRequest {
  /// Keeps alive the counters that `active` and `deferred` point to.
  std::shared_ptr<const void> counts;
  Agent agent;
  Responder responder;
  ScopedCount active;
  std::optional<ScopedCount> deferred{};

  /// Call this with current streams that are ordered after the result's work.
  void answer(JitFuture& result) {
    Message response;
    try {
      response =
          wrap_snapshot(agent, MessageType::TORCH_RET, *result.value().toCustomClass<torch_rpc::Message>());
    } catch (const std::exception& error) {
      response = wrap(MessageType::TORCH_RET, *torch_rpc::createExceptionResponse(error, -1));
    }
    respond(std::move(response));
  }

  void respond(Message response) {
    active.end();
    deferred.reset();
    responder.respond(std::move(response));
  }
};

}  // namespace

struct TorchAgent::Shared {
  /// Completes torch's future with the response, which runs its callbacks.
  void complete(JitFuture& future, TorchType request, const Future<Message>& response) const {
    std::optional<Streams::Scope> scope;
    TorchMessage value;
    std::exception_ptr error;
    try {
      const Message& message = response.get();
      // Unwrapping may enqueue work, which the future's events then follow.
      scope.emplace(*streams);
      value = unwrap(message);
      if (value->type() == TorchType::EXCEPTION)
        throw RemoteError(std::string(value->payload().begin(), value->payload().end()));
    } catch (const Error& failure) {
      if (const auto ack = ack_type_for(request); ack && can_ignore_failure(request, failure)) {
        value = c10::make_intrusive<torch_rpc::Message>(std::vector<char>(), std::vector<at::Tensor>(), *ack);
      } else {
        error = std::make_exception_ptr(to_torch_error(request, failure));
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (error) return future.setError(error);
    std::vector<JitFuture::WeakStorage> storages;
    for (const Buffer& memory : devices.empty() ? std::vector<Buffer>() : device_memory_of(value->tensors()))
      storages.push_back(detail::storage_of(memory).getWeakStorageImpl());
    future.markCompleted(std::move(value), std::move(storages));
  }

  void repeat_early_deletes() {
    for (const TorchMessage& request : early_deletes.take_due()) {
      if (const std::shared_ptr<Agent> own = agent.lock())
        own->call(own->self().id, wrap(MessageType::TORCH_CALL, *request), {}, {.urgent = true});
    }
  }

  /// Waits until earlier requests that create references at `callee` have been sent, and takes that time off
  /// `timeout`. Torch's handlers block while they wait for a value, so calls that overtook its creation could
  /// use up all threads.
  void await_creations(WorkerId callee, Timeout& timeout) {
    std::deque<Future<void>> earlier;
    {
      const std::lock_guard lock(creations_mutex);
      const auto found = creations.find(callee);
      if (found == creations.end()) return;
      while (!found->second.empty() && found->second.front().done()) found->second.pop_front();
      if (found->second.empty() || !detail::is_passing_unmade_reference()) return;
      earlier = found->second;
    }
    for (const Future<void>& released : earlier) {
      if (!timeout) {
        released.wait(options.interrupt_check());
        continue;
      }
      const Clock::time_point began = Clock::now();
      static_cast<void>(released.wait_for(*timeout, options.interrupt_check()));
      *timeout -= std::min(*timeout, Clock::now() - began);
    }
  }

  void note_creation(WorkerId owner, const Future<void>& released) {
    const std::lock_guard lock(creations_mutex);
    creations[owner].push_back(released);
  }

  std::mutex creations_mutex;
  /// By callee, the releases of the requests that may make a reference and were still on their way.
  std::map<WorkerId, std::deque<Future<void>>> creations;
  TorchAgentOptions options;
  std::weak_ptr<Agent> agent;
  detail::EarlyDeletes early_deletes;
  std::shared_ptr<Streams> streams;
  std::vector<c10::Device> devices;
  std::atomic<std::int64_t> client_calls = 0;
  std::atomic<std::int64_t> server_calls = 0;
  std::atomic<std::int64_t> deferred_calls = 0;
  std::atomic<std::int64_t> busy_threads = 0;
  std::atomic<std::int64_t> gil_waits = 0;
  std::atomic<std::int64_t> gil_microseconds = 0;
};

TorchAgent::TorchAgent(std::shared_ptr<Agent> agent, const WorkerInfo& self, std::vector<WorkerInfo> workers,
                       std::unique_ptr<torch_rpc::RequestCallback> callback, const TorchAgentOptions& options)
    : RpcAgent({self.name, std::int64_t{self.id}}, std::move(callback), options.timeout),
      agent_(std::move(agent)),
      workers_(std::move(workers)),
      shared_(std::make_shared<Shared>()) {
  if (!agent_ || !cb_) throw InvalidArgument("a TorchAgent needs an agent and a request callback");
  shared_->options = options;
  shared_->agent = agent_;
  shared_->streams = agent_->streams();
  for (const Device device : agent_->options().devices)
    shared_->devices.push_back(detail::torch_device(device));
  agent_->handle_async(MessageType::TORCH_CALL, [this](Message request, Responder& responder) {
    const ScopedCount busy(shared_->busy_threads);
    shared_->options.run_task([&] { serve(std::move(request), responder); });
  });
}

// The base's destructor would call `shutdownImpl` when this part is gone.
TorchAgent::~TorchAgent() { shutdown(); }

void TorchAgent::startImpl() {
  if (isCurrentRpcAgentSet() && getCurrentRpcAgent().get() == this) {
    detail::reopen_references(getCurrentRpcAgent());
    if (workers_.empty() || shared_->options.fresh_ids) detail::draw_fresh_ids();
  }
  workers_.empty() ? agent_->start_open(workerInfo_.id_) : agent_->start(workers_);
  started_ = true;
}

void TorchAgent::shutdownImpl() { agent_->shutdown(); }

void TorchAgent::join(bool leaving, float seconds) {
  const InterruptCheck check = shared_->options.interrupt_check();
  leaving ? agent_->join(to_timeout(seconds), check) : agent_->sync(to_timeout(seconds), check);
}

void TorchAgent::sync() { join(false, 0); }

void TorchAgent::expect_wait(bool expected) {
  wait_expected = expected;
  earlier_reference_id = detail::next_reference_id();
}

c10::intrusive_ptr<JitFuture> TorchAgent::send(const torch_rpc::WorkerInfo& to, TorchMessage message,
                                               float seconds, const torch_rpc::DeviceMap& device_map) {
  if (!message->isRequest()) throw InvalidArgument("only a request can be sent");
  const TorchType type = message->type();
  const WorkerInfo& callee = agent_->worker(static_cast<WorkerId>(to.id_));
  // In an open group the id may have passed to another worker.
  if (callee.name != to.name_) throw PeerLost("peer lost: worker \"" + to.name_ + "\" is not in the group");

  // Torch sends bookkeeping from destructors and under locks, so it must not wait for room. It needs no
  // deadline, since it ends when the peer is lost.
  Delivery delivery{.urgent = ack_type_for(type).has_value()};
  // Torch keeps a reference that it has sent until the callee has read it, so such a call has to arrive even
  // after its time-out. `serve` drops it then.
  const std::int64_t reference_id = detail::next_reference_id();
  const bool has_references =
      !delivery.urgent && std::exchange(earlier_reference_id, reference_id) != reference_id;
  delivery.runs_late = delivery.arrives_late = has_references;
  const double default_seconds = std::chrono::duration<double>(getRpcTimeout()).count();
  Timeout timeout = delivery.urgent
                        ? Timeout()
                        : to_timeout(seconds == torch_rpc::kUnsetRpcTimeout ? default_seconds : seconds);
  if (has_references) shared_->await_creations(callee.id, timeout);
  if (!device_map.empty()) delivery.device_map.emplace();
  for (const auto& [source, target] : device_map)
    delivery.device_map->emplace(detail::device_in_map(source), detail::device_in_map(target));
  const bool awaited = type == TorchType::PYTHON_RREF_FETCH_CALL ||
                       type == TorchType::SCRIPT_RREF_FETCH_CALL ||
                       (!delivery.urgent && std::exchange(wait_expected, false));

  auto future = c10::make_intrusive<JitFuture>(c10::AnyClassType::get(), shared_->devices);
  ScopedCount active(shared_->client_calls);
  send_check = shared_->options.interrupt_check();
  Message request = awaited && !has_references ? wrap(MessageType::TORCH_CALL, *message)
                                               : wrap_snapshot(*agent_, MessageType::TORCH_CALL, *message,
                                                               !has_references || !timeout);
  const PendingCall call = agent_->call(callee.id, std::move(request),
                                        {.timeout = timeout, .wait_for_room = wait_for_room}, delivery);
  if (has_references && may_make_reference(type) && !call.released.done())
    shared_->note_creation(callee.id, call.released);
  const Future<Message>& response = call.result;
  if (awaited) {
    try {
      response.wait(shared_->options.interrupt_check());
    } catch (...) {
      agent_->reclaim(call);
      throw;
    }
    // The future has no callbacks yet, so no other code runs on this thread.
    shared_->complete(*future, type, response);
    return future;
  }
  auto finish = [shared = shared_, future, type,
                 active = std::move(active)](const Future<Message>& done) mutable {
    active.end();
    shared->options.run_task([&] { shared->complete(*std::exchange(future, {}), type, done); });
  };
  if (!is_bookkeeping(type)) {
    response.on_done(std::move(finish));
    return future;
  }
  FutureAccess::on_unlock(response, [shared = shared_, future, type,
                                     finish = std::move(finish)](const Future<Message>& done) mutable {
    if (done.failure() || detail::count_callbacks(*future) > 1) return done.on_done(std::move(finish));
    shared->complete(*future, type, done);
  });
  return future;
}

void TorchAgent::serve(Message request, Responder& responder) {
  ScopedCount active(shared_->server_calls);
  std::vector<c10::Stream> streams;
  for (const c10::Device device : shared_->devices)
    streams.push_back(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  TorchMessage inner = unwrap(request);
  request = {};
  const TorchType type = inner->type();
  if (responder.expired()) {
    const Error late = to_torch_error(type, TimedOut("it was dropped before it had started"));
    detail::drop_expired(*inner, shared_->options, late);
    shared_->repeat_early_deletes();
    late.raise();
  }
  if (type == TorchType::RREF_USER_DELETE) shared_->early_deletes.note(inner);
  const std::int64_t reference_id = detail::next_reference_id();
  const c10::intrusive_ptr<JitFuture> result = (*cb_)(*inner, std::move(streams));
  // An argument that is returned needs no copy, if nothing else has it.
  inner.reset();

  auto served = std::make_shared<ServedRequest>(
      ServedRequest{shared_, agent_->borrow(), std::move(responder), std::move(active)});
  if (!result->completed()) served->deferred.emplace(shared_->deferred_calls);
  result->addCallback([shared = shared_, served = std::move(served), type, reference_id](JitFuture& done) {
    if (served->responder.expired() && detail::next_reference_id() != reference_id && done.hasValue()) {
      // On a thread of its own, since this one may hold the GIL. A shutdown waits for the answer.
      served->agent.post([shared, served, late = done.value().toCustomClass<torch_rpc::Message>()] {
        shared->options.run_task([&] { detail::drop_late_result(*late, shared->options); });
        served->respond(Message::exception("its caller has timed out"));
      });
    } else {
      served->answer(done);
    }
    if (may_make_reference(type)) shared->repeat_early_deletes();
  });
}

const torch_rpc::WorkerInfo& TorchAgent::as_torch(const WorkerInfo& worker) const {
  const std::lock_guard lock(mutex_);
  return known_.try_emplace(&worker, worker.name, std::int64_t{worker.id}).first->second;
}

const torch_rpc::WorkerInfo& TorchAgent::getWorkerInfo(const std::string& name) const {
  return as_torch(agent_->worker(name));
}

const torch_rpc::WorkerInfo& TorchAgent::getWorkerInfo(torch_rpc::worker_id_t id) const {
  if (id < 0) throw InvalidArgument("could not find destination worker with id " + std::to_string(id));
  return as_torch(agent_->worker(static_cast<WorkerId>(id)));
}

std::vector<torch_rpc::WorkerInfo> TorchAgent::getWorkerInfos() const {
  std::vector<torch_rpc::WorkerInfo> infos;
  for (const WorkerInfo& worker : started_ ? agent_->workers() : workers_)
    infos.emplace_back(worker.name, std::int64_t{worker.id});
  if (infos.empty()) infos.push_back(workerInfo_);
  return infos;
}

torch_rpc::DeviceMap TorchAgent::getDeviceMap(const torch_rpc::WorkerInfo& to) const {
  torch_rpc::DeviceMap map;
  const auto& maps = agent_->options().device_maps;
  if (const auto found = maps.find(to.name_); found != maps.end()) {
    for (const auto& [source, target] : found->second)
      map.emplace(detail::torch_device(source), detail::torch_device(target));
  }
  return map;
}

const std::vector<c10::Device>& TorchAgent::getDevices() const { return shared_->devices; }

std::unordered_map<std::string, std::string> TorchAgent::getMetrics() {
  const auto threads = static_cast<std::int64_t>(agent_->options().handler_threads);
  std::unordered_map<std::string, std::string> metrics{
      {"agent.thread_pool_size", std::to_string(threads)},
      {"agent.num_idle_threads", std::to_string(std::max<std::int64_t>(threads - shared_->busy_threads, 0))},
      {"agent.client_active_calls", std::to_string(shared_->client_calls)},
      {"agent.server_active_calls", std::to_string(shared_->server_calls)},
      {"agent.server_active_async_calls", std::to_string(shared_->deferred_calls)},
  };
  if (isGILProfilingEnabled()) {
    const auto waits = static_cast<double>(std::max<std::int64_t>(shared_->gil_waits, 1));
    metrics["agent.gil_average_wait_time_us"] =
        std::to_string(static_cast<double>(shared_->gil_microseconds) / waits);
  }
  return metrics;
}

void TorchAgent::addGilWaitTime(std::chrono::microseconds waited) {
  shared_->gil_microseconds += waited.count();
  ++shared_->gil_waits;
}

}  // namespace tensorway::rpc
