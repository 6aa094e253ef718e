#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/context.h"
#include "tensorway/rpc/detail/call_details.h"
#include "tensorway/rpc/detail/item_stream.h"
#include "tensorway/rpc/message.h"
#include "tensorway/rpc/streams.h"

namespace tensorway::rpc {

namespace detail {
class AgentCore;
class RequestDispatcher;
template <typename T>
class LockingPromise;
struct IncomingRequest;
}  // namespace detail

struct WorkerInfo {
  std::string name;
  WorkerId id = 0;
  std::string url;
};

/// A change in another worker's state, as this worker sees it.
struct MemberEvent {
  enum class Change {
    kJoined,     ///< A worker of this name is known for the first time: by a pipe, or from an open group.
    kLeft,       ///< It has shut down.
    kLost,       ///< It has died, or was given up.
    kReturned,   ///< The same agent is back, with its memory.
    kRestarted,  ///< Another agent has taken the name over.
  };

  WorkerInfo worker;
  Change change = Change::kJoined;
  /// Drawn at random by each agent, so all workers see the same.
  std::uint64_t incarnation = 0;
  /// How many times this worker has come into contact with a worker of that name, from 1.
  std::uint64_t epoch = 0;
  /// Why the worker was lost. For `kLeft`, the cause that it gave to `Agent::announce_failure`, if any.
  std::string reason;
};

/// From the caller's devices to the callee's, 1-to-1. The CPU may be on either side of an entry; without one
/// of its own, a CPU tensor stays on the CPU.
using DeviceMap = std::map<Device, Device>;

struct AgentOptions {
  /// As for `Context::listen`.
  std::string url{};
  /// How many handlers may run at once. A handler that waits for a call of its own does not count, so calls
  /// nest to any depth. While 512 handlers wait like that, only requests sent by handlers and callbacks are
  /// started.
  std::size_t handler_threads = 16;
  /// By the callee's name. A map sets the `target` of a request's tensors, and its inverse that of the
  /// response's. A tensor on a device that it lacks fails the call.
  std::map<std::string, DeviceMap> device_maps{};
  /// Where others may send tensors, and handlers get streams. This worker's own ends of `device_maps` need
  /// not be listed. No other device is ever touched.
  std::vector<Device> devices{};
  /// Provides the tensors' streams and allocates the device memory in which they arrive. It must outlive the
  /// agent and its `streams()`. By default the registry's driver, which is loaded when a device is first
  /// used.
  DeviceRuntime* runtime = nullptr;
};

/// Options of one call, for services that are built on the agent.
struct Delivery {
  /// Replaces the agent's map to the callee, as for gradients that go back the way that their tensors came.
  std::optional<DeviceMap> device_map{};
  /// Sends the request even if the pipe's queue is full, as a response is sent. For small bookkeeping
  /// messages, whose sender can neither wait nor fail.
  bool urgent = false;
  /// The callee runs it even if its time-out has passed before it could start. `Responder::expired` tells.
  bool runs_late = false;
  /// Where the last tensors of a response that is `in_place` land, after the work that the targets' streams
  /// have now. If their sizes or devices differ, the call fails with `InvalidArgument` and nothing is
  /// written. The result comes only once writes have stopped; a time-out stops them.
  std::vector<Buffer> targets{};
  /// Runs once writes to `targets` have stopped, before the result, on any thread. It must be short.
  std::function<void()> on_written{};
  /// A time-out does not take the request's tensors back, so the callee gets it whole. Nobody may write them
  /// before the release.
  bool arrives_late = false;
  /// Set by tensorway's own front ends.
  detail::CallDetails details{};
};

/// A call under way, with the id that `Agent::cancel` and `Agent::reclaim` need.
struct PendingCall : Operation<Message> {
  MessageId id = 0;
  detail::ItemStream items{};
};

/// The right to answer one request, from any thread and at any later time. Dropping it unused answers
/// `EXCEPTION`, so that no caller is left waiting.
class Responder {
 public:
  Responder(Responder&& other) noexcept;
  Responder& operator=(Responder&& other) noexcept;
  ~Responder();

  [[nodiscard]] const WorkerInfo& caller() const;
  /// Whether the caller is known to have timed out, so that it will discard the response.
  [[nodiscard]] bool expired() const;

