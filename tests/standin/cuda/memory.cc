// Allocation, questions about pointers, and memory that crosses processes.

#include "cuda/memory.h"

#include <sys/mman.h>

#include "cuda/segments.h"

namespace standin {
namespace {

constexpr std::size_t kArenaSize = std::size_t{32} << 30;
constexpr std::size_t kPage = 64 << 10;
constexpr int kJunk = 0xa7, kPoison = 0xdd;

struct MemoryHandle {
  Block::Origin origin;
  std::size_t size;
  int segment, physical_device;
};
static_assert(sizeof(MemoryHandle) <= sizeof(CUipcMemHandle));

std::size_t padded(std::size_t size) { return (size + kPage - 1) / kPage * kPage; }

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

/// The first gap that fits, so that addresses recur as soon as they can.
CUdeviceptr free_address(std::size_t size) {
  CUdeviceptr address = arena();
  for (auto next = blocks().lower_bound(address); next != blocks().end() && in_arena(next->first); ++next) {
    if (next->first - address >= padded(size)) break;
    address = next->first + padded(next->second->size);
  }
  require(padded(size) <= arena() + kArenaSize - address, CUDA_ERROR_OUT_OF_MEMORY);
  return address;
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
  return block;
}

void fill(Lock& lock, const Block& block, int value) {
  lock.unlock();
  std::memset(block.bytes, value, block.size);
  lock.lock();
}

std::size_t free_memory(const Context& context) {
  return driver().device_memory - std::min(driver().device_memory, occupied(context.physical));
}

CUdeviceptr allocate(Lock& lock, Block::Kind kind, Context& context, std::size_t size) {
  require(size > 0);
  require(size <= kArenaSize && padded(size) <= free_memory(context), CUDA_ERROR_OUT_OF_MEMORY);
  Block& block = add_block(kind, context, free_address(size), size);
  void* address = block.bytes;
  block.segment = create_segment(address, padded(size));
  charge(block.segment, context.physical);
  ++driver().counters.allocations;
  fill(lock, block, kJunk);
  return block.base;
}

void release(Lock& lock, Block& block) {
  if (block.freed) fatal("memory is freed twice");
  // The copies of a failed device end soon, and mean nothing.
  driver().progress.wait(lock, [&] { return block.users == 0 || block.context->error == CUDA_SUCCESS; });
  if (block.users > 0) fatal("memory is freed or unmapped while a copy uses it");
  block.freed = true;
  // Importers still map it. Memory that nobody maps faults instead.
  if (block.exported) fill(lock, block, kPoison);
  if (block.on_device()) {
    reserve(block.bytes, padded(block.size));
  } else {
    std::free(block.bytes);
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
      ++driver().counters.frees;
      await_device(lock, *block->context);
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
    ++driver().counters.frees;
    // Every device maps it.
    for (Context& context : driver().contexts) await_device(lock, context);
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
    const MemoryHandle exported{
        {process_identity(), block->id, block->base}, block->size, block->segment, context.physical};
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
      if (block.origin.id == wanted.origin.id) {
        mapping = &block;
      } else {
        require(block.origin.base + block.size <= wanted.origin.base ||
                    wanted.origin.base + wanted.size <= block.origin.base,
                CUDA_ERROR_ALREADY_MAPPED);
      }
    }
    if (mapping == nullptr) {
      const CUdeviceptr base = free_address(wanted.size);
      require(map_segment(wanted.segment, bytes_behind(base), padded(wanted.size)) != nullptr,
              CUDA_ERROR_INVALID_HANDLE);
      mapping = &add_block(Block::Kind::kImported, context, base, wanted.size);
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
    if (block->opens == 1) await_device(lock, context);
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
