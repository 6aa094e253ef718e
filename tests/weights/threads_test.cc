// Ranks and subscribers that all run at once, for the sanitizers. tests/python has the behaviour.

#include <gtest/gtest.h>

#include <thread>

#include "tensorway/tensorway.h"
#include "tensorway/weights/publisher.h"
#include "tensorway/weights/subscriber.h"
#include "weights/arrays.h"

namespace tensorway::weights {
namespace {

Context context_on(const std::string& host) {
  Config config = Config::defaults();
  config.secret = "the secret of this test";
  config.host_id = host;
  return Context(builtin_registry(), config);
}

TEST(WeightsThreads, EveryUpdateGivesOneWholeVersionWhileTheTrainerRunsOn) {
  constexpr std::int64_t kHalf = 300'000;
  // A version changes one element in so many, so deltas travel.
  constexpr std::int64_t kStride = 101;
  const StopCheck never = [] {};
  std::array contexts{context_on("trainer"), context_on("trainer")};
  const std::array halves{int_array("w", {2 * kHalf}, {{0}, {kHalf}}),
                          int_array("w", {2 * kHalf}, {{kHalf}, {kHalf}})};
  Publisher first(contexts[0], {halves[0]}, {"", 0, 2});
  Publisher second(contexts[1], {halves[1]}, {first.url(), 1, 2});

  const std::array hosts{"trainer", "a", "a", "b"};
  std::atomic<std::size_t> following = hosts.size();
  std::vector<std::jthread> threads;
  threads.reserve(hosts.size());
  for (const char* host : hosts) {
    threads.emplace_back([&, host] {
      Context context = context_on(host);
      const Array whole = int_array("w", {2 * kHalf}, {{0}, {2 * kHalf}});
      Subscriber subscriber(context, first.url(), {whole}, /*in_place=*/false);
      for (int round = 0; round < 8; ++round) {
        const Version version = subscriber.update(subscriber.version() + 1, {}, never);
        EXPECT_EQ(std::ranges::count(ints_of(whole), version), 2 * ((kHalf - 1) / kStride + 1));
      }
      --following;
    });
  }
  for (Version version = 1; following > 0; ++version) {
    for (const Array& half : halves) {
      for (std::int64_t index = 0; index < kHalf; index += kStride) ints_of(half)[index] = version;
    }
    first.publish(version, never);
    second.publish(version, never);
  }
}

}  // namespace
}  // namespace tensorway::weights
