#include "tensorway/mesh/router.h"

#include <gtest/gtest.h>

#include <random>
#include <stdexcept>

#include "batch_queue.h"

namespace tensorway::mesh {
namespace {

Router router_of(std::uint32_t hosts, std::uint32_t ranks_per_host) {
  Router router;
  for (std::uint32_t host = 0; host < hosts; ++host) router.add_host(ranks_per_host);
  return router;
}

/// The ranks to which a new batch for `ranks` is sent.
std::vector<std::uint32_t> recipients(Router& router, const NDSlice& ranks) {
  const RanksByHost hosts = router.ranks_by_host(ranks);
  Router::Actions actions;
  router.route(0, std::array{&hosts}, actions);
  std::vector<std::uint32_t> found;
  for (const BatchHeader& header : actions.sends) found.push_back(header.targets.lowest());
  return found;
}

TEST(Router, SendsOnceForEachHostAndDirectlyOnOne) {
  using Ranks = std::vector<std::uint32_t>;
  Router router = router_of(3, 4);
  EXPECT_EQ(recipients(router, {0, {12}, {1}}), (Ranks{0, 4, 8}));
  EXPECT_EQ(recipients(router, {2, {3, 2}, {4, 1}}), (Ranks{2, 6, 10}));
  EXPECT_EQ(recipients(router, {4, {4}, {1}}), (Ranks{4, 5, 6, 7}));
  Router::Actions ignored;
  router.on_rank_lost(4, ignored);
  EXPECT_EQ(recipients(router, {0, {12}, {1}}), (Ranks{0, 5, 8}));
  EXPECT_THROW(recipients(router, {0, {13}, {1}}), InvalidArgument);

  Router wide = router_of(2, 70);
  EXPECT_EQ(recipients(wide, {0, {140}, {1}}), (Ranks{0, 64, 70, 134}));
}

TEST(Router, WarnsOnceOfARelayThatFailsAmongLivingRanks) {
  Router router = router_of(2, 2);
  const RanksByHost all = router.ranks_by_host({0, {4}, {1}});
  Router::Actions actions;
  for (int round = 0; round < 2; ++round) {
    const BatchId batch = router.route(0, std::array{&all}, actions);
    router.on_relay_failed(batch, 2, "out of descriptors", actions);
    router.on_answer(batch, all[1], actions);
  }
  ASSERT_EQ(actions.warnings.size(), 1);
  EXPECT_TRUE(actions.warnings[0].starts_with("rank 2") &&
              actions.warnings[0].ends_with("out of descriptors"));
  EXPECT_EQ(recipients(router, {0, {4}, {1}}), (std::vector<std::uint32_t>{0, 2, 3}));
}

TEST(Router, ResendsOnlyWhatIsUnanswered) {
  Router router = router_of(1, 2);
  const RanksByHost all = router.ranks_by_host({0, {2}, {1}});
  Router::Actions first;
  const BatchId batch = router.route(0, std::array{&all}, first);
  router.on_answer(batch, {0, 0b01}, first);
  Router::Actions again;
  for (const RankMask rank : {0b01, 0b10}) router.resend(batch, {0, rank}, again);
  ASSERT_EQ(again.sends.size(), 1);
  EXPECT_EQ(again.sends[0].targets.lowest(), 1);
}

TEST(BatchQueue, RunsNothingAfterABatchHasThrown) {
  BatchQueue queue;
  std::vector<std::string> errors;
  const auto submit = [&](BatchId batch, BatchQueue::Run run) {
    queue.submit({batch, 0, 1, {0, 1}, {batch - 1}}, std::move(run),
                 [&](const Answer& /*answer*/, const Failure& failure) {
                   errors.emplace_back(failure.value().what());
                 });
  };
  submit(2, []() -> std::vector<Report> { throw std::runtime_error("second"); });
  submit(1, []() -> std::vector<Report> { throw std::runtime_error("first"); });
  EXPECT_EQ(errors, (std::vector<std::string>{"first", "first"}));
}

/// A router and real queues, with relays and a network that deliver everything in a random order.
class SimulatedMesh {
 public:
  static constexpr std::uint32_t kHosts = 3;
  static constexpr std::uint32_t kRanks = 12;

  explicit SimulatedMesh(unsigned seed) : random_(seed) {}

  void run() {
    for (int batches = 0; batches < 30 || !events_.empty();) {
      if (batches < 30 && random_() % 6 == 0) {
        issue();
        ++batches;
      } else if (random_() % 200 == 0) {
        kill(random_() % kRanks);
      } else if (!events_.empty()) {
        std::swap(events_[random_() % events_.size()], events_.back());
        const std::function<void()> event = std::move(events_.back());
        events_.pop_back();
        event();
      }
    }
    EXPECT_TRUE(open_parts_.empty());
    EXPECT_EQ(router_.busy_hosts(), 0);
    for (const auto& [queue, batches] : expected_) {
      if (dead_.contains(queue.first)) continue;
      EXPECT_EQ(ran_[queue], batches);
      for (const BatchId batch : batches) EXPECT_EQ(reported_.count({batch, queue.first}), batch % 2);
    }
  }

 private:
  using QueueKey = std::pair<std::uint32_t, StreamId>;

