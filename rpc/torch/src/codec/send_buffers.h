#pragma once

#include <optional>

#include "tensorway/rpc/agent.h"
#include "tensorway/torch/detail/updates.h"

namespace tensorway::rpc::detail {

/// Keeps the allocation that a storage has now: see `hold_storage`. `keeper` keeps the storage itself.
std::shared_ptr<void> hold_allocation(const c10::Storage& storage, std::shared_ptr<void> keeper);
std::shared_ptr<void> hold_allocation(const c10::Storage& storage);

/// Makes the buffers that one message is sent from. By default they point into its tensors' own memory.
class SendBuffers {
 public:
  SendBuffers() = default;

  /// Makes later buffers copies instead, except of memory that is borrowed or that only the message can
  /// reach. It tells that by counting owners, so take no further reference to `tensors` before this.
  /// `temporaries` is as in `UnencodedMessage`. If anything must be copied, optimizers' steps wait until this
  /// object is destroyed.
  void snapshot(const Agent& agent, std::span<const at::Tensor> tensors,
                std::span<const at::Tensor> temporaries = {}, bool honor_borrowed = true);

  /// The bytes from `begin` to `end` of one of the tensors' storages.
  Buffer buffer_for(const c10::Storage& storage, std::int64_t begin, std::int64_t end);
  /// All of a storage that was made for the message.
  Buffer own_storage(const c10::Storage& storage);

  /// For `Message::private_bytes`.
  [[nodiscard]] std::size_t private_bytes() const { return private_bytes_; }

 private:
  /// `kOwn`: only the message has the storage. `kHold`: send from the user's memory, and keep that allocated.
  /// `kCopy`: send a snapshot.
  enum class Mode : std::uint8_t { kOwn, kHold, kCopy };

  [[nodiscard]] Mode mode_of(const c10::Storage& storage) const;
  std::shared_ptr<void> keeper_of(const c10::Storage& storage);
  Buffer own_buffer(const c10::Storage& storage, std::int64_t begin, std::int64_t end);
  Buffer copy(const c10::Storage& storage, std::int64_t begin, std::int64_t end);

  const Agent* agent_ = nullptr;
  /// The message's storages, sorted by address, and the mode of each. Any other storage is copied.
  c10::SmallVector<const c10::StorageImpl*, 4> storages_;
  c10::SmallVector<Mode, 4> modes_;
  std::optional<ParameterRead> parameter_read_;
  /// One owner for all of the message's storages on the CPU.
  std::shared_ptr<c10::SmallVector<c10::Storage, 4>> kept_;
  std::size_t private_bytes_ = 0;
};

/// `attach_tensors` with buffers from `send_buffers`.
void attach_tensors(Message& message, std::span<const at::Tensor> tensors, SendBuffers& send_buffers);

}  // namespace tensorway::rpc::detail
