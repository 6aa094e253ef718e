#include <gmock/gmock.h>

#include <future>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using testing::StartsWith;

constexpr MessageType kMake = user_request(3);

/// Tells of its end, and may hold references.
struct Tracked final : Value {
  explicit Tracked(Tally& tally) : ended(tally) {}
  ~Tracked() override { ended.add(); }

  Tally& ended;
  std::vector<Reference> held;
};

Tracked& tracked(const Reference& reference) { return dynamic_cast<Tracked&>(*reference.value().get()); }

Message carrying(MessageType type, std::vector<Reference> references) {
  return {.type = type, .references = std::move(references)};
}

/// Each agent answers `kMake` by setting the last reference's value, which keeps the others.
class ReferencesTest : public testing::Test {
 protected:
  explicit ReferencesTest(const AgentOptions& options = {}) : group_(3, Config::defaults(), options) {
    for (Agent& agent : group_) {
      agent.handle(kMake, [this](Message request, const WorkerInfo& /*caller*/) {
        auto value = std::make_shared<Tracked>(freed_);
        value->held.assign(request.references.begin(), request.references.end() - 1);
        request.references.back().set_value(std::move(value));
        return answer(request);
      });
    }
  }

  Reference make(WorkerId from, WorkerId owner, std::vector<Reference> held = {}) {
    Reference made = held.emplace_back(group_[from].reserve(owner));
    group_[from].call(owner, carrying(kMake, std::move(held)));
    return made;
  }

  /// Makes `kAsk` hand `to` the request's references.
  std::future<std::vector<Reference>> catch_references(WorkerId to) {
    const auto caught = std::make_shared<std::promise<std::vector<Reference>>>();
    group_[to].handle(kAsk, [caught](Message request, const WorkerInfo& /*caller*/) {
      caught->set_value(std::move(request.references));
      return answer(request);
    });
    return caught->get_future();
  }

  Tally freed_;
  Group group_;
};

TEST_F(ReferencesTest, AValueLivesUntilItsLastUserDropsIt) {
  auto caught = catch_references(2);
  group_.start();
  // Passed on and dropped before the owner can have heard of it.
  group_[0].call(2, carrying(kAsk, {make(0, 1)}));
  std::vector<Reference> third = caught.get();
  EXPECT_TRUE(third.at(0).confirmed());
  EXPECT_EQ(third[0].owner().name, "w1");
  EXPECT_THAT(outcome([&] { (void)third[0].value(); }), StartsWith("InvalidArgument: only its owner"));
  group_[0].collect_cycles();
  EXPECT_EQ(freed_.count(), 0U);
  third.clear();
  freed_.await();
}

TEST_F(ReferencesTest, ThoseOfAResponseThatComesTooLateAreDropped) {
  Tally timed_out;
  group_[1].handle(kAsk, [&](const Message& request, const WorkerInfo& /*caller*/) {
    timed_out.await();
    return carrying(response_type(request.type), {group_[1].own(std::make_shared<Tracked>(freed_))});
  });
  group_.start();
  EXPECT_THAT(outcome(group_[0].call(1, {kAsk}, {.timeout = 1ms}, {.runs_late = true})),
              StartsWith("TimedOut"));
  timed_out.add();
  freed_.await();
}

TEST_F(ReferencesTest, ThoseOfARefusedRequestAreDropped) {
  group_.start();
  const Reference never_made = group_[0].reserve(0);
  EXPECT_THAT(outcome(group_[0].call(1, carrying(kOther, {make(0, 2)}))), StartsWith("Remote"));
  freed_.await();
  EXPECT_THAT(outcome([&] { group_[0].call(1, carrying(kEcho, {never_made})); }),
              StartsWith("InvalidArgument: a reserved reference"));
  group_[0].call(0, carrying(kOther, {never_made}));
  EXPECT_THAT(outcome(never_made.value().failure()), StartsWith("Remote: the call that was to create"));
}

TEST_F(ReferencesTest, AMessageCarriesMoreThanItsMetadataHolds) {
  group_.start();
  constexpr std::size_t kCount = 5000;
  {
    Message request{kEcho};
    for (std::size_t index = 0; index < kCount; ++index)
      request.references.push_back(group_[0].own(std::make_shared<Tracked>(freed_)));
    const Message response = group_[0].call(1, request).result.get();
    EXPECT_TRUE(
        std::ranges::equal(request.references, response.references, {}, &Reference::id, &Reference::id));
    request.references.resize(Config::defaults().max_buffers + 1, request.references[0]);
    EXPECT_THAT(outcome([&] { group_[0].call(1, request); }), testing::HasSubstr("over the limit"));
  }
  freed_.await(kCount);
}

TEST_F(ReferencesTest, AnotherAgentsCannotBeSent) {
  group_.start();
  EXPECT_THAT(outcome([&] { group_[1].call(2, carrying(kEcho, {make(0, 1)})); }),
              StartsWith("InvalidArgument: cannot send a reference that belongs to another agent"));
}

