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

void hand_on(const at::Tensor& tensor, c10::Stream from, c10::Stream to) {
  if (tensor.is_cpu() || from == to) return;
  // Or the event's calls would select the thread's previous device again, and make a context there.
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
  auto context = std::make_shared<AutogradContext>(shared_from_this(), static_cast<std::int64_t>(draw()), 0);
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
  Links links;
  decltype(gradients_) gradients;
  ended_ = true;
  const std::scoped_lock lock(gradients_mutex_, links_mutex_);
  std::swap(links, links_);
  gradients.swap(gradients_);
}

std::optional<Reference> AutogradContext::share_for(WorkerId callee) {
  {
    const std::lock_guard lock(links_mutex_);
    if (links_.shares[callee].arrived) return std::nullopt;
  }
  Reference share = autograd->agent.reserve(callee);
  const std::lock_guard lock(links_mutex_);
  links_.shares[callee].sent.push_back(share);
  return share;
}

void AutogradContext::on_shared(WorkerId callee) {
  const std::lock_guard lock(links_mutex_);
  links_.shares[callee].arrived = true;
}

void AutogradContext::add_sent(std::uint64_t number, Edge edge) {
  const std::lock_guard lock(links_mutex_);
  links_.sent.emplace(number, std::move(edge));
}

Edge AutogradContext::sent(std::uint64_t number) {
  const std::lock_guard lock(links_mutex_);
  const auto found = links_.sent.find(number);
  if (found == links_.sent.end())
    throw InvalidArgument("the autograd context has ended here since the forward pass, as a caller was lost");
  return found->second;
}

std::shared_ptr<Pass> AutogradContext::pass(std::uint64_t number, bool retain_graph) {
  const std::lock_guard lock(links_mutex_);
  std::shared_ptr<Pass>& pass = links_.passes[number];
  if (!pass) pass = std::make_shared<Pass>(number, retain_graph);
  return pass;
}

void AutogradContext::forget_pass(std::uint64_t number) {
  decltype(links_.passes)::node_type pass;
  const std::lock_guard lock(links_mutex_);
  pass = links_.passes.extract(number);
}

void AutogradContext::accumulate(const at::Tensor& leaf, const at::Tensor& gradient) {
  const c10::Stream stream = current_stream(gradient);
  const std::lock_guard lock(gradients_mutex_);
  Gradient& entry =
      gradients_.try_emplace(leaf.unsafeGetTensorImpl(), Gradient{leaf, {}, stream}).first->second;
  if (entry.sum.defined()) hand_on(entry.sum, std::exchange(entry.stream, stream), stream);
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
  hand_on(gradient.sum, gradient.stream, stream.value_or(current_stream(gradient.sum)));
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
    hand_on(entry.sum, entry.stream, current_stream(entry.sum));
    all.emplace_back(entry.leaf, entry.sum);
  }
  return all;
}

}  // namespace tensorway::rpc::detail
