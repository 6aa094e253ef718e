#include "autograd/grad_swap.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "tensorway/torch/detail/borrowing.h"

namespace tensorway::rpc::detail {

GradSwap::Scope::Scope(AutogradContext& context, std::span<const at::Tensor> leaves)
    : fields(std::make_shared<GradSwap>(context)),
      debug_info_(c10::DebugInfoKind::PRODUCER_INFO, fields),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}))) {
  for (const at::Tensor& leaf : leaves) {
    if (fields->leaves_.insert(leaf.unsafeGetTensorImpl()).second) fields->fields_.push_back({leaf});
  }
  fields->earlier_ = fields->fields_.size();
  if (!leaves.empty()) fields->install_all();
}

GradSwap::Scope::~Scope() {
  at::removeCallback(callback_);
  const std::lock_guard lock(fields->mutex_);
  for (Field& field : std::exchange(fields->fields_, {})) field.leaf.mutable_grad() = std::move(field.own);
  fields->grad_lock_.release_all();
}

void GradSwap::Scope::finish(bool pass_is_over) {
  const std::lock_guard lock(fields->mutex_);
  fields->restore_all(pass_is_over);
  fields->fields_.clear();
}

std::unique_ptr<at::ObserverContext> GradSwap::before_node(const at::RecordFunction& /*node*/) {
  const NodePtr node = ::torch::autograd::get_current_node();
  const auto* accumulator = dynamic_cast<const ::torch::autograd::AccumulateGrad*>(node.get());
  auto* self = dynamic_cast<GradSwap*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
  if (accumulator != nullptr && self != nullptr) self->add(accumulator->variable);
  return nullptr;
}

bool GradSwap::has(const at::Tensor& leaf) {
  const std::lock_guard lock(mutex_);
  return leaves_.contains(leaf.unsafeGetTensorImpl());
}

void GradSwap::add(const at::Tensor& leaf) {
  const std::lock_guard lock(mutex_);
  if (!leaves_.insert(leaf.unsafeGetTensorImpl()).second) return;
  if (grad_lock_.try_add(leaf)) return install(fields_.emplace_back(Field{leaf}));
  // The thread that has locked this leaf may be waiting for one of ours. So release ours, and wait for all at
  // once.
  restore_all(/*pass_is_over=*/false);
  fields_.push_back({leaf});
  install_all();
}

void GradSwap::install(Field& field) {
  if (const NodePtr accumulator = ::torch::autograd::impl::try_get_grad_accumulator(field.leaf))
    field.stream = accumulator->stream();
  field.own = std::exchange(field.leaf.mutable_grad(), context_.take_gradient(field.leaf, field.stream));
}

void GradSwap::install_all() {
  std::vector<at::Tensor> leaves;
  leaves.reserve(fields_.size());
  for (const Field& field : fields_) leaves.push_back(field.leaf);
  grad_lock_.add_all(leaves);
  for (Field& field : fields_) install(field);
}

void GradSwap::restore_all(bool pass_is_over) {
  for (Field& field : fields_) {
    const at::Tensor gradient = std::exchange(field.leaf.mutable_grad(), field.own);
    if (!gradient.defined()) continue;
    if (field.stream) pass_to_stream(gradient, *field.stream, current_stream(gradient));
    // A view of a bucket of DDP's must stay so during the pass, and be copied before the next one overwrites
    // it.
    pass_is_over ? context_.accumulate(field.leaf, gradient) : context_.put_gradient(field.leaf, gradient);
  }
  grad_lock_.release_all();
}

std::vector<at::Tensor> GradSwap::end_node() {
  std::vector<at::Tensor> read;
  const std::lock_guard lock(mutex_);
  for (std::size_t index = fields_.size(); index-- > earlier_;) {
    const at::Tensor& leaf = fields_[index].leaf;
    if (has_only_owners(leaf, 1)) {
      grad_lock_.release(leaf);
      leaves_.erase(leaf.unsafeGetTensorImpl());
      std::swap(fields_[index], fields_.back());
      fields_.pop_back();
    } else if (const NodePtr accumulator = ::torch::autograd::impl::try_get_grad_accumulator(leaf);
               accumulator && !accumulator->post_hooks().empty()) {
      read.push_back(leaf);
    }
  }
  earlier_ = fields_.size();
  return read;
}

}  // namespace tensorway::rpc::detail
