#include "tensorway/weights/relay_tree.h"

#include <gtest/gtest.h>

#include <set>

namespace tensorway::weights {
namespace {

using Reach = RelayTree::Reach;
constexpr std::optional<RelayTree::Id> kPublisher;

RelayTree one_to_a_host(RelayTree::Id count) {
  RelayTree tree(1);
  for (RelayTree::Id id = 0; id < count; ++id) tree.add(id, std::to_string(id), Reach::kAnyHost);
  return tree;
}

TEST(WeightsRelayTree, SubscribersThatComeTogetherFormAChainWhichClosesAroundAFailure) {
  RelayTree tree = one_to_a_host(4);
  EXPECT_EQ(tree.assign(0, 1, 0), kPublisher);
  for (RelayTree::Id id = 1; id < 4; ++id) EXPECT_EQ(tree.assign(id, 1, 0), id - 1);
  EXPECT_EQ(tree.assign(2, 1, 0), 0);
  EXPECT_EQ(tree.assign(2, 1, 0), kPublisher);
}

TEST(WeightsRelayTree, OneSubscriberFetchesForItsHostAndTheOthersTakeTurnsToPassItOn) {
  RelayTree tree(1);
  for (RelayTree::Id id = 0; id < 4; ++id) tree.add(id, id < 3 ? "a" : "b", Reach::kAnyHost);
  EXPECT_EQ(tree.assign(0, 1, 0), kPublisher);
  EXPECT_EQ(tree.assign(1, 1, 0), 0);
  EXPECT_EQ(tree.assign(2, 1, 0), 1);
  EXPECT_EQ(tree.assign(3, 1, 0), 0);
}

TEST(WeightsRelayTree, ThoseThatHaveFinishedServeInParallel) {
  RelayTree tree = one_to_a_host(4);
  for (const RelayTree::Id id : {0, 1}) {
    tree.assign(id, 1, 0);
    tree.finish(id);
  }
  EXPECT_EQ((std::set{tree.assign(2, 1, 0), tree.assign(3, 1, 0)}),
            (std::set<std::optional<RelayTree::Id>>{0, 1}));
}

TEST(WeightsRelayTree, ANewcomerDoesNotCostTheOthersTheirDeltas) {
  RelayTree tree = one_to_a_host(3);
  EXPECT_EQ(tree.assign(0, 5, 0), kPublisher);
  EXPECT_EQ(tree.assign(1, 5, 4), kPublisher);
  EXPECT_EQ(tree.assign(2, 5, 4), 1);
}

TEST(WeightsRelayTree, NobodyIsSentToARelayThatItCannotReach) {
  RelayTree tree(1);
  tree.add(0, "a", Reach::kNobody);
  tree.add(1, "a", Reach::kLoopback);
  tree.add(2, "b", Reach::kAnyHost);
  for (const RelayTree::Id id : {0, 1, 2}) EXPECT_EQ(tree.assign(id, 1, 0), kPublisher);
}

TEST(WeightsRelayTree, NoScheduleMakesSubscribersWaitForEachOther) {
  constexpr RelayTree::Id kCount = 12;
  std::mt19937 random(1);
  RelayTree tree(1);
  for (RelayTree::Id id = 0; id < kCount; ++id) tree.add(id, std::to_string(id % 5), Reach::kAnyHost);
  std::map<RelayTree::Id, Version> versions;
  std::map<RelayTree::Id, std::optional<RelayTree::Id>> sources;
  for (int step = 0; step < 20'000; ++step) {
    const RelayTree::Id id = random() % kCount;
    if (sources.contains(id) && random() % 3 == 0) {
      tree.finish(id);
      sources.erase(id);
      continue;
    }
    const Version version = versions[id] = 1 + step / 30;
    const std::optional<RelayTree::Id> source = sources[id] = tree.assign(id, version, random() % 2);
    ASSERT_TRUE(!source || versions[*source] == version);
    RelayTree::Id hops = 0;
    for (auto next = source; next && sources.contains(*next) && versions[*next] == version;
         next = sources[*next])
      ASSERT_LT(++hops, kCount);
  }
}

}  // namespace
}  // namespace tensorway::weights
