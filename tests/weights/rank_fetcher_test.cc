// What a subscriber does with one rank when its first try fails.

#include "tensorway/weights/rank_fetcher.h"

#include <gmock/gmock.h>

#include "pipe/sockets.h"
#include "tensorway/tensorway.h"
#include "tensorway/weights/planner.h"
#include "tensorway/weights/publisher.h"
#include "weights/arrays.h"

namespace tensorway::weights {
namespace {

/// A rank that has published version 1, and is reached without shared memory.
class RankFetcherTest : public testing::Test {
 protected:
  RankFetcherTest() {
    publisher_.publish(1, never_);
    directory_.send(GetCatalog{});
    catalog_ = parse_catalog(directory_.receive(never_).body.bytes());
  }

  static Context make_context() {
    Config config = Config::defaults();
    config.secret = "the secret of this test";
    config.transports = {"tcp"};
    return Context(builtin_registry(), config);
  }

  static Array model() { return int_array("w", {8}, {{0}, {8}}); }

  ChunkStore make_store() {
    const auto targets = std::make_shared<const std::vector<Array>>(1, model());
    return {context_, targets, plan_fetch(catalog_, *targets, "host"), /*in_place=*/false, traffic_};
  }

  void acquire(RankFetcher& fetcher, Version version) const {
    std::string warning;
    fetcher.request(version);
    fetcher.acquire(never_, warning);
  }

  const StopCheck never_ = [] {};
  Context trainer_ = make_context();
  Context context_ = make_context();
  Publisher publisher_{trainer_, {model()}, {"", 0, 1}};
  Connection directory_{context_, publisher_.url()};
  Catalog catalog_;
  Traffic traffic_;
};

TEST_F(RankFetcherTest, KeepsItsConnectionWhenAVersionIsGone) {
  ChunkStore store = make_store();
  RankFetcher fetcher(context_, 0, catalog_.ranks[0], store, traffic_);
  EXPECT_THROW(acquire(fetcher, 2), Cancelled);
  const auto descriptors = test::open_descriptors();
  fetcher.abandon();
  acquire(fetcher, 1);
  EXPECT_EQ(test::open_descriptors(), descriptors);
}

TEST_F(RankFetcherTest, DoesNotDialItselfWhenTheRankStillKnowsItsLastConnection) {
  // Nothing can be dialled there, so a try would count as a retry.
  const Select self{{"nowhere://self"}, "host", RelayTree::Reach::kAnyHost};
  ChunkStore last_store = make_store();
  RankFetcher last(context_, 0, catalog_.ranks[0], last_store, traffic_);
  acquire(last, 1);
  last.fetch(self, 1, never_);

  ChunkStore store = make_store();
  RankFetcher fetcher(context_, 0, catalog_.ranks[0], store, traffic_);
  acquire(fetcher, 1);
  fetcher.fetch(self, 1, never_);
  EXPECT_EQ(store.version_of(0, 0), 1);
  EXPECT_EQ(traffic_.retries, 0);
}

TEST_F(RankFetcherTest, ThoseThatWereSentToAnAbandonedTryDoNotWaitForTheNext) {
  Listener listener = context_.listen();
  Connection follower(trainer_, listener.url());
  const auto peer = std::make_shared<Connection>(context_, listener.accept().get());
  ChunkStore store = make_store();
  store.expect(0, 1);
  const Fetch request{store.id(0), 0, 0, 1, 0};
  store.abandon(0);
  store.expect(0, 1);
  store.serve(peer, request);
  EXPECT_EQ(follower.receive(never_).kind, Kind::kGone);
}

}  // namespace
}  // namespace tensorway::weights