  /// Never blocks. `response` has the request's response type or is an `EXCEPTION`; if it has not, or cannot
  /// be sent, the caller gets an `EXCEPTION` that says why. Returns the release of its tensors.
  Future<void> respond(Message response);

 private:
  friend class detail::RequestDispatcher;
  explicit Responder(std::shared_ptr<detail::IncomingRequest> request);

  std::shared_ptr<detail::IncomingRequest> request_;
};

/// Handlers run on the agent's threads. One that throws before the request is answered answers `EXCEPTION`.
/// Each runs in a `Streams::Scope`; the request's tensors carry those streams, and are ready for use on them.
using Handler = std::function<Message(Message request, const WorkerInfo& caller)>;
/// May move from `responder` to answer after it has returned.
using AsyncHandler = std::function<void(Message request, Responder& responder)>;
/// What it throws is logged.
using OneWayHandler = std::function<void(Message message, const WorkerInfo& sender)>;

/// One worker of a group: sends typed messages to the others and runs a handler for each that it gets.
/// Any thread may use it. In a forked child it behaves as an inherited `Context` does.
///
/// Construct it, share `url()`, register handlers, then `start` or `start_open`. Messages that come early are
/// held.
class Agent {
 public:
  /// Listens at once. `name` is 1 to 127 of the characters A-Z, a-z, 0-9, '-', '_' and ':'.
  Agent(std::string name, Registry registry, Config config = Config::load(),
        const AgentOptions& options = {});
  Agent(Agent&& other) noexcept;
  Agent& operator=(Agent&& other) noexcept;
  /// Calls `shutdown`.
  ~Agent();

  /// Another handle to this agent, whose destructor does not shut it down. For handlers, and whatever else
  /// may outlive the owning handle.
  [[nodiscard]] Agent borrow() const;

  [[nodiscard]] const std::string& url() const;
  [[nodiscard]] const Config& config() const;
  /// The options as given, except that `devices` lists all of this worker's devices, sorted.
  [[nodiscard]] const AgentOptions& options() const;

  /// One handler per type, before `start`.
  void handle(MessageType request, Handler handler);
  void handle_async(MessageType request, AsyncHandler handler);
  void handle_one_way(MessageType type, OneWayHandler handler);

  /// Before `start`. Events come in order, one at a time, on the agent's threads, until it shuts down.
  void on_member_change(std::function<void(const MemberEvent&)> callback);

  /// Starts a fixed group. `workers` lists all of it, this worker included, with unique names and ids. Dials
  /// nobody yet.
  void start(std::vector<WorkerInfo> workers);

  /// After `start`: adds workers to a group that uses neither `sync` nor `join`. Each must be added before it
  /// calls this one. Throws `InvalidArgument` if a name or id is taken.
  void extend(std::vector<WorkerInfo> workers);

  /// In place of `start`: makes this worker an open group of one, which others may join and leave at any
  /// time.
  void start_open(WorkerId id);

  /// Merges this worker into the open group of whoever listens at the URLs, which are tried in order. Returns
  /// once each member that can be reached knows it, and it them. Pipes to most of them are dialled only by
  /// the first call. Throws `InvalidArgument` if a living member has its name or id, and as `Pipe::connected`
  /// does if nobody answers; then it is still a group of one.
  void introduce(const std::vector<std::string>& urls, Timeout timeout = {}, InterruptCheck check = nullptr);

  /// After `start`; the references last as long as the agent. An unknown worker is an `InvalidArgument`.
  [[nodiscard]] const WorkerInfo& self() const;
  [[nodiscard]] const WorkerInfo& worker(std::string_view name) const;
  [[nodiscard]] const WorkerInfo& worker(WorkerId id) const;
  /// By id. Of an open group, this worker and those that it believes to be alive.
  [[nodiscard]] std::vector<WorkerInfo> workers() const;

  /// Sends a request, to this worker itself too. The result is the response; an `EXCEPTION` response fails it
  /// with `RemoteError`. Throws and waits for room as `Pipe::send` does. The handlers of one sender's lane
  /// run one at a time, in order, for as long as the pipe between the two lasts.
  /// A request whose time-out passes before its handler has started is dropped, once the callee hears of
  /// that. The error says whether it had started, for which the caller waits up to 0.2 s longer.
  PendingCall call(WorkerId to, Message request, const SendOptions& options = {},
                   const Delivery& delivery = {});

