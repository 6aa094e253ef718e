#include "autograd/backward_pass.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "tensorway/torch/devices.h"

namespace tensorway::rpc::detail {
namespace {

using ::torch::autograd::AccumulateGrad;
using ::torch::autograd::variable_list;

/// Runs `body` as the only node of a backward pass of torch's. Checkpointing, compiled graphs and hooks ask
/// torch about the pass that they are in.
void as_backward_pass(bool retain_graph, const Callback<void()>& body) {
  class WrapperNode final : public Node {
   public:
    explicit WrapperNode(const Callback<void()>& work) : work_(work) {}
    [[nodiscard]] std::string name() const override { return "DistributedBackward"; }

   private:
    variable_list apply(variable_list&& /*gradients*/) override {
      work_();
      return {};
    }
    const Callback<void()>& work_;
  };
  const at::Tensor token = at::empty({0}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  const NodePtr wrapper = make_node<WrapperNode>(body);
  ::torch::autograd::Engine::get_default_engine().execute({Edge(wrapper, wrapper->add_input_metadata(token))},
                                                          {token}, retain_graph, /*create_graph=*/false,
                                                          /*accumulate_grad=*/true);
}

at::Tensor sum_of(at::Tensor sum, const at::Tensor& more) {
  if (sum.layout() != at::kStrided) return more.add(sum);
  const bool sole_owner = sum.use_count() == 1 && sum.has_storage() && sum.storage().use_count() == 1 &&
                          !sum.is_nested() && !sum.key_set().has(c10::DispatchKey::ZeroTensor) &&
                          sum.is_non_overlapping_and_dense() && sum.key_set() == more.key_set();
  if (!sole_owner) return sum.add(more);
  sum.add_(more);
  return sum;
}

variable_list run_pre_hooks(Node& node, variable_list gradients) {
  for (const auto& hook : node.tensor_pre_hooks()) gradients = (*hook)(gradients);
  for (const auto& entry : node.retains_grad_hooks()) gradients = (*entry.second)(gradients);
  for (const auto& hook : node.pre_hooks()) gradients = (*hook)(gradients);
  return gradients;
}

/// The stream on which the forward pass made a node's input. Gradients for that input are summed there.
c10::Stream stream_of(const Node& node, std::size_t input, const at::Tensor& gradient) {
  const c10::Stream stream = node.input_metadata(input).stream();
  return stream.device() == gradient.device() ? stream : current_stream(gradient);
}

}  // namespace

GradientBatches BackwardPass::count(const AutogradContext& context, std::span<const Edge> edges) {
  GradientBatches batches;
  std::vector<const Edge*> open;
  for (const Edge& edge : edges) open.push_back(&edge);
  std::vector<const Edge*> others;
  std::unique_lock lock(mutex_);
  if (running_) throw InvalidMessage("malformed message: it adds to a backward pass that has begun");
  while (!open.empty()) {
    const Edge& edge = *open.back();
    const NodePtr& node = edge.function;
    open.pop_back();
    if (!node || pending_.try_emplace(node.get(), PendingNode{node}).first->second.missing++ > 0) continue;
    for (const Edge& next : node->next_edges()) open.push_back(&next);
    if (const auto* leaf = dynamic_cast<const AccumulateGrad*>(node.get())) {
      if (!node->post_hooks().empty()) hooked_leaves_.push_back(leaf->variable);
      continue;
    }
    const auto* received = dynamic_cast<const ReceiveNode*>(node.get());
    if (received == nullptr) {
      if (context.autograd->find_leaves) others.push_back(&edge);
      continue;
    }
    if (received->context != context.id) {
      throw InvalidArgument("the graph has a tensor that was received in another autograd context, " +
                            std::to_string(received->context) + "; detach what is kept from one to the next");
    }
    batches[{received->sender}].numbers.push_back(received->number);
  }
  // `find_leaves` may take the GIL.
  lock.unlock();
  for (const Edge* edge : others) {
    const std::vector<at::Tensor> leaves = context.autograd->find_leaves(*edge);
    if (leaves.empty()) continue;
    const std::lock_guard again(mutex_);
    if (running_) throw InvalidMessage("malformed message: it adds to a backward pass that has begun");
    hooked_leaves_.insert(hooked_leaves_.end(), leaves.begin(), leaves.end());
  }
  return batches;
}

void BackwardPass::run(AutogradContext& context, Job job) {
  for (const at::Tensor& gradient : job.gradients)
    job.streams.push_back(gradient.defined() ? current_stream(gradient)
                                             : c10::Stream(c10::Stream::DEFAULT, at::kCPU));
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  if (std::exchange(running_, true)) return;
  while (!jobs_.empty()) {
    {
      Job next = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      if (!failure_) run_job(context, next);
      if (failure_) {
        pending_.clear();
        ready_.clear();
        hooked_leaves_.clear();
      } else if (pending_.empty()) {
        context.forget_pass(number_);
      }
      next.done(failure_);
    }
    lock.lock();
  }
  running_ = false;
}

void BackwardPass::run_job(AutogradContext& context, Job& job) {
  const auto run_nodes = [&](GradSwap& fields) {
    GradientBatches batches;
    for (std::size_t index = 0; index < job.edges.size(); ++index)
      add_gradient(job.edges[index], std::move(job.gradients[index]), job.streams[index]);
    while (!ready_.empty()) {
      std::ranges::pop_heap(ready_, RunsLater());
      PendingNode next = std::move(ready_.back());
      ready_.pop_back();
      // Send the finished gradients before the next computing node, so that other workers can work meanwhile.
      if (next.node->sequence_nr() != UINT64_MAX && !batches.empty())
        job.send_batches(std::exchange(batches, {}), false);
      evaluate(context, fields, std::move(next), batches);
      for (at::Tensor& leaf : fields.end_node()) hooked_leaves_.push_back(std::move(leaf));
    }
    // Send these before the final callbacks of torch's pass, which may wait for other workers.
    job.send_batches(std::move(batches), /*last=*/hooked_leaves_.empty());
  };
  const auto fail = [&](const char* text) {
    const WorkerInfo& self = context.autograd->agent.self();
    failure_ = RemoteError("backward failed on worker \"" + self.name + "\". Error on Node " +
                           std::to_string(self.id) + ": " + text);
  };
  try {
    context.autograd->run_code([&] {
      GradSwap::Scope scope(context, hooked_leaves_);
      as_backward_pass(retain_graph_, [&] { run_nodes(*scope.fields); });
      scope.finish(/*pass_is_over=*/pending_.empty());
    });
  } catch (const c10::Error& error) {
    fail(error.what_without_backtrace());
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void BackwardPass::add_gradient(const Edge& edge, at::Tensor gradient, std::optional<c10::Stream> stream) {
  if (!edge.is_valid()) return;
  const auto found = pending_.find(edge.function.get());
  if (found == pending_.end()) throw InvalidMessage("a gradient has come that was not announced");
  PendingNode& pending = found->second;
  pending.gradients.resize(edge.function->num_inputs());
  if (gradient.defined()) {
    const c10::Stream target = stream_of(*edge.function, edge.input_nr, gradient);
    pass_to_stream(gradient, stream.value_or(current_stream(gradient)), target);
    if (edge.function->num_outputs() == 0 && !::torch::autograd::impl::is_tensor_stealable(gradient, 1))
      pending.shared = gradient;
    at::Tensor& sum = pending.gradients.at(edge.input_nr);
    const c10::OptionalStreamGuard guard(gradient.is_cpu() ? std::nullopt : std::optional(target));
    sum = sum.defined() ? sum_of(std::move(sum), gradient) : std::move(gradient);
  }
  if (--pending.missing > 0) return;
  ready_.push_back(std::move(pending));
  std::ranges::push_heap(ready_, RunsLater());
  pending_.erase(found);
}

void BackwardPass::evaluate(AutogradContext& context, GradSwap& fields, PendingNode ready,
                            GradientBatches& batches) {
  Node& node = *ready.node;
  const auto* received = dynamic_cast<const ReceiveNode*>(&node);
  // A gradient that leaves is sent from this thread's own streams.
  const c10::OptionalStreamGuard guard(received != nullptr ? std::nullopt : node.stream());
  for (std::size_t input = 0; input < ready.gradients.size(); ++input) {
    const at::Tensor& gradient = ready.gradients[input];
    if (gradient.defined())
      pass_to_stream(gradient, stream_of(node, input, gradient), current_stream(gradient));
  }
  variable_list inputs = run_pre_hooks(node, std::move(ready.gradients));
  const variable_list hooked = node.post_hooks().empty() ? variable_list() : inputs;

  const auto* leaf = dynamic_cast<const AccumulateGrad*>(&node);
  if (leaf != nullptr && ::torch::autograd::impl::post_acc_grad_hooks(leaf->variable) != nullptr)
    fields.add(leaf->variable);

  variable_list outputs;
  if (received != nullptr) {
    const at::Tensor& gradient = inputs.at(0);
    const bool placed = gradient.defined() && !gradient.is_meta();
    GradientBatch& batch =
        batches[placed ? GradientRoute{received->sender, device_of(gradient.device()), received->source}
                       : GradientRoute{received->sender}];
    batch.numbers.push_back(received->number);
    batch.gradients.push_back(gradient);
  } else if (leaf != nullptr && !fields.has(leaf->variable)) {
    if (inputs.at(0).defined() && leaf->variable.requires_grad())
      context.accumulate(leaf->variable, inputs[0]);
  } else {
    if (!retain_graph_) node.will_release_variables();
    outputs = node(std::move(inputs));
    ::torch::autograd::validate_outputs(node.next_edges(), outputs, [&](const std::string& problem) {
      return node.name() + " gave a wrong gradient: " + problem;
    });
  }
  for (const auto& hook : node.post_hooks()) outputs = (*hook)(outputs, hooked);
  if (!retain_graph_) node.release_variables();
  // A gradient that the node has passed through must not look shared, or its leaf would copy it.
  inputs.clear();
  for (std::size_t index = 0; index < node.num_outputs(); ++index)
    add_gradient(node.next_edge(index), std::move(outputs.at(index)));
}

}  // namespace tensorway::rpc::detail
