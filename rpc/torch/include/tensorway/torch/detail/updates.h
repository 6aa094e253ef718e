#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <thread>
#include <vector>

// Keeps an optimizer's step apart from whatever else would use its parameters halfway through. The state is
// the process's, as the parameters are.

namespace tensorway::rpc::detail {

/// The sole right to put other gradients into some leaves' `.grad` for a while. It is never kept while more
/// is waited for, so claims cannot deadlock. Not under the GIL.
class GradLock {
 public:
  /// Leaves that another claim of this thread's has count as free.
  GradLock() = default;
  GradLock(const GradLock&) = delete;
  GradLock& operator=(const GradLock&) = delete;
  ~GradLock() { release_all(); }

  [[nodiscard]] bool try_add(const at::Tensor& leaf);
  /// For a claim that has none: waits until all are free at once.
  void add_all(std::span<const at::Tensor> leaves);
  void release(const at::Tensor& leaf);
  void release_all();

 private:
  const std::thread::id thread_ = std::this_thread::get_id();
  std::vector<const c10::TensorImpl*> leaves_;
};

/// While it lasts, no other thread copies these parameters into a message, or uses their `.grad` in a
/// backward pass. One thread at a time may have any. Not under the GIL.
class ParameterUpdate {
 public:
  explicit ParameterUpdate(std::span<const at::Tensor> parameters);
  ParameterUpdate(const ParameterUpdate&) = delete;
  ParameterUpdate& operator=(const ParameterUpdate&) = delete;
  ~ParameterUpdate();

 private:
  GradLock gradients_;
};

/// While it lasts, no `ParameterUpdate` of these storages is under way on another thread.
class BetweenUpdates {
 public:
  explicit BetweenUpdates(std::span<const c10::StorageImpl* const> read);
  BetweenUpdates(const BetweenUpdates&) = delete;
  BetweenUpdates& operator=(const BetweenUpdates&) = delete;
  ~BetweenUpdates();

  /// Has the next update follow the work of that stream, on which a copy of a parameter is enqueued.
  static void note_stream(c10::Stream stream);

  /// How a thread waits for an update. Python lets go of the GIL there.
  static void set_waiter(void (*waiter)(c10::function_ref<void()> wait));

  const std::span<const c10::StorageImpl* const> storages;
};

}  // namespace tensorway::rpc::detail
