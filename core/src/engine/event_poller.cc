#include "engine/event_poller.h"

#include <algorithm>
#include <thread>

#include "tensorway/backend/attempt.h"

namespace tensorway::detail {
namespace {

using namespace std::chrono_literals;

/// The driver has threads of its own, which may need this core.
constexpr Clock::duration kYieldAfter = 30us;
constexpr Clock::duration kShortestSleep = 50us;
constexpr Clock::duration kLongestSleep = 1ms;

}  // namespace

bool EventPoller::Watched::check(Engine& engine) {
  bool over = true;
  const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] { over = test(); });
  if (!since) since = Clock::now();
  if (!over) return false;
  const Engine::Lock lock(engine);
  done(failure);
  return true;
}

void EventPoller::add(std::function<bool()> test, Callback<void(const Failure&)> done) {
  step(make_pooled<Watched>(Watched{std::move(test), std::move(done)}));
}

void EventPoller::step(std::shared_ptr<Watched> watched) {
  engine_.post_step([this, watched = std::move(watched)]() mutable {
    if (watched->check(engine_)) return;
    const Clock::duration age = Clock::now() - *watched->since;
    if (age > kYieldAfter && age < spin_) std::this_thread::yield();
    const Engine::Lock lock(engine_);
    if (age < spin_) return step(std::move(watched));
    for_task_.push_back(std::move(watched));
    if (std::exchange(task_is_running_, true)) return;
    engine_.post(Engine::Queue::kBlocking, [this] { poll_slowly(); });
  });
}

void EventPoller::poll_slowly() {
  std::vector<std::shared_ptr<Watched>> all;
  for (;;) {
    {
      const Engine::Lock lock(engine_);
      std::ranges::move(std::exchange(for_task_, {}), std::back_inserter(all));
      task_is_running_ = !all.empty();
      if (!task_is_running_) return;
    }
    std::this_thread::sleep_for(
        std::clamp((Clock::now() - *all.back()->since) / 16, kShortestSleep, kLongestSleep));
    std::erase_if(all, [this](const auto& watched) { return watched->check(engine_); });
  }
}

}  // namespace tensorway::detail
