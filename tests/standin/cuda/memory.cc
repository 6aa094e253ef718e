// Allocation, questions about pointers, and memory that crosses processes.

#include "cuda/memory.h"

#include <sys/mman.h>

#include "cuda/segments.h"

namespace standin {

struct Pages {
  CUdeviceptr base = 0;
  std::size_t size = 0;
  int segment = -1;
  /// Set if small allocations of this context and kind may be added.
  const Context* shared_by = nullptr;
  Block::Kind kind = Block::Kind::kDevice;
  int blocks = 0;
};

namespace {

constexpr std::size_t kArenaSize = std::size_t{32} << 30;
constexpr std::size_t kPage = 2 << 20;
constexpr std::size_t kAlignment = 512;
constexpr int kJunk = 0xa7;
/// The rest of a large allocation stays untouched, and so costs nothing until it is used.
constexpr std::size_t kMostJunk = 16 << 20;

struct MemoryHandle {
  Block::Origin origin;
  /// Of the allocation, and where it starts in its pages.
  std::size_t size, offset;
  int segment, physical_device;
};
static_assert(sizeof(MemoryHandle) <= sizeof(CUipcMemHandle));

std::size_t padded(std::size_t size, std::size_t unit = kPage) { return (size + unit - 1) / unit * unit; }

void* reserve(void* address, std::size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address != nullptr ? MAP_FIXED : 0);
  void* result = mmap(address, size, PROT_NONE, flags, -1, 0);
  if (result == MAP_FAILED) fatal("cannot reserve address space for device memory");
  return result;
}

/// Device addresses lie in the first half, which stays inaccessible. Their bytes lie as far into the second.
CUdeviceptr arena() {
  static const CUdeviceptr base =
      padded(reinterpret_cast<CUdeviceptr>(reserve(nullptr, 2 * kArenaSize + kPage)));
  return base;
}

bool in_arena(CUdeviceptr pointer) { return pointer - arena() < kArenaSize; }

std::map<CUdeviceptr, std::shared_ptr<Block>>& blocks() {
  static auto* const instance = new std::map<CUdeviceptr, std::shared_ptr<Block>>;
  return *instance;
}

std::map<CUdeviceptr, std::shared_ptr<Pages>>& all_pages() {
  static auto* const instance = new std::map<CUdeviceptr, std::shared_ptr<Pages>>;
  return *instance;
}

/// The first gap that fits, so that addresses recur as soon as they can.
CUdeviceptr free_address(std::size_t size) {
  CUdeviceptr address = arena();
  for (const auto& [base, pages] : all_pages()) {
    if (base - address >= padded(size)) break;
    address = base + pages->size;
  }
  require(padded(size) <= arena() + kArenaSize - address, CUDA_ERROR_OUT_OF_MEMORY);
  return address;
}

/// Likewise within shared pages. Zero if there is none.
CUdeviceptr free_address_in(const Pages& pages, std::size_t size) {
  CUdeviceptr address = pages.base;
  const CUdeviceptr end = pages.base + pages.size;
  for (auto next = blocks().lower_bound(address); next != blocks().end() && next->first < end; ++next) {
    if (next->first - address >= size) break;
    address = next->first + padded(next->second->size, kAlignment);
  }
  return size <= end - address ? address : 0;
}

void add_pages(CUdeviceptr base, std::size_t size, int segment) {
  all_pages()[base] = std::make_shared<Pages>(Pages{base, padded(size), segment});
}

std::byte* bytes_behind(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address + kArenaSize); }

Block& add_block(Block::Kind kind, Context& context, CUdeviceptr base, std::size_t size) {
  Block& block = *(blocks()[base] = std::make_shared<Block>());
  block.kind = kind;
  block.context = &context;
  block.base = base;
  block.size = size;
  block.bytes = block.on_device() ? bytes_behind(base) : reinterpret_cast<std::byte*>(base);
  block.id = driver().next_id++;
  if (!block.on_device()) return block;
  block.pages = std::prev(all_pages().upper_bound(base))->second;
  ++block.pages->blocks;
  return block;
}

void fill(Lock& lock, const Block& block, int value) {
  lock.unlock();
  std::memset(block.bytes, value, std::min(block.size, kMostJunk));
  lock.lock();
}

std::size_t free_memory(const Context& context) {
  return driver().device_memory - std::min(driver().device_memory, occupied(context.physical));
}

CUdeviceptr find_room(Block::Kind kind, Context& context, std::size_t size) {
  for (const auto& [base, pages] : all_pages()) {
    if (size >= kPage || pages->shared_by != &context || pages->kind != kind) continue;
    if (const CUdeviceptr address = free_address_in(*pages, size)) return address;
  }
  require(size <= kArenaSize && padded(size) <= free_memory(context), CUDA_ERROR_OUT_OF_MEMORY);
  const CUdeviceptr base = free_address(size);
  void* bytes = bytes_behind(base);
  add_pages(base, size, create_segment(bytes, padded(size)));
  Pages& pages = *all_pages().at(base);
  charge(pages.segment, context.physical);
  pages.kind = kind;
  if (size < kPage) pages.shared_by = &context;
  return base;
}

