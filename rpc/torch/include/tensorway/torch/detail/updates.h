#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <thread>
#include <vector>

// Locks that keep other threads from seeing parameters halfway through an optimizer's step. They are
// process-wide, as the parameters are.

namespace tensorway::rpc::detail {

/// An exclusive lock on the `.grad` fields of some leaves. A holder never waits for more leaves, so these
/// locks cannot deadlock. Use it without the GIL.
class GradLock {
 public:
  /// Recursive: leaves that this thread has locked already count as free.
  GradLock() = default;
  GradLock(const GradLock&) = delete;
  GradLock& operator=(const GradLock&) = delete;
  ~GradLock() { release_all(); }

  [[nodiscard]] bool try_add(const at::Tensor& leaf);
  /// Only while this holds no leaf: waits until all of `leaves` are free at once.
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
class ParameterRead {
 public:
  explicit ParameterRead(std::span<const c10::StorageImpl* const> read);
  ParameterRead(const ParameterRead&) = delete;
  ParameterRead& operator=(const ParameterRead&) = delete;
  ~ParameterRead();

  /// Makes the next update wait for `stream`, on which a copy of a parameter has been enqueued.
  static void note_stream(c10::Stream stream);

  /// Sets the function through which a thread waits for an update. Python's releases the GIL.
  static void set_waiter(void (*waiter)(c10::function_ref<void()> wait));

  const std::span<const c10::StorageImpl* const> storages;
};

}  // namespace tensorway::rpc::detail
