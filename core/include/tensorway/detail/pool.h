#pragma once

#include <cstddef>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <vector>

namespace tensorway::detail {

/// Per-thread free lists for the short-lived objects of a message, so that steady traffic never reaches
/// the heap. A block may be freed on any thread.
void* allocate_block(std::size_t size);
void free_block(void* block, std::size_t size) noexcept;

template <typename T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <typename U>
  PoolAllocator(const PoolAllocator<U>& /*other*/) noexcept {}

  // NOLINTBEGIN(bugprone-sizeof-expression): containers also allocate arrays of pointers
  T* allocate(std::size_t count) { return static_cast<T*>(allocate_block(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) noexcept { free_block(block, count * sizeof(T)); }
  // NOLINTEND(bugprone-sizeof-expression)

  /// Default-initialises, so that resizing a vector of bytes does not fill it.
  template <typename U>
  void construct(U* place) {
    ::new (static_cast<void*>(place)) U;
  }

  bool operator==(const PoolAllocator&) const = default;
};

template <typename T>
using Vector = std::vector<T, PoolAllocator<T>>;
template <typename T>
using Deque = std::deque<T, PoolAllocator<T>>;
template <typename T>
using List = std::list<T, PoolAllocator<T>>;
template <typename Key, typename Value>
using Map = std::map<Key, Value, std::less<>, PoolAllocator<std::pair<const Key, Value>>>;

template <typename T, typename... Args>
std::shared_ptr<T> make_pooled(Args&&... args) {
  return std::allocate_shared<T>(PoolAllocator<T>(), std::forward<Args>(args)...);
}

}  // namespace tensorway::detail