CUdeviceptr allocate(Lock& lock, Block::Kind kind, Context& context, std::size_t size) {
  require(size > 0);
  require_no_capture();
  const Block& block = add_block(kind, context, find_room(kind, context, size), size);
  ++driver().counters.allocations;
  fill(lock, block, kJunk);
  return block.base;
}

/// What a free or a close does first.
void await_device_to_unmap(Lock& lock, Context& context) {
  static const bool exclusive = setting("STANDIN_EXCLUSIVE_FREES", 0) != 0;
  driver().exclusive = exclusive;
  await_device(lock, context);
  driver().exclusive = false;
  driver().progress.notify_all();
}

void release(Lock& lock, Block& block) {
  if (block.freed) fatal("memory is freed twice");
  // The copies of a failed device end soon, and mean nothing.
  driver().progress.wait(lock, [&] { return block.users == 0 || block.context->error == CUDA_SUCCESS; });
  if (block.users > 0) fatal("memory is freed or unmapped while a copy uses it");
  if (block.exported && mappings_of(block.pages->segment) > 1)
    fatal("memory is freed while another process maps it");
  block.freed = true;
  if (!block.on_device()) {
    std::free(block.bytes);
  } else if (--block.pages->blocks == 0) {
    reserve(bytes_behind(block.pages->base), block.pages->size);
    all_pages().erase(block.pages->base);
  }
  blocks().erase(CUdeviceptr{block.base});
}

std::shared_ptr<Block> block_from(CUdeviceptr base) {
  auto block = live_block_at(base);
  require(block != nullptr && block->base == base);
  return block;
}

