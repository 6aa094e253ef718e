#include "tensorway/rpc/agent.h"

#include "agent_core.h"
#include "barrier.h"
#include "tensorway/detail/handle.h"

namespace tensorway::rpc {
namespace {

using tensorway::detail::alive;

Failure pass_barrier(detail::AgentCore& core, bool joining, Timeout timeout, InterruptCheck check) {
  if (core.engine().on_own_thread()) {
    throw InvalidArgument("a handler or callback cannot wait for all calls to end, since it is part of one");
  }
  if (core.worker_table().open() && !joining)
    throw InvalidArgument("a group without a fixed size has no barrier, since nobody knows whom to wait for");
  detail::Barrier barrier(core, joining, timeout, check);
  Failure failure = barrier.pass();
  // Shut down before `barrier` is destroyed. Otherwise a second thread in `join` would start a barrier that
  // no other worker enters.
  if (joining) failure && failure->kind() == ErrorKind::kTimedOut ? core.close() : core.shutdown();
  return failure;
}

}  // namespace

Agent::Agent(std::string name, Registry registry, Config config, const AgentOptions& options)
    : core_(detail::AgentCore::create(std::move(name), std::move(registry), std::move(config), options)) {}

Agent::Agent(Agent&& other) noexcept = default;

Agent& Agent::operator=(Agent&& other) noexcept {
  Agent taken(std::move(other));
  std::swap(core_, taken.core_);
  std::swap(borrowed_, taken.borrowed_);
  return *this;
}

Agent::~Agent() {
  if (core_ && !borrowed_ && !core_->engine().inherited()) shutdown();
}

Agent Agent::borrow() const { return alive(core_).borrow(); }

const std::string& Agent::url() const { return alive(core_).url(); }
const Config& Agent::config() const { return alive(core_).context()->config(); }
const AgentOptions& Agent::options() const { return alive(core_).placement().options(); }

void Agent::handle(MessageType request, Handler handler) {
  alive(core_).add_handler(request, detail::AnyHandler(std::in_place_type<Handler>, std::move(handler)));
}

void Agent::handle_async(MessageType request, AsyncHandler handler) {
  alive(core_).add_handler(request, detail::AnyHandler(std::in_place_type<AsyncHandler>, std::move(handler)));
}

void Agent::handle_one_way(MessageType type, OneWayHandler handler) {
  alive(core_).add_handler(type, detail::AnyHandler(std::in_place_type<OneWayHandler>, std::move(handler)));
}

void Agent::on_member_change(std::function<void(const MemberEvent&)> callback) {
  alive(core_).on_member_change(std::move(callback));
}

void Agent::start(std::vector<WorkerInfo> workers) { alive(core_).start(std::move(workers), false); }

void Agent::extend(std::vector<WorkerInfo> workers) {
  detail::WorkerTable& worker_table = alive(core_).worker_table();
  if (worker_table.open()) throw InvalidArgument("an open group grows by introduce");
  const Engine::Lock lock(core_->engine());
  for (WorkerInfo& worker : workers) worker_table.add_unique(std::move(worker));
}

void Agent::start_open(WorkerId id) { alive(core_).start({{core_->context()->name(), id, url()}}, true); }

void Agent::introduce(const std::vector<std::string>& urls, Timeout timeout, InterruptCheck check) {
  if (!alive(core_).worker_table().open())
    throw InvalidArgument("only an open group takes new members; use start_open");
  core_->open_group().introduce(urls, timeout, check);
}

const WorkerInfo& Agent::self() const { return alive(core_).worker_table().self().info; }
const WorkerInfo& Agent::worker(std::string_view name) const {
  return alive(core_).worker_table().at(name).info;
}
const WorkerInfo& Agent::worker(WorkerId id) const { return alive(core_).worker_table().at(id).info; }
std::vector<WorkerInfo> Agent::workers() const { return alive(core_).workers(); }

PendingCall Agent::call(WorkerId to, Message request, const SendOptions& options, const Delivery& delivery) {
  return alive(core_).call(to, std::move(request), options, delivery);
}

Future<bool> Agent::cancel(const PendingCall& call) { return alive(core_).cancel(call); }

void Agent::reclaim(const PendingCall& call) { alive(core_).reclaim(call); }

void Agent::announce_failure(std::string_view cause, Clock::duration timeout) {
  alive(core_).announce_failure(cause, timeout);
}

Operation<void> Agent::post(WorkerId to, Message message, const SendOptions& options) {
  return alive(core_).post(to, std::move(message), options);
}

Reference Agent::own(std::shared_ptr<Value> value) { return alive(core_).own(std::move(value)); }
Reference Agent::reserve(WorkerId owner) { return alive(core_).reserve(owner, /*actor=*/false); }
void Agent::set_tracer(Tracer tracer) { alive(core_).set_tracer(std::move(tracer)); }

std::size_t Agent::collect_cycles(Timeout timeout, InterruptCheck check) {
  return alive(core_).cycles().collect(timeout, check);
}

void Agent::sync(Timeout timeout, InterruptCheck check) {
  if (const Failure failure = pass_barrier(alive(core_), false, timeout, check)) failure->raise();
}

void Agent::join(Timeout timeout, InterruptCheck check) {
  if (!alive(core_).started()) return shutdown();
  const Failure failure = pass_barrier(*std::shared_ptr(core_), true, timeout, check);
  // `Closed` means that this worker had joined or shut down already.
  if (failure && failure->kind() != ErrorKind::kClosed) failure->raise();
}

void Agent::shutdown() {
  if (core_) std::shared_ptr(core_)->shutdown();
}

std::optional<PipeInfo> Agent::pipe_info(WorkerId to) const { return alive(core_).pipe_info(to); }

const std::shared_ptr<Streams>& Agent::streams() const { return alive(core_).placement().streams(); }

Context Agent::context() const { return alive(core_).context()->borrow(); }

void Agent::post(Callback<void()> task) const {
  auto on_streams = [streams = streams(), task = std::move(task)] {
    const Streams::Scope scope(*streams);
    task();
  };
  const Engine::Lock lock(engine());
  engine().post(Engine::Queue::kHandlers, std::move(on_streams), /*awaited=*/true);
}

void Agent::after(Clock::duration delay, Callback<void()> task) const {
  Engine& own = engine();
  const Engine::Lock lock(own);
  // A timer's action runs under the lock, so it only queues the task.
  own.start_timer(delay, [&own, task = std::move(task)]() mutable {
    own.post(Engine::Queue::kContinuations, std::move(task));
  });
}

bool Agent::inherited() const { return engine().inherited(); }

Engine& Agent::engine() const { return alive(core_).engine(); }

}  // namespace tensorway::rpc
