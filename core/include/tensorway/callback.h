#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "tensorway/detail/pool.h"

namespace tensorway {

template <typename Signature>
class Callback;

/// Like `std::function`, but it holds move-only callables and stays off the heap.
template <typename... Args>
class Callback<void(Args...)> {
 public:
  Callback() = default;

  template <typename Body>
  // NOLINTNEXTLINE(bugprone-forwarding-reference-overload): the constraint excludes copies
  Callback(Body&& body) requires(!std::same_as<std::decay_t<Body>, Callback> &&
                                 std::invocable<Body&, Args...>)
      : box_(new Holder<std::decay_t<Body>>(std::forward<Body>(body))) {}

  void operator()(Args... args) const { box_->call(std::forward<Args>(args)...); }
  explicit operator bool() const { return box_ != nullptr; }

 private:
  struct Box {
    virtual ~Box() = default;
    virtual void call(Args... args) = 0;
    // NOLINTNEXTLINE(misc-new-delete-overloads): the sized delete below is its match
    static void* operator new(std::size_t size) { return detail::allocate_block(size); }
    static void operator delete(void* block, std::size_t size) { detail::free_block(block, size); }
  };

  template <typename Body>
  struct Holder final : Box {
    explicit Holder(Body given) : body(std::move(given)) {}
    void call(Args... args) override { body(std::forward<Args>(args)...); }
    Body body;
  };

  std::unique_ptr<Box> box_;
};

}  // namespace tensorway