  /// Asks the callee's progress engine to drop the call. True means that it never runs, and fails with
  /// `Cancelled`. Otherwise it has started or is over, and goes on as if nothing had been asked.
  Future<bool> cancel(const PendingCall& call);

  /// For a caller that stops waiting, and will use its memory again. If the call may still read the request's
  /// tensors or write its targets, ends it as a time-out would, and returns once it no longer does.
  void reclaim(const PendingCall& call);

  /// Sends a one-way message. The result is that of `Pipe::send`: it does not tell whether the handler ran.
  /// If one on a lane is lost, to a time-out say, the callee refuses the later messages of that lane.
  Operation<void> post(WorkerId to, Message message, const SendOptions& options = {});

  /// After `start`. A reference to a value of this worker's.
  [[nodiscard]] Reference own(std::shared_ptr<Value> value);

  /// After `start`. A reference to a value that `owner` is yet to make. The first message that carries it
  /// must go there, and its handler sets the value. From then on it may be passed to anybody.
  [[nodiscard]] Reference reserve(WorkerId owner);

  /// Before `start`. Without one, the references in this worker's values count as held from outside.
  void set_tracer(Tracer tracer);

  /// Frees the group's values that are alive only through each other's references, and gives their number.
  /// The others need not call it, and go on working. After a shutdown it looks at this worker alone.
  std::size_t collect_cycles(Timeout timeout = {}, InterruptCheck check = nullptr);

  /// Returns once every worker has reached it, every call made before that has ended and every handler for
  /// those messages has returned, and likewise for all that those handlers sent. If a worker is gone, the
  /// others still wait for each other and then throw `PeerLost`. After `TimedOut` or an interrupt it may be
  /// called again. Not for a handler or callback, nor for an open group.
  void sync(Timeout timeout = {}, InterruptCheck check = nullptr);

  /// Serves until every worker has reached it and no call or callback is left anywhere, then calls
  /// `shutdown`, also when it throws as `sync` does; but after `TimedOut`, waiting for running handlers is
  /// left to the next `shutdown` or the destructor. If `check` throws, the agent stays up. Repeatable.
  ///
  /// An open group is left alone: once this worker's own calls have ended the others make no new ones to it,
  /// and it finishes those that it has.
  void join(Timeout timeout = {}, InterruptCheck check = nullptr);

  /// For a worker that is about to end: tells the others why, and waits up to `timeout` for them to hear it.
  /// They add `cause`, of which 4 KiB are kept, to their errors about this worker.
  void announce_failure(std::string_view cause, Clock::duration timeout);

  /// Stops without the others: pending and later calls fail with `Closed`, and queued handlers never run.
  /// Waits for running handlers and callbacks, ends the threads and drops the handlers. Repeatable.
  void shutdown();

  /// The pipe on which this worker calls `to`, if it has one.
  [[nodiscard]] std::optional<PipeInfo> pipe_info(WorkerId to) const;

  /// For work on the device tensors of a response, and for callbacks that want streams as handlers have.
  [[nodiscard]] const std::shared_ptr<Streams>& streams() const;

  /// The agent's context, for exposures, metrics and more pipes. Closing or dropping this handle does
  /// nothing. The CPU tensors of incoming messages come from its `allocate`, and may outlive the agent.
  [[nodiscard]] Context context() const;

  /// Runs `task` as a handler would run: on one of the agent's threads, in a `Streams::Scope`, and within
  /// `handler_threads`. What it throws is logged.
  void post(Callback<void()> task) const;

  /// Runs `task` on one of the agent's threads once `delay` has passed, however busy handlers and callbacks
  /// are. It must be short. It may be dropped unrun at shutdown, so its destructor must not use the agent.
  void after(Clock::duration delay, Callback<void()> task) const;

  /// Whether this is a forked child of the process that made the agent. There most methods throw `Closed`.
  [[nodiscard]] bool inherited() const;

 private:
  friend class detail::AgentCore;
  template <typename T>
  friend class detail::LockingPromise;
  explicit Agent(std::shared_ptr<detail::AgentCore> core) : core_(std::move(core)), borrowed_(true) {}

  [[nodiscard]] Engine& engine() const;

  std::shared_ptr<detail::AgentCore> core_;
  bool borrowed_ = false;
};

}  // namespace tensorway::rpc
