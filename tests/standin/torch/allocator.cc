#include <cuda.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "device.h"

namespace standin {
namespace {

struct Block {
  CUdeviceptr address;
  std::size_t size;
  c10::Stream stream;
  std::vector<c10::Stream> other_streams{};
  std::vector<std::unique_ptr<Event>> last_uses{};
};

/// Reuses a block on its own stream at once, whatever work that still has for it, and waits only for the
/// streams that were recorded. So does torch's, if less predictably.
class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& instance() {
    static auto& allocator = *new CachingAllocator;
    return allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    const c10::Stream stream = current_stream(current_device());
    if (size == 0) return {nullptr, stream.device()};
    Block* block = reuse(size, stream);
    if (block == nullptr) {
      block = make(size, stream);
      const std::lock_guard lock(mutex_);
      by_address_[block->address] = block;
    }
    return {reinterpret_cast<void*>(block->address), block, give_back, stream.device()};
  }

  void copy_data(void* /*target*/, const void* /*source*/, std::size_t /*size*/) const override {
    TORCH_CHECK(false, "copy-on-write is not modelled");
  }

  void record(const c10::DataPtr& memory, c10::Stream stream) {
    // As torch's does, it goes by the deleter and the address, and not by the context.
    if (memory.get() == nullptr || memory.get_deleter() != give_back) return;
    const std::lock_guard lock(mutex_);
    Block* block = by_address_.at(reinterpret_cast<CUdeviceptr>(memory.get()));
    if (block->stream != stream) block->other_streams.push_back(stream);
  }

  void empty() {
    const std::lock_guard lock(mutex_);
    for (const Block* block : std::exchange(idle_, {})) {
      with_device(block->stream.device(), [&] { cuMemFree(block->address); });
      by_address_.erase(block->address);
      delete block;
    }
  }

 private:
  static void give_back(void* context) {
    auto* block = static_cast<Block*>(context);
    const std::lock_guard lock(instance().mutex_);
    for (const c10::Stream stream : std::exchange(block->other_streams, {}))
      block->last_uses.push_back(std::make_unique<Event>(stream));
    instance().idle_.push_back(block);
  }

  Block* reuse(std::size_t size, c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    for (auto place = idle_.end(); place != idle_.begin();) {
      Block* block = *--place;
      std::erase_if(block->last_uses, [](const auto& event) { return event->done(); });
      if (block->size != size || block->stream != stream || !block->last_uses.empty()) continue;
      idle_.erase(place);
      return block;
    }
    return nullptr;
  }

  static Block* make(std::size_t size, c10::Stream stream) {
    // Like expandable segments, memory from a pool has no IPC handle.
    const char* settings = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
    const bool expandable = settings != nullptr && std::string_view(settings) == "expandable_segments:True";
    CUdeviceptr address = 0;
    CUresult result = CUDA_SUCCESS;
    with_device(stream.device(), [&] {
      result = expandable ? cuMemAllocAsync(&address, size, handle_of(stream)) : cuMemAlloc(&address, size);
    });
    TORCH_CHECK_WITH(OutOfMemoryError, result != CUDA_ERROR_OUT_OF_MEMORY, "the device is out of memory");
    check(result);
    return new Block{address, size, stream};
  }

  std::mutex mutex_;
  std::vector<Block*> idle_;
  std::map<CUdeviceptr, Block*> by_address_;
};

const bool allocator_registered = (c10::SetAllocator(kType, &CachingAllocator::instance(), UINT8_MAX), true);

}  // namespace

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  CachingAllocator::instance().record(memory, stream);
}

void empty_cache() { CachingAllocator::instance().empty(); }

}  // namespace standin
