#include "autograd/backward.h"

#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "autograd/backward_pass.h"
#include "common/wire.h"
#include "tensorway/backend/attempt.h"
#include "tensorway/rpc/detail/locking_promise.h"

// A BACKWARD_AUTOGRAD_REQ holds a `BackwardHeader` and a `GradientBatch`: the numbers of send nodes and, in
// the second round, a gradient for each. It is answered once all the work that it has caused is done, on
// every worker, or at the first failure. So the root knows when a round is over, and learns of a dead worker
// from whoever was calling it.
//
// The response holds the kind and text of an error, or else `kReturned`. A batch for the requester may follow
// that, which saves a request in the other direction.

namespace tensorway::rpc::detail {
namespace {

using tensorway::detail::FutureAccess;

struct BackwardHeader {
  std::int64_t context = 0;
  std::uint64_t pass = 0;
  bool retain_graph = false;
  /// False in the first round, which only counts the gradients that will come.
  bool has_gradients = false;
  /// The route of the response. Empty at the root.
  std::optional<GradientRoute> response_route{};

  static BackwardHeader read(wire::Reader& in) {
    const auto device = [&in] { return Device{in.get<DeviceType>(), in.get<std::uint8_t>()}; };
    return {in.get<std::int64_t>(), in.get<std::uint64_t>(), in.get<bool>(), in.get<bool>(),
            GradientRoute{in.get<WorkerId>(), device(), device()}};
  }

  void write(wire::Writer out, WorkerId sender, const GradientRoute& route) const {
    out.put(context);
    out.put(pass);
    out.put(retain_graph);
    out.put(has_gradients);
    out.put(sender);
    for (const Device device : {route.remote_device, route.local_device}) {
      out.put(device.type);
      out.put(device.index);
    }
  }
};

void append_batch(UnencodedMessage& unencoded, const GradientBatch& batch) {
  wire::Writer out(unencoded.payload);
  for (const std::uint64_t number : batch.numbers) out.put(number);
  unencoded.tensors = batch.gradients;
  // A gradient that has another owner is never added to in place.
  unencoded.skip_snapshot = true;
}

/// This worker's work for one backward request, including the requests that it makes in turn. Any thread may
/// use it.
///
/// The work consists of parts: the request's own batch, and each request that this task sends, together with
/// the batch in its response. The task is done when all parts are.
class BackwardTask : public std::enable_shared_from_this<BackwardTask> {
 public:
  struct Hooks {
    /// Called once.
    Callback<void(const Failure&, const GradientBatch& for_requester)> done;
    /// Queues a task for a thread that may run the user's code.
    Callback<void(Task)> post;
  };

  BackwardTask(AutogradContextPtr context, const BackwardHeader& header, Hooks hooks)
      : context_(std::move(context)), header_(header), hooks_(std::move(hooks)) {}

  /// Runs the graph from `edges`, and then calls `finish_part`.
  void start_part(std::vector<Edge> edges, std::vector<at::Tensor> gradients) {
    const std::shared_ptr<BackwardPass> pass = context_->pass(header_.pass, header_.retain_graph);
    if (!header_.has_gradients)
      return finish_part(
          attempt(ErrorKind::kRemote, [&] { send_batches(pass->count(*context_, edges), true); }));
    pass->run(*context_,
              {.edges = std::move(edges),
               .gradients = std::move(gradients),
               .send_batches = [this](GradientBatches batches,
                                      bool last) { send_batches(std::move(batches), last); },
               .done = [self = shared_from_this()](const Failure& end) { self->finish_part(end); }});
  }