TEST_F(ReferencesTest, ALostUserHoldsNothingAndALostOwnersAreLost) {
  group_.start();
  const Reference of_the_lost = group_[0].reserve(1);
  // Awaited, since a shutdown drops a handler that has not started.
  group_[0].call(1, carrying(kMake, {of_the_lost})).result.get();
  const Reference by_the_lost = make(1, 0);
  group_[0].call(1, carrying(kEcho, {of_the_lost})).result.get();
  group_[1].call(0, carrying(kEcho, {by_the_lost})).result.get();
  group_[1].shutdown();
  freed_.await(2);
  EXPECT_THAT(outcome(of_the_lost.failure()), StartsWith("PeerLost"));
  EXPECT_THAT(outcome(by_the_lost.failure()), StartsWith("Closed"));
  const Message passed_on = group_[0].call(2, carrying(kEcho, {of_the_lost})).result.get();
  EXPECT_THAT(outcome(passed_on.references.at(0).failure()), StartsWith("PeerLost"));
}

TEST_F(ReferencesTest, ARefusedCreationLosesTheReference) {
  group_.start();
  group_[0].call(1, {kEcho}).result.get();
  group_[1].shutdown();
  group_[0].call(1, {kEcho}).result.wait();
  const Reference refused = group_[0].reserve(1);
  group_[0].call(1, carrying(kMake, {refused})).result.wait();
  EXPECT_THAT(outcome(refused.failure()), StartsWith("PeerLost"));
  EXPECT_EQ(outcome(group_[0].call(2, carrying(kEcho, {refused}))), "ok");
}

TEST_F(ReferencesTest, ShutdownFailsAValueThatIsStillToCome) {
  auto caught = catch_references(1);
  group_.start();
  group_[0].call(1, carrying(kAsk, {group_[0].reserve(1)}));
  const std::vector<Reference> pending = caught.get();
  group_[1].shutdown();
  EXPECT_THAT(outcome(pending.at(0).value().failure()), StartsWith("Closed"));
}

TEST_F(ReferencesTest, AReferenceWaitsForAnOwnerThatIsJoining) {
  auto caught = catch_references(2);
  for (WorkerId id = 0; id < 3; ++id) group_[id].start_open(id);
  group_[2].introduce({group_[0].url()});
  group_[0].introduce({group_[1].url()});
  group_[0].call(2, carrying(kAsk, {make(0, 1)}));
  group_[0].call(2, {kEcho}).result.get();
  group_[1].introduce({group_[2].url()});
  const Reference early = caught.get().at(0);
  EXPECT_TRUE(early.confirmed());
  EXPECT_EQ(early.owner().name, "w1");
}

class OneThreadReferencesTest : public ReferencesTest {
 protected:
  OneThreadReferencesTest() : ReferencesTest({.handler_threads = 1}) {}
};

TEST_F(OneThreadReferencesTest, WaitingForConfirmationHoldsNoThread) {
  // The owner is not started, so it holds all that it is sent.
  auto caught = catch_references(2);
  group_[0].start(group_.workers);
  group_[2].start(group_.workers);
  const PendingCall held = group_[0].call(2, carrying(kAsk, {make(0, 1)}));
  EXPECT_EQ(outcome(group_[0].call(2, {kEcho})), "ok");
  EXPECT_FALSE(held.result.done());
  group_[1].start(group_.workers);
  EXPECT_TRUE(caught.get().at(0).confirmed());
}

HeapGraph trace_tracked(std::span<const std::shared_ptr<Value>> values) {
  HeapGraph graph;
  for (HeapGraph::Node node = 0; node < values.size(); ++node) {
    for (const Reference& held : dynamic_cast<Tracked&>(*values[node]).held)
      graph.references.emplace_back(node, held);
  }
  return graph;
}

TEST_F(ReferencesTest, CyclesAreFreedOnlyOnceNothingElseReachesThem) {
  for (Agent& agent : group_) agent.set_tracer({.tidy = {}, .trace = trace_tracked});
  group_.start();
  std::optional<Reference> root = group_[0].own(std::make_shared<Tracked>(freed_));
  {
    const Reference last = make(0, 2, {make(0, 1, {*root})});
    tracked(*root).held.push_back(last);
  }
  std::vector<std::future<void>> synced;
  for (Agent& agent : group_) synced.push_back(std::async(std::launch::async, [&agent] { agent.sync(); }));
  synced.clear();
  EXPECT_EQ(group_[1].collect_cycles(), 0U);
  EXPECT_EQ(freed_.count(), 0U);
  root.reset();
  EXPECT_EQ(group_[1].collect_cycles(), 3U);
  freed_.await(3);
}

}  // namespace
}  // namespace tensorway::rpc::test
