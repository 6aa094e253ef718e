#include "tensorway/weights/parallel.h"

#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "tensorway/error.h"

namespace tensorway::weights {
namespace {

/// Keeps the first exception of several threads.
class FirstError {
 public:
  template <typename Body>
  void run(const Body& body) {
    try {
      body();
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  [[nodiscard]] bool failed() const { return failed_; }

  /// After the threads have been joined.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

std::unique_lock<std::timed_mutex> lock_checking(std::timed_mutex& mutex, const StopCheck& check) {
  std::unique_lock lock(mutex, std::defer_lock);
  // By the system clock, because ThreadSanitizer misses a lock that is taken with the steady one.
  while (!lock.try_lock_until(std::chrono::system_clock::now() + kCheckInterval)) check();
  return lock;
}

void parallel_for(std::size_t count, std::size_t threads, const std::function<void(std::size_t)>& body) {
  FirstError error;
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < count && !error.failed(); index = next++)
      error.run([&] { body(index); });
  };
  {
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < std::min(count, threads)) helpers.emplace_back(work);
    } catch (const std::system_error&) {
      // Fewer threads do the same work, so a commit cannot fail halfway for lack of one.
    }
    work();
  }
  error.rethrow();
}

void parallel_for(std::size_t count, std::size_t threads, const StopCheck& check,
                  const std::function<void(std::size_t, const StopCheck&)>& body) {
  if (count == 0) return;
  FirstError error;
  const StopCheck stop = [&] {
    if (error.failed()) throw Cancelled("another part of the same operation has failed");
  };
  std::future<void> ended = std::async(std::launch::async, [&] {
    parallel_for(count, threads, [&](std::size_t index) {
      if (!error.failed()) error.run([&] { body(index, stop); });
    });
  });
  // An interruption outranks the others' errors, which the caller may answer by trying again.
  FirstError interruption;
  while (!interruption.failed() && ended.wait_for(kCheckInterval) == std::future_status::timeout)
    interruption.run(check);
  error.run([&] { interruption.rethrow(); });
  ended.get();
  interruption.rethrow();
  error.rethrow();
}

}  // namespace tensorway::weights