  void issue() {
    const std::array<NDSlice, 4> meshes{NDSlice{0, {kRanks}, {1}}, NDSlice{1, {kHosts, 2}, {4, 1}},
                                        NDSlice{4, {4}, {1}}, NDSlice{3, {kHosts}, {4}}};
    const std::array parts{router_.ranks_by_host(meshes[random_() % 4]),
                           router_.ranks_by_host(meshes[random_() % 4])};
    const StreamId stream = random_() % 2;
    Router::Actions actions;
    const BatchId batch = router_.route(stream, std::array{parts.data(), &parts[1]}, actions);
    std::set<std::uint32_t> ranks;
    for (std::size_t mesh = 0; mesh < parts.size(); ++mesh) {
      for (const RankSet& host : parts[mesh]) {
        for (const std::uint32_t rank : host.ranks())
          open_parts_[{batch, mesh}].insert(*ranks.insert(rank).first);
      }
    }
    for (const std::uint32_t rank : ranks) expected_[{rank, stream}].push_back(batch);
    carry_out(actions);
  }

  void kill(std::uint32_t rank) {
    dead_.insert(rank);
    tell_router([this, rank](Router::Actions& actions) { router_.on_rank_lost(rank, actions); });
  }

  template <typename Change>
  void tell_router(Change change) {
    events_.emplace_back([this, change] {
      Router::Actions actions;
      change(actions);
      carry_out(actions);
    });
  }

  void carry_out(const Router::Actions& actions) {
    for (const auto& [part, rank] : actions.losses) {
      EXPECT_TRUE(dead_.contains(rank) && open_parts_.at({part.batch, part.mesh}).contains(rank));
      failed_parts_.emplace(part.batch, part.mesh);
    }
    for (const auto& [batch, mesh] : actions.completed) {
      // Each of its ranks has answered, unless the part has failed for a dead one.
      for (const std::uint32_t rank : open_parts_.at({batch, mesh}))
        EXPECT_TRUE(answered_.contains({batch, rank}) ||
                    (dead_.contains(rank) && failed_parts_.contains({batch, mesh})));
      open_parts_.erase({batch, mesh});
    }
    for (const BatchHeader& sent : actions.sends) {
      const BatchHeader header = BatchHeader::read(std::as_bytes(std::span<const char>(sent.write())));
      header.needs_relay() ? relay(header)
                           : deliver(header, [this](const Answer& answer) { respond(answer); });
    }
  }

  void relay(const BatchHeader& header) {
    const auto merged = std::make_shared<Answer>(Answer{header.batch, {header.targets.host}});
    for (const std::uint32_t rank : header.targets.ranks()) {
      if (dead_.contains(header.targets.lowest())) return;
      if (random_() % 40 == 0) {
        return tell_router([this, header](Router::Actions& actions) {
          router_.on_relay_failed(header.batch, header.targets.host, "a pipe broke", actions);
        });
      }
      deliver(header.for_rank(rank), [this, merged, targets = header.targets](const Answer& answer) {
        merged->merge(answer);
        const bool due = merged->ranks.mask == targets.mask || random_() % 4 == 0;
        if (due && !dead_.contains(targets.lowest())) respond(*merged);
      });
    }
  }

  void deliver(const BatchHeader& header, const std::function<void(const Answer&)>& then) {
    events_.emplace_back([this, header, then] {
      const QueueKey key{header.targets.lowest(), header.stream};
      if (dead_.contains(key.first)) return;
      const auto run = [this, key, batch = header.batch] {
        ran_[key].push_back(batch);
        return std::vector<Report>(batch % 2, Report{batch, Report::Kind::kError, "failed"});
      };
      queues_[key].submit(header, run,
                          [then](const Answer& answer, const Failure& /*none*/) { then(answer); });
    });
  }

  void respond(const Answer& sent) {
    tell_router([this, bytes = sent.write()](Router::Actions& actions) {
      const Answer answer = Answer::read(std::as_bytes(std::span(bytes)));
      const RankSet fresh{answer.ranks.host, router_.on_answer(answer.batch, answer.ranks, actions)};
      for (const std::uint32_t rank : fresh.ranks()) answered_.emplace(answer.batch, rank);
      for (const auto& [report, mask] : answer.reports) {
        for (const std::uint32_t rank : RankSet{fresh.host, mask & fresh.mask}.ranks())
          reported_.emplace(report.command, rank);
      }
    });
  }

  std::mt19937 random_;
  Router router_ = router_of(kHosts, kRanks / kHosts);
  std::vector<std::function<void()>> events_;
  std::set<std::uint32_t> dead_;
  std::map<QueueKey, BatchQueue> queues_;
  std::map<QueueKey, std::vector<BatchId>> expected_;
  std::map<QueueKey, std::vector<BatchId>> ran_;
  /// By batch and mesh.
  std::map<std::pair<BatchId, std::size_t>, std::set<std::uint32_t>> open_parts_;
  std::set<std::pair<BatchId, std::size_t>> failed_parts_;
  /// By batch and rank.
  std::set<std::pair<BatchId, std::uint32_t>> answered_;
  std::multiset<std::pair<BatchId, std::uint32_t>> reported_;
};

TEST(Router, SurvivorsRunEachBatchOnceAndInOrderWhateverFails) {
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    SimulatedMesh(seed).run();
  }
}

}  // namespace
}  // namespace tensorway::mesh