  void take_batch(wire::Reader numbers, std::vector<at::Tensor> gradients) {
    std::vector<Edge> edges;
    while (!numbers.at_end()) edges.push_back(context_->sent(numbers.get<std::uint64_t>()));
    if (header_.has_gradients)
      ::torch::autograd::validate_outputs(edges, gradients,
                                          [](const std::string& problem) { return problem; });
    for (at::Tensor& gradient : gradients) {
      // One tensor that was sent twice has become two that share memory, and each may be added to in place.
      if (gradients.size() > 1 && gradient.defined() &&
          (!gradient.has_storage() || gradient.storage().use_count() > 1)) {
        gradient = gradient.clone();
      }
    }
    start_part(std::move(edges), std::move(gradients));
  }

  void finish_part(const Failure& failure) {
    // A part that fails stays in `parts_`, so that no other part can report success first.
    if ((failure || --parts_ == 0) && !ended_.exchange(true))
      hooks_.done(failure, failure ? GradientBatch() : for_requester_);
  }

 private:
  void send_batches(GradientBatches batches, bool last) {
    if (last && parts_ == 1 && batches.size() == 1 && batches.begin()->first == header_.response_route) {
      for_requester_ = std::move(batches.begin()->second);
      return;
    }
    for (auto& entry : batches) send(entry.first, std::move(entry.second));
  }

  void send(const GradientRoute& route, GradientBatch batch) {
    Autograd& autograd = *context_->autograd;
    UnencodedMessage request{.type = MessageType::BACKWARD_AUTOGRAD_REQ};
    header_.write(wire::Writer(request.payload), autograd.agent.self().id, route);
    append_batch(request, batch);
    Delivery delivery{DeviceMap()};
    if (!route.local_device.is_cpu() || !route.remote_device.is_cpu())
      delivery.device_map->emplace(route.local_device, route.remote_device);
    const auto label = [this] { return header_.has_gradients ? "backward" : "backward#count"; };
    const PendingCall sent =
        call(autograd.agent, route.to, std::move(request), {.timeout = autograd.timeout}, label, delivery);
    ++parts_;
    // The callback keeps the gradients. While they have this second owner, nothing adds to them in place.
    FutureAccess::on_unlock(
        sent.result, [self = shared_from_this(), kept = std::move(batch)](const Future<Message>& response) {
          self->on_response(response);
        });
  }

  void on_response(const Future<Message>& response) {
    if (response.failure()) return finish_part(response.failure());
    hooks_.post([self = shared_from_this(), response] {
      if (const Failure failure =
              attempt(ErrorKind::kRemote, [&] { self->take_response(decode_response(response.get())); }))
        self->finish_part(failure);
    });
  }

  void take_response(DecodedMessage response) {
    wire::Reader in(response.payload);
    if (const auto kind = in.get_below(static_cast<ErrorKind>(8)); static_cast<char>(kind) != kReturned)
      return finish_part(Error(kind, std::string(response.payload.substr(1))));
    in.at_end() ? finish_part(std::nullopt) : take_batch(in, std::move(response.tensors));
  }

  const AutogradContextPtr context_;
  const BackwardHeader header_;
  const Hooks hooks_;
  std::atomic<std::size_t> parts_ = 1;
  std::atomic<bool> ended_ = false;
  /// The batch that goes back in the response. Only the last remaining part writes it.
  GradientBatch for_requester_;
};

/// Tasks for the thread that called `backward`, which runs this worker's part of the pass itself. That thread
/// waits on a future, not a condition variable, so that it polls the pipes meanwhile. Owned by its mutex.
class RootQueue {
 public:
  explicit RootQueue(const Agent& agent) : agent_(agent) {}

  void post(Task task) {
    std::unique_lock lock(mutex_);
    if (abandoned_) return;
    tasks_.push_back(std::move(task));
    std::optional<LockingPromise<void>> wake = std::exchange(wake_, {});
    lock.unlock();
    if (wake) wake->succeed();
  }

  void run_one(InterruptCheck check) {
    std::unique_lock lock(mutex_);
    while (tasks_.empty()) {
      const Future<void> woken = wake_.emplace(agent_).future();
      lock.unlock();
      woken.wait(check);
      lock.lock();
    }
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }

