#include "tensorway/metrics.h"

#include <gmock/gmock.h>

namespace tensorway {
namespace {

TEST(Metrics, ABucketIncludesItsBound) {
  using namespace std::chrono_literals;
  Histogram histogram;
  for (const Clock::duration duration :
       std::initializer_list<Clock::duration>{0us, 1us, 1001ns, 4us, 5us, 1000h})
    histogram.add(duration);
  EXPECT_THAT(std::vector(histogram.counts.begin(), histogram.counts.begin() + 4),
              testing::ElementsAre(2, 1, 1, 1));
  EXPECT_EQ(histogram.counts.back(), 1U);
}

TEST(Metrics, ANameStaysTextAndAMetricsLinesStayTogether) {
  std::array<PeerMetrics, 2> peers;
  peers[0].peer = "a\"} 1\n\\";
  peers[1].peer = "b";
  peers[1].pipes_lost = 3;
  EXPECT_THAT(to_prometheus(peers), testing::HasSubstr(R"(# TYPE tensorway_pipes_lost_total counter
tensorway_pipes_lost_total{peer="a\"} 1\n\\"} 0
tensorway_pipes_lost_total{peer="b"} 3
)"));
}

}  // namespace
}  // namespace tensorway
