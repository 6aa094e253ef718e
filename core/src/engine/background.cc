#include "tensorway/backend/background.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "tensorway/backend/attempt.h"

namespace tensorway {
namespace {

/// Never destroyed, since a job may outlast `main`. Its mutex owns it.
class Background {
 public:
  void add(Device device, std::function<bool()> job) {
    const std::lock_guard lock(mutex_);
    Queue& queue = queues_[device];
    queue.jobs.push_back(std::move(job));
    queue.busy = true;
    changed_.notify_all();
    if (queue.has_thread) return;
    // If no thread can be had, the job keeps its memory until the next one brings a thread.
    queue.has_thread = !attempt(ErrorKind::kInvalidArgument,
                                [&] { std::thread([this, &queue] { serve(queue); }).detach(); });
  }

  bool await(Clock::duration limit) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, limit, [this] {
      return std::ranges::none_of(queues_, [](const auto& entry) { return entry.second.busy; });
    });
  }

 private:
  struct Queue {
    std::list<std::function<bool()>> jobs;
    bool has_thread = false;
    bool busy = false;
  };

  static constexpr std::chrono::microseconds kShortestPause{200};
  static constexpr std::chrono::microseconds kLongestPause{100'000};

  [[noreturn]] void serve(Queue& queue) {
    pthread_setname_np(pthread_self(), "tensorway-free");
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return queue.busy; });
      finish_jobs(queue, lock);
    }
  }

  void finish_jobs(Queue& queue, std::unique_lock<std::mutex>& lock) {
    std::list<std::function<bool()>> unfinished;
    for (auto pause = kShortestPause; !queue.jobs.empty() || !unfinished.empty();) {
      pause = queue.jobs.empty() ? std::min(2 * pause, kLongestPause) : kShortestPause;
      unfinished.splice(unfinished.end(), queue.jobs);
      lock.unlock();
      unfinished.remove_if([](const std::function<bool()>& job) {
        bool over = true;
        attempt(ErrorKind::kInvalidArgument, [&] { over = job(); });
        return over;
      });
      lock.lock();
      if (!unfinished.empty()) changed_.wait_for(lock, pause, [&] { return !queue.jobs.empty(); });
    }
    queue.busy = false;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Device, Queue> queues_;
};

/// A forked child has none of the threads.
Background* background = [] {
  pthread_atfork(nullptr, nullptr, [] { background = new Background; });
  return new Background;
}();

}  // namespace

void run_in_background(Device device, std::function<bool()> job) { background->add(device, std::move(job)); }

bool await_background(Clock::duration limit) { return background->await(limit); }

}  // namespace tensorway