  /// Drops the queued tasks and all later ones, which would keep the queue alive in a cycle.
  void abandon() {
    std::deque<Task> tasks;
    const std::lock_guard lock(mutex_);
    abandoned_ = true;
    tasks.swap(tasks_);
  }

 private:
  const Agent& agent_;
  std::mutex mutex_;
  std::deque<Task> tasks_;
  std::optional<LockingPromise<void>> wake_;
  bool abandoned_ = false;
};

void run_round(const AutogradContextPtr& context, const BackwardHeader& header, std::vector<Edge> edges,
               std::vector<at::Tensor> gradients, InterruptCheck check) {
  const auto queue = std::make_shared<RootQueue>(context->autograd->agent);
  const auto abandon = c10::make_scope_exit([&] { queue->abandon(); });
  // Needs no lock: only the queue's tasks write it, and they run on this thread.
  bool over = false;
  const auto done = [queue, &over](const Failure& failure, const GradientBatch& /*for_requester*/) {
    queue->post([&over, failure] {
      if (failure) failure->raise();
      over = true;
    });
  };
  const auto post = [queue](Task task) { queue->post(std::move(task)); };
  std::make_shared<BackwardTask>(context, header, BackwardTask::Hooks{done, post})
      ->start_part(std::move(edges), std::move(gradients));
  while (!over) queue->run_one(check);
}

void check_root(const at::Tensor& root, std::size_t index) {
  const auto refuse = [index](const char* reason) {
    throw InvalidArgument("backward cannot start from root " + std::to_string(index) + ": " + reason);
  };
  if (!root.defined() || !root.requires_grad()) refuse("requires_grad not set on it");
  if (root.numel() != 1) refuse("it is not a scalar, all roots need to be scalar");
  if (!root.grad_fn()) refuse("it is a leaf, so it does not have a valid gradient function");
}

}  // namespace

void Autograd::backward(const AutogradContextPtr& context, std::span<const at::Tensor> roots,
                        bool retain_graph, InterruptCheck check) {
  if (roots.empty()) throw InvalidArgument("No tensors provided for gradient computation");
  std::vector<Edge> edges;
  std::vector<at::Tensor> ones;
  for (const at::Tensor& root : roots) {
    check_root(root, edges.size());
    edges.push_back(::torch::autograd::impl::gradient_edge(root));
    ones.push_back(at::ones_like(root));
  }
  BackwardHeader header{context->id, context->autograd->next_id(), retain_graph};
  run_round(context, header, edges, {}, check);
  header.has_gradients = true;
  run_round(context, header, std::move(edges), std::move(ones), check);
}

void serve_backward(Autograd& autograd, DecodedMessage request, Reply& reply) {
  wire::Reader in(request.payload);
  const BackwardHeader header = BackwardHeader::read(in);
  AutogradContextPtr context = autograd.at(header.context);
  const auto post = [owner = context->autograd, call_context = reply.call_context()](Task task) {
    owner->agent.post([call_context, task = std::move(task)] {
      const CallContext::Scope scope(call_context);
      task();
    });
  };
  const auto done = [reply = std::make_shared<Reply>(std::move(reply))](const Failure& failure,
                                                                        const GradientBatch& for_requester) {
    UnencodedMessage response{.type = MessageType::BACKWARD_AUTOGRAD_RESP, .payload = {kReturned}};
    append_batch(response, for_requester);
    if (failure) response.payload = static_cast<char>(failure->kind()) + std::string(failure->what());
    if (const Failure unsendable =
            attempt(ErrorKind::kRemote, [&] { reply->send(reply->make_response(std::move(response))); }))
      reply->fail(unsendable->what());
  };
  const auto task =
      std::make_shared<BackwardTask>(std::move(context), header, BackwardTask::Hooks{done, post});
  if (const Failure failure =
          attempt(ErrorKind::kRemote, [&] { task->take_batch(in, std::move(request.tensors)); }))
    task->finish_part(failure);
}

}  // namespace tensorway::rpc::detail