/// A null block gives the attribute's empty value.
void get_attribute(void* data, CUpointer_attribute attribute, const Block* block, CUdeviceptr pointer) {
  const auto put = [&](auto value) { std::memcpy(data, &value, sizeof value); };
  const Block none;
  const Block& from = block != nullptr ? *block : none;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(static_cast<void*>(from.kind == Block::Kind::kStreamOrdered ? nullptr : from.context));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(block == nullptr   ? 0
                 : from.on_device() ? int{CU_MEMORYTYPE_DEVICE}
                                    : int{CU_MEMORYTYPE_HOST});
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put(block != nullptr ? pointer : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(from.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(block != nullptr ? from.context->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      // cuda.h says only "a boolean". Writing the wider kind shows up a caller who passes the narrower.
      return put(int{block != nullptr && from.kind == Block::Kind::kDevice});
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(from.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(from.size);
    default:
      fatal("pointer attribute " + std::to_string(attribute) + " is not modelled; add it to " __FILE__);
  }
}

}  // namespace

std::shared_ptr<Block> block_at(CUdeviceptr pointer) {
  const auto next = blocks().upper_bound(pointer);
  if (next == blocks().begin()) return nullptr;
  const auto& block = std::prev(next)->second;
  return !block->freed && pointer - block->base < block->size ? block : nullptr;
}

std::shared_ptr<Block> live_block_at(CUdeviceptr pointer) {
  auto block = block_at(pointer);
  if (block == nullptr && in_arena(pointer)) fatal("use of device memory that is freed or unmapped");
  return block;
}

void drop_memory(Lock& lock, const Context& context) {
  for (const auto& entry : std::map(blocks())) {
    if (entry.second->context == &context && !entry.second->freed) release(lock, *entry.second);
  }
}

}  // namespace standin

using namespace standin;

CUresult cuMemAlloc(CUdeviceptr* pointer, std::size_t size) {
  return api([&](Lock& lock) { *pointer = allocate(lock, Block::Kind::kDevice, current_context(), size); });
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, std::size_t size, CUstream stream) {
  return api([&](Lock& lock) {
    Context& context = stream_of(stream)->context;
    *pointer = size == 0 ? 0 : allocate(lock, Block::Kind::kStreamOrdered, context, size);
  });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return api([&](Lock& lock) {
    current_context();
    if (pointer == 0) return;
    const auto block = block_from(pointer);
    require(block->kind == Block::Kind::kDevice || block->kind == Block::Kind::kStreamOrdered);
    if (block->kind == Block::Kind::kDevice) {
      require_no_capture();
      ++driver().counters.frees;
      await_device_to_unmap(lock, *block->context);
    }
    healthy(*block->context);
    release(lock, *block);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream handle) {
  return api([&](Lock&) {
    const auto stream = stream_of(handle);
    if (pointer == 0) return;
    const auto block = block_from(pointer);
    require(block->kind == Block::Kind::kDevice || block->kind == Block::Kind::kStreamOrdered);
    enqueue(stream, {Work::Kind::kMarker, [block](Lock& lock) { release(lock, *block); }});
  });
}

CUresult cuMemHostAlloc(void** pointer, std::size_t size, unsigned int flags) {
  return api([&](Lock& lock) {
    Context& context = current_context();
    constexpr unsigned kKnown =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require_no_capture();
    require(size > 0 && (flags & ~kKnown) == 0);
    require(size <= kArenaSize && posix_memalign(pointer, 4096, size) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    ++driver().counters.allocations;
    fill(lock, add_block(Block::Kind::kPinned, context, reinterpret_cast<CUdeviceptr>(*pointer), size),
         kJunk);
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return api([&](Lock& lock) {
    current_context();
    if (pointer == nullptr) return;
    const auto block = block_from(reinterpret_cast<CUdeviceptr>(pointer));
    require(block->kind == Block::Kind::kPinned);
    require_no_capture();
    ++driver().counters.frees;
    // Every device maps it.
    for (Context& context : driver().contexts) await_device_to_unmap(lock, context);
    release(lock, *block);
  });
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return api([&](Lock&) {
    const Context& context = current_context();
    if (free != nullptr) *free = free_memory(context);
    if (total != nullptr) *total = driver().device_memory;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* size, CUdeviceptr pointer) {
  return api([&](Lock&) {
    current_context();
    const auto block = block_at(pointer);
    require(block != nullptr, CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = block->base;
    if (size != nullptr) *size = block->size;
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return api([&](Lock&) {
    const auto block = block_at(pointer);
    require(block != nullptr);
    get_attribute(data, attribute, block.get(), pointer);
  });
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr pointer) {
  return api([&](Lock&) {
    const auto block = block_at(pointer);
    for (unsigned i = 0; i < count; ++i) get_attribute(data[i], attributes[i], block.get(), pointer);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr pointer) {
  return api([&](Lock&) {
    const Context& context = current_context();
    const auto block = block_at(pointer);
    require(block != nullptr && block->kind == Block::Kind::kDevice);
    require(block->context == &context, CUDA_ERROR_INVALID_CONTEXT);
    block->exported = true;
    const MemoryHandle exported{{process_identity(), block->id},
                                block->size,
                                block->base - block->pages->base,
                                block->pages->segment,
                                context.physical};
    *handle = {};
    std::memcpy(handle, &exported, sizeof exported);
    ++driver().counters.ipc_exports;
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pointer, CUipcMemHandle handle, unsigned int flags) {
  return api([&](Lock&) {
    Context& context = current_context();
    MemoryHandle wanted{};
    std::memcpy(static_cast<void*>(&wanted), &handle, sizeof wanted);
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && wanted.size > 0 && wanted.size <= kArenaSize);
    require(wanted.origin.process != process_identity(), CUDA_ERROR_INVALID_CONTEXT);
    require(
        wanted.physical_device == context.physical || can_access(context.physical, wanted.physical_device),
        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    Block* mapping = nullptr;
    for (const auto& entry : blocks()) {
      Block& block = *entry.second;
      if (block.opens == 0 || block.context != &context || block.origin.process != wanted.origin.process)
        continue;
      if (block.origin.id == wanted.origin.id) mapping = &block;
    }
    if (mapping == nullptr) {
      const CUdeviceptr base = free_address(wanted.size);
      require(map_segment(wanted.segment, bytes_behind(base), padded(wanted.size)) != nullptr,
              CUDA_ERROR_INVALID_HANDLE);
      add_pages(base, wanted.size, wanted.segment);
      mapping = &add_block(Block::Kind::kImported, context, base + wanted.offset, wanted.size);
      mapping->origin = wanted.origin;
    }
    ++mapping->opens;
    ++driver().counters.ipc_opens;
    *pointer = mapping->base;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
  return api([&](Lock& lock) {
    Context& context = current_context();
    const auto block = block_from(pointer);
    require(block->opens > 0);
    require(block->context == &context, CUDA_ERROR_INVALID_CONTEXT);
    if (block->opens == 1) {
      ++driver().counters.synchronizations;
      await_device_to_unmap(lock, context);
    }
    ++driver().counters.ipc_closes;
    if (--block->opens == 0) release(lock, *block);
  });
}

void* standin_host_address(const void* pointer, std::size_t size) {
  const Lock lock(driver().mutex);
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const auto block = size > 0 ? live_block_at(address) : nullptr;
  if (block == nullptr) return const_cast<void*>(pointer);
  if (size > block->base + block->size - address) fatal("a kernel runs past the end of an allocation");
  return block->bytes + (address - block->base);
}
