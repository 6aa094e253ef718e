#include "autograd/context.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <random>

#include "autograd/backward_pass.h"
#include "common/device_memory.h"
#include "tensorway/torch/devices.h"

namespace tensorway::rpc::detail {
namespace {

thread_local AutogradContextPtr current_context;

std::uint64_t random_start() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(0, std::uint64_t{1} << 62)(entropy);
}

}  // namespace

c10::Stream current_stream(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, tensor.device());
  return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
}

void pass_to_stream(const at::Tensor& tensor, c10::Stream from, c10::Stream to) {
  if (tensor.is_cpu() || from == to) return;
  // Without this guard, the event's calls would switch back to the thread's previous device, and create a
  // context there.
  const c10::DeviceGuard guard(from.device());
  c10::Event done(from.device_type());
  done.record(from);
  done.block(to);
  const c10::impl::VirtualGuardImpl device(to.device_type());
  for (const c10::Storage& storage : storages_of(tensor))
    device.recordDataPtrOnStream(storage.data_ptr(), to);
}

AutogradContextPtr AutogradScope::current() {
  return current_context && !current_context->ended() ? current_context : nullptr;
}

AutogradContextPtr AutogradScope::exchange(AutogradContextPtr context) {
  return std::exchange(current_context, std::move(context));
}

Autograd::Autograd(Agent borrowed, Timeout limit, CodeRunner runner, LeafFinder finder)
    : agent(std::move(borrowed)),
      timeout(limit),
      run_code(std::move(runner)),
      find_leaves(std::move(finder)),
      next_number_(random_start()) {}

AutogradContextPtr Autograd::begin() {
  auto context =
      std::make_shared<AutogradContext>(shared_from_this(), static_cast<std::int64_t>(next_id()), 0);
  const std::lock_guard lock(mutex_);
  contexts_[context->id] = {context.get(), context};
  return context;
}

AutogradContextPtr Autograd::join(std::int64_t id, std::uint32_t depth) {
  const std::lock_guard lock(mutex_);
  auto& entry = contexts_[id];
  AutogradContextPtr context = entry.second.lock();
  if (!context) {
    context = std::make_shared<AutogradContext>(shared_from_this(), id, depth + 1);
    entry = {context.get(), context};
  }
  return context;
}

void Autograd::end(AutogradContext& context) {
  forget(context);
  context.end();
}

void Autograd::forget(const AutogradContext& context) {
  const std::lock_guard lock(mutex_);
  // A late call may have made another of the same id.
  if (const auto found = contexts_.find(context.id);
      found != contexts_.end() && found->second.first == &context)
    contexts_.erase(found);
}

std::int64_t Autograd::id_of(const AutogradContext& context) { return context.id; }

AutogradContextPtr Autograd::find(std::int64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = contexts_.find(id);
  return found == contexts_.end() ? nullptr : found->second.second.lock();
}

AutogradContextPtr Autograd::at(std::int64_t id) {
  if (AutogradContextPtr context = find(id)) return context;
  throw InvalidArgument("Could not find autograd context with id: " + std::to_string(id) + " on worker \"" +
                        agent.self().name + "\". It has ended, or no call was made to this worker in it");
}

Autograd::Gradients Autograd::gradients(AutogradContext& context) { return context.gradients(); }

void AutogradContext::end() {
  GraphState graph;
  decltype(gradients_) gradients;
  ended_ = true;
  const std::scoped_lock lock(gradients_mutex_, graph_mutex_);
  std::swap(graph, graph_);
  gradients.swap(gradients_);
}

std::optional<Reference> AutogradContext::new_reference_for(WorkerId callee) {
  {
    const std::lock_guard lock(graph_mutex_);
    if (graph_.references[callee].arrived) return std::nullopt;
  }
  Reference context_reference = autograd->agent.reserve(callee);
  const std::lock_guard lock(graph_mutex_);
  graph_.references[callee].sent.push_back(context_reference);
  return context_reference;
}

void AutogradContext::on_reference_arrived(WorkerId callee) {
  const std::lock_guard lock(graph_mutex_);
  graph_.references[callee].arrived = true;
}

void AutogradContext::add_sent(std::uint64_t number, Edge edge) {
  const std::lock_guard lock(graph_mutex_);
  graph_.sent.emplace(number, std::move(edge));
}

Edge AutogradContext::sent(std::uint64_t number) {
  const std::lock_guard lock(graph_mutex_);
  const auto found = graph_.sent.find(number);
  if (found == graph_.sent.end())
    throw InvalidArgument("the autograd context has ended here since the forward pass, as a caller was lost");
  return found->second;
}

std::shared_ptr<BackwardPass> AutogradContext::pass(std::uint64_t number, bool retain_graph) {
  const std::lock_guard lock(graph_mutex_);
  std::shared_ptr<BackwardPass>& pass = graph_.passes[number];
  if (!pass) pass = std::make_shared<BackwardPass>(number, retain_graph);
  return pass;
}

void AutogradContext::forget_pass(std::uint64_t number) {
  decltype(graph_.passes)::node_type pass;
  const std::lock_guard lock(graph_mutex_);
  pass = graph_.passes.extract(number);
}

void AutogradContext::accumulate(const at::Tensor& leaf, const at::Tensor& gradient) {
  const c10::Stream stream = current_stream(gradient);
  const std::lock_guard lock(gradients_mutex_);
  Gradient& entry =
      gradients_.try_emplace(leaf.unsafeGetTensorImpl(), Gradient{leaf, {}, stream}).first->second;
  if (entry.sum.defined()) pass_to_stream(entry.sum, std::exchange(entry.stream, stream), stream);
  ::torch::autograd::AccumulateGrad::accumulateGrad(leaf, entry.sum, gradient, /*num_expected_refs=*/1,
                                                    [&](at::Tensor&& sum) { entry.sum = std::move(sum); });
}

at::Tensor AutogradContext::take_gradient(const at::Tensor& leaf, std::optional<c10::Stream> stream) {
  decltype(gradients_)::node_type entry;
  {
    const std::lock_guard lock(gradients_mutex_);
    entry = gradients_.extract(leaf.unsafeGetTensorImpl());
  }
  if (entry.empty() || !entry.mapped().sum.defined()) return {};
  Gradient& gradient = entry.mapped();
  pass_to_stream(gradient.sum, gradient.stream, stream.value_or(current_stream(gradient.sum)));
  return std::move(gradient.sum);
}

void AutogradContext::put_gradient(const at::Tensor& leaf, const at::Tensor& gradient) {
  {
    const std::lock_guard lock(gradients_mutex_);
    if (gradients_.try_emplace(leaf.unsafeGetTensorImpl(), Gradient{leaf, gradient, current_stream(gradient)})
            .second)
      return;
  }
  accumulate(leaf, gradient);
}

Autograd::Gradients AutogradContext::gradients() {
  Autograd::Gradients all;
  const std::lock_guard lock(gradients_mutex_);
  all.reserve(gradients_.size());
  for (const auto& [key, entry] : gradients_) {
    if (!entry.sum.defined()) continue;
    pass_to_stream(entry.sum, entry.stream, current_stream(entry.sum));
    all.emplace_back(entry.leaf, entry.sum);
  }
  return all;
}

}  // namespace tensorway::rpc::detail
