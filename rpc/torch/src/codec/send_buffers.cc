#include "codec/send_buffers.h"

#include <ATen/MapAllocator.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <libshm.h>

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "common/device_memory.h"
#include "common/torch_state.h"
#include "tensorway/detail/storage_hold.h"
#include "tensorway/torch/detail/borrowing.h"
#include "tensorway/torch/detail/tensor_layout.h"

namespace tensorway::rpc::detail {
namespace {

using tensorway::detail::make_pooled;

/// Once a message has this many bytes of its own, the CPU's cache will not keep more until they are sent.
constexpr std::size_t kCachedBytes = std::size_t{16} << 20;

/// Copies with non-temporal stores, which do not first read what they overwrite. `memcpy` uses them only
/// where one copy alone is large. `target` is aligned.
void copy_past_cache(std::byte* target, const std::byte* source, std::size_t size) {
  std::size_t done = 0;
#ifdef __SSE2__
  if (size >= std::size_t{64} << 10) {
    for (; size - done >= sizeof(__m128i); done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done)));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(target + done, source + done, size - done);
}

bool is_shared_memory(const c10::StorageImpl& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  return at::MapAllocator::fromDataPtr(memory) != nullptr ||
         THManagedMapAllocator::fromDataPtr(memory) != nullptr;
}

/// A reference to a tensor that will be dropped once the message is sent, so nobody can write through it.
struct Owner {
  enum class Kind : std::uint8_t { kMessage, kTemporary, kView };

  const c10::StorageImpl* storage;
  const c10::TensorImpl* impl;
  const at::TensorBase* tensor;
  Kind kind;
  bool borrowed = false;
  bool unshared = false;

  [[nodiscard]] auto key() const { return std::pair(storage, impl); }
};

using Owners = c10::SmallVector<Owner, 8>;

void add_owners(Owners& owners, std::span<const at::Tensor> tensors, Owner::Kind kind) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.has_storage() ||
        tensor.key_set().has(c10::DispatchKey::Python)) {
      continue;
    }
    const CopyHint hint = copy_hint_of(tensor);
    owners.push_back({tensor.storage().unsafeGetStorageImpl(), tensor.unsafeGetTensorImpl(), &tensor, kind,
                      hint == CopyHint::kBorrowed, hint == CopyHint::kUnshared});
  }
}

/// Sorts `owners`, and adds the references from views to their bases.
void add_bases(Owners& owners) {
  const auto sort = [&] { std::ranges::sort(owners, {}, [](const Owner& owner) { return owner.key(); }); };
  sort();
  const std::size_t count = owners.size();
  for (std::size_t index = 0; index < count; ++index) {
    const Owner view = owners[index];
    if ((index == 0 || owners[index - 1].key() != view.key()) && view.tensor->is_view())
      owners.push_back({view.storage, base_of(*view.tensor).unsafeGetTensorImpl(), &base_of(*view.tensor),
                        Owner::Kind::kView});
  }
  if (owners.size() > count) sort();
}

/// Whether nothing but `owners`, which are all of one storage, can reach its memory.
bool are_all_owners(std::span<const Owner> owners) {
  const c10::StorageImpl* const impl = owners.front().storage;
  // Memory that torch may not resize is another library's, or has been shown to NumPy.
  if (!impl->resizable() || is_shared_memory(*impl)) return false;
  std::size_t tensors = 0;
  for (auto first = owners.begin(); first != owners.end(); ++tensors) {
    const auto last =
        std::find_if(first, owners.end(), [&](const Owner& owner) { return owner.key() != first->key(); });
    const at::TensorBase& tensor = *first->tensor;
    if (!has_only_owners(tensor, last - first) || !tensor.has_storage() ||
        tensor.storage().unsafeGetStorageImpl() != impl) {
      return false;
    }
    first = last;
  }
  return owners.front().tensor->storage().use_count() ==
         tensors + (impl->pyobj_slot()->has_unique_reference() ? 1 : 0);
}

}  // namespace

std::shared_ptr<void> hold_allocation(const c10::Storage& storage) {
  return hold_allocation(storage, make_pooled<c10::Storage>(storage));
}

std::shared_ptr<void> hold_allocation(const c10::Storage& storage, std::shared_ptr<void> keeper) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (c10::impl::cow::is_cow_data_ptr(impl.data_ptr()))
    return make_pooled<c10::Storage>(c10::impl::cow::lazy_clone_storage(impl));
  if (is_shared_memory(impl)) {
    // Resizing would unmap it, and torch could not map it again.
    if (impl.resizable()) impl.set_resizable(false);
    return keeper;
  }
  auto& pointer =
      reinterpret_cast<tensorway::detail::StoragePointer&>(const_cast<c10::DataPtr&>(impl.data_ptr()));
  return tensorway::detail::hold_storage(pointer, std::move(keeper));
}

