#include <random>

#include "core/simulated_engine.h"

namespace tensorway::test {
namespace {

using Waits = std::deque<std::pair<Clock::duration, Clock::duration>>;

constexpr detail::Tuning kTuning;
constexpr Clock::duration kLongestStep = 300us;

/// Bursts and pauses of every kind of work, and users who wait in loops or now and then.
void add_random_load(SimulatedEngine& engine, std::mt19937& random) {
  const auto up_to = [&](Clock::duration most) { return 1us + most * (random() % 1000) / 1000; };
  const auto any_scale = [&] {
    return up_to(std::array<Clock::duration, 3>{30us, 300us, 4ms}[random() % 3]);
  };
  Clock::duration at{};
  for (auto bursts = random() % 6; bursts > 0; --bursts) {
    const Clock::duration gap = any_scale() / 4;
    for (auto messages = random() % 12; messages > 0; --messages) {
      const Action work =
          std::array{Action::kTask, Action::kTask, Action::kStep, Action::kLongTask}[random() % 4];
      engine.deliver(at += up_to(gap), {work, work == Action::kStep ? up_to(kLongestStep) : any_scale()});
    }
    at += any_scale();
  }
  for (auto users = random() % 3; users > 0; --users) {
    Waits waits(random() % 2 == 0 ? 0 : 2 * kTuning.loop_waits, {5us, 20us});
    for (auto more = 1 + random() % 4; more > 0; --more) waits.emplace_back(any_scale(), any_scale());
    engine.add_user(waits);
  }
}

TEST(WakePolicy, NoScheduleLeavesWorkOrTrafficWaitingForMoreThanATick) {
  // A wrong guess costs a tick. The thread that then wakes may run a step first, or hand over to another.
  const Clock::duration bound = kTuning.tick + kLongestStep + 2 * SimulatedEngine::kWakeTime;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    SimulatedEngine engine({.spin = std::array<Clock::duration, 3>{0us, 100us, 1ms}[seed % 3]});
    add_random_load(engine, random);
    engine.run_for(500ms);
    ASSERT_TRUE(engine.at_rest());
    ASSERT_LE(engine.longest_unread, bound);
    ASSERT_LE(engine.longest_stall, bound);

    const int wakeups = engine.wakeups;
    const Clock::duration spun = engine.time_spinning;
    engine.run_for(10 * kTuning.longest_sleep);
    ASSERT_LE(engine.wakeups - wakeups, 10) << "an idle engine keeps ticking";
    ASSERT_EQ(engine.time_spinning, spun);
  }
}

TEST(WakePolicy, ALoneRequestWakesOneThread) {
  SimulatedEngine engine;
  for (int i = 1; i <= 10; ++i) engine.deliver(i * 5ms, {Action::kTask, 20us});
  engine.run_for(60ms);
  EXPECT_TRUE(engine.at_rest());
  EXPECT_EQ(engine.wakeups, 10);
}

TEST(WakePolicy, ASlowAnswerWakesOnlyItsWaiter) {
  SimulatedEngine engine;
  engine.add_user(Waits(10, {2ms, 3ms}));
  engine.run_for(60ms);
  EXPECT_TRUE(engine.at_rest());
  EXPECT_EQ(engine.wakeups, 10);
}

TEST(WakePolicy, AStreamOfShortTasksWakesOneThreadEachTick) {
  SimulatedEngine engine;
  for (int i = 1; i <= 1000; ++i) engine.deliver(i * 30us, {Action::kTask, 10us});
  engine.run_for(40ms);
  EXPECT_TRUE(engine.at_rest());
  EXPECT_LE(engine.wakeups, 30ms / kTuning.tick + 5);
}

TEST(WakePolicy, SparseTrafficShortensTheSpin) {
  SimulatedEngine engine;
  for (int i = 1; i <= 16; ++i) engine.deliver(i * 5ms, {Action::kTask, 20us});
  engine.run_for(90ms);
  EXPECT_LE(engine.time_spinning, 4 * kTuning.spin);
}

TEST(WakePolicy, AYieldThatLostATimeSliceStopsTheSpinningForAWhile) {
  detail::WakePolicy policy(kTuning);
  Clock::time_point now{1h};
  detail::ThreadState waiter;
  policy.resume(waiter, now);
  policy.begin(waiter, Action::kYield, {}, now);
  waiter.yielded = 3ms;
  policy.resume(waiter, now += 3ms);
  for (const auto& [later, expected] : {std::pair{1ms, Action::kSleep}, {20ms, Action::kYield}}) {
    detail::ThreadState next;
    policy.resume(next, now + later);
    EXPECT_EQ(policy.choose(next, {}, now + later), expected);
  }
}

TEST(WakePolicy, SendsAreBatchedOnlyInABurstThatAWorkerWillWriteWithinATick) {
  static Clock::time_point now{1h};
  detail::WakePolicy policy(kTuning);
  const auto send = [&] { return policy.should_batch(nullptr, {}, [] { return now += 5us; }); };
  for (int i = 0; i < 10; ++i) EXPECT_FALSE(send()) << "nobody polls";

  detail::ThreadState worker{.is_worker = true, .action = Action::kSleep};
  policy.resume(worker, now);
  policy.begin(worker, Action::kSpin, {}, now);
  EXPECT_TRUE(send());
  EXPECT_LE(policy.wakeups({}).alarm, now + kTuning.tick);
  now += 1ms;
  EXPECT_FALSE(send()) << "the burst is over";
}

}  // namespace
}  // namespace tensorway::test
