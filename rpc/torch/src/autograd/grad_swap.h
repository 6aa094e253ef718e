#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "autograd/context.h"
#include "tensorway/torch/detail/updates.h"

namespace tensorway::rpc::detail {

/// Swaps a context's gradients into some leaves' `.grad`, for code that looks nowhere else, such as DDP and
/// hooks. At the end they go back to the context, as that code has left them, and each leaf has its own
/// `.grad` again.
///
/// Meanwhile it does the same for every leaf that a nested backward pass of torch's reaches from this thread,
/// as those of reentrant checkpoints do. The threads of such a pass may use it as well.
class GradSwap final : public c10::DebugInfoBase {
 public:
  class Scope;

  explicit GradSwap(AutogradContext& context) : context_(context) {}

  void add(const at::Tensor& leaf);
  [[nodiscard]] bool has(const at::Tensor& leaf);

  /// Call this after each node. Forgets the temporary leaves that the node made for a nested pass, and
  /// returns the other leaves that it reached and whose accumulators have hooks.
  std::vector<at::Tensor> end_node();

 private:
  struct Field {
    at::Tensor leaf;
    /// The leaf's own `.grad`.
    at::Tensor own{};
    /// The stream on which the leaf's gradient is accumulated.
    std::optional<c10::Stream> stream{};
  };

  static std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& node);
  void install(Field& field);
  void install_all();
  void restore_all(bool pass_is_over);

  AutogradContext& context_;
  std::mutex mutex_;
  GradLock grad_lock_;
  std::vector<Field> fields_;
  std::unordered_set<const c10::TensorImpl*> leaves_;
  /// How many of `fields_` were there before the node that runs now.
  std::size_t earlier_ = 0;
};

/// For the thread that runs a context's nodes.
class GradSwap::Scope {
 public:
  /// Waits until no other context or optimizer uses those leaves' `.grad`.
  Scope(AutogradContext& context, std::span<const at::Tensor> leaves);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// Gives the gradients back to the context. Without this they are lost.
  void finish(bool pass_is_over);

  const std::shared_ptr<GradSwap> fields;

 private:
  /// Torch's engine passes both of these on to the threads that run a nested pass.
  c10::DebugInfoGuard debug_info_;
  at::CallbackHandle callback_;
};

}  // namespace tensorway::rpc::detail