void SendBuffers::snapshot(const Agent& agent, std::span<const at::Tensor> tensors,
                           std::span<const at::Tensor> temporaries, bool honor_borrowed) {
  agent_ = &agent;
  if (tensors.empty()) return;
  Owners owners;
  add_owners(owners, tensors, Owner::Kind::kMessage);
  add_owners(owners, temporaries, Owner::Kind::kTemporary);
  add_bases(owners);
  bool copies = false;
  for (auto* first = owners.begin(); first != owners.end();) {
    auto* last =
        std::find_if(first, owners.end(), [&](const Owner& next) { return next.storage != first->storage; });
    const std::span<const Owner> group(std::exchange(first, last), last);
    const auto in_message = [](const Owner& owner) { return owner.kind == Owner::Kind::kMessage; };
    if (std::ranges::none_of(group, in_message)) continue;
    const auto borrowed = [&](const Owner& owner) { return owner.borrowed || !in_message(owner); };
    Mode mode = Mode::kCopy;
    if (std::ranges::any_of(group, &Owner::unshared) || are_all_owners(group)) {
      mode = Mode::kOwn;
    } else if (honor_borrowed && std::ranges::all_of(group, borrowed)) {
      mode = Mode::kHold;
    }
    copies |= mode == Mode::kCopy;
    storages_.push_back(group.front().storage);
    modes_.push_back(mode);
  }
  if (!copies) return;
  parameter_read_.emplace(std::span(storages_.data(), storages_.size()));
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && !tensor.is_cpu() && !tensor.is_meta() && tensor.requires_grad() &&
        tensor.is_leaf())
      ParameterRead::note_stream(
          c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device()));
  }
}

SendBuffers::Mode SendBuffers::mode_of(const c10::Storage& storage) const {
  if (agent_ == nullptr) return Mode::kHold;
  const auto* const found = std::ranges::lower_bound(storages_, storage.unsafeGetStorageImpl());
  const bool known = found != storages_.end() && *found == storage.unsafeGetStorageImpl();
  return known ? modes_[found - storages_.begin()] : Mode::kCopy;
}

Buffer SendBuffers::buffer_for(const c10::Storage& storage, std::int64_t begin, std::int64_t end) {
  const Mode mode = begin == end ? Mode::kOwn : mode_of(storage);
  if (mode == Mode::kCopy) return copy(storage, begin, end);
  if (mode == Mode::kOwn) return own_buffer(storage, begin, end);
  // Asking for mutable data would copy a copy-on-write storage, and a buffer being sent is only read.
  Buffer buffer = storage.device().is_cpu() ? Buffer{.data = const_cast<void*>(storage.data()),
                                                     .owner = hold_allocation(storage, keeper_of(storage))}
                                            : buffer_of(storage, hold_allocation(storage));
  buffer.data = static_cast<std::byte*>(buffer.data) + begin;
  buffer.size = static_cast<std::size_t>(end - begin);
  return buffer;
}

Buffer SendBuffers::own_storage(const c10::Storage& storage) {
  return own_buffer(storage, 0, static_cast<std::int64_t>(storage.nbytes()));
}

std::shared_ptr<void> SendBuffers::keeper_of(const c10::Storage& storage) {
  if (!kept_) kept_ = make_pooled<c10::SmallVector<c10::Storage, 4>>();
  kept_->push_back(storage);
  return kept_;
}

Buffer SendBuffers::own_buffer(const c10::Storage& storage, std::int64_t begin, std::int64_t end) {
  Buffer buffer;
  if (storage.device().is_cpu()) {
    buffer = {.data = const_cast<void*>(storage.data()), .owner = keeper_of(storage)};
    // Without a snapshot the caller blocks or lends its tensors, so they do not count against its budget.
    if (agent_ != nullptr) private_bytes_ += static_cast<std::size_t>(end - begin);
  } else {
    buffer = buffer_of(storage);
  }
  buffer.data = static_cast<std::byte*>(buffer.data) + begin;
  buffer.size = static_cast<std::size_t>(end - begin);
  return buffer;
}

Buffer SendBuffers::copy(const c10::Storage& storage, std::int64_t begin, std::int64_t end) {
  if (!storage.device().is_cpu()) {
    // The caller does not know of this copy, and may drop its source while it is still in the stream.
    storage_for_use(buffer_of(storage));
    return own_storage(TensorLayout{at::kByte, begin, {end - begin}, {1}}.view(storage).clone().storage());
  }
  Buffer buffer = agent_->context().allocate(static_cast<std::size_t>(end - begin));
  const std::byte* source = static_cast<const std::byte*>(storage.data()) + begin;
  if (private_bytes_ < kCachedBytes) {
    std::memcpy(buffer.data, source, buffer.size);
  } else {
    copy_past_cache(static_cast<std::byte*>(buffer.data), source, buffer.size);
  }
  private_bytes_ += buffer.size;
  return buffer;
}

}  // namespace tensorway::rpc::detail
