#include "profiling.h"

#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>

#include <thread>

#include "common/wrapping.h"
#include "tensorway/tensorway.h"

namespace tensorway::rpc::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;

/// Of a callee that spent `length` on the call, and the middle half of that in an operator.
ProfileReport report_from(nanoseconds start, nanoseconds length) {
  const ProfiledEvent event{.kind = ProfiledEvent::Kind::kOperator,
                            .name = "aten::add",
                            .start = start + length / 4,
                            .end = start + length * 3 / 4,
                            .finished = true,
                            .shapes = {{2, 3}, {}}};
  return {.start = start, .end = start + length, .events = {event}};
}

std::vector<std::string> names_of(const std::vector<ProfiledEvent>& events) {
  std::vector<std::string> names;
  names.reserve(events.size());
  for (const ProfiledEvent& event : events) names.push_back(event.name);
  return names;
}

TEST(ProfileClocks, ACalleeThatIsHoursOffLandsInTheMiddleOfTheCall) {
  for (const nanoseconds skew : {7h, -7h}) {
    EventLog log(false, 10);
    const EventLog::Slot call = log.open({});
    const nanoseconds sent = EventLog::now();
    log.close(call, sent + 1s, 1, report_from(sent + skew, 400ms));
    const auto events = log.take().events;
    EXPECT_LE(std::chrono::abs((events[1].start - events[0].start) - (events[0].end - events[1].end)), 1ns);
    EXPECT_EQ(events[1].end - events[1].start, 200ms);
  }
}

TEST(ProfileClocks, ASharedClockIsLeftAlone) {
  EventLog log(false, 10);
  const EventLog::Slot call = log.open({});
  const nanoseconds sent = EventLog::now();
  log.close(call, sent + 1s, 1, report_from(sent + 900ms, 40ms));
  EXPECT_EQ(log.take().events[1].start, sent + 910ms);
}

TEST(ProfileClocks, AQuickCallPlacesOneThatStoodInAQueue) {
  EventLog log(false, 10);
  const EventLog::Slot quick = log.open({});
  const EventLog::Slot queued = log.open({});
  const nanoseconds sent = EventLog::now();
  log.close(quick, sent + 3s, 1, report_from(sent + 5h + 1s, 1s));
  log.close(queued, sent + 1h, 1, report_from(sent + 5h + 55min, 4min));
  EXPECT_LE(std::chrono::abs(log.take().events[3].start - (sent + 56min)), 1min);
}

TEST(ProfileClocks, EventsStayInTheCallWhenTheClockJumpsOrRunsFast) {
  EventLog log(false, 10);
  for (const auto& [skew, length] : {std::pair{1h, 1s}, {2h, 1s}, {2h, 60s}}) {
    const EventLog::Slot call = log.open({});
    const nanoseconds sent = EventLog::now();
    log.close(call, sent + 2s, 1, report_from(sent + skew, length));
  }
  const auto events = log.take().events;
  for (std::size_t call = 0; call < events.size(); call += 2) {
    EXPECT_LE(events[call].start, events[call + 1].start);
    EXPECT_LT(events[call + 1].start, events[call + 1].end);
    EXPECT_LE(events[call + 1].end, events[call].end);
  }
}

TEST(ProfileReports, TheLimitCountsTheEventsOfNestedCalls) {
  EventLog log(false, 2);
  const EventLog::Slot call = log.open({.name = std::string(ProfileReport::kMaxNameBytes + 1, 'x')});
  ProfileReport nested = report_from(1h, 1ms);
  nested.events.resize(3);
  nested.dropped = 10;
  log.close(call, EventLog::now(), 1, nested);
  EXPECT_EQ(log.open({}), std::nullopt);
  const ProfileReport report = log.take();
  EXPECT_EQ(report.events.size(), 2U);
  EXPECT_EQ(report.events[0].name.size(), ProfileReport::kMaxNameBytes);
  EXPECT_EQ(report.dropped, 13U);
}

TEST(ProfileReports, MalformedOnesAreRefused) {
  const ProfileReport good = report_from(1h, 1s);
  const std::string bytes = good.encode();
  EXPECT_EQ(ProfileReport::decode(bytes).encode(), bytes);
  for (std::size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THROW(ProfileReport::decode(bytes.substr(0, size)), InvalidMessage) << size;

  std::vector<ProfileReport> bad(6, good);
  bad[0].end = nanoseconds::max();
  bad[1].events[0].end = good.end + 1ns;
  bad[2].events[0].kind = ProfiledEvent::Kind{4};
  bad[3].events[0].name.resize(ProfileReport::kMaxNameBytes + 1);
  bad[4].events[0].shapes.resize(ProfileReport::kMaxShapes + 1);
  bad[5].events.resize(ProfileReport::kMaxEvents + 1, good.events[0]);
  for (const ProfileReport& report : bad)
    EXPECT_THROW(ProfileReport::decode(report.encode()), InvalidMessage);
}

/// A worker that calls itself, and runs `body_` for each call.
class ProfiledCalls : public testing::Test {
 protected:
  ProfiledCalls() {
    agent_.handle(MessageType::RUN_WITH_PROFILING_REQ, [this](const Message& request, const WorkerInfo&) {
      const auto profile = std::make_shared<CalleeProfile>(Unwrapper(request).unwrap(), agent_.self());
      Message response{.type = MessageType::SCRIPT_RET};
      body_(profile, response);
      return response;
    });
    agent_.start({{"w", 0, agent_.url()}});
  }

  Future<Message> call() {
    Message request{.type = MessageType::SCRIPT_CALL};
    const auto profiled = ProfiledCall::begin(request, "f", agent_.self(), agent_.self());
    return profiled->follow(agent_.call(0, std::move(request)).result);
  }

  std::function<void(const std::shared_ptr<CalleeProfile>&, Message&)> body_;
  Agent agent_{"w", builtin_registry(), Config::defaults()};
};

TEST_F(ProfiledCalls, ScopesRecordOnceOnAnyThreadAndNotAfterTheResponse) {
  body_ = [](const auto& profile, Message& response) {
    std::thread([&] {
      const CalleeProfile::Scope scope(profile);
      RECORD_USER_SCOPE("elsewhere");
    }).join();
    { RECORD_USER_SCOPE("outside"); }
    const CalleeProfile::Scope scope(profile);
    const CalleeProfile::Scope again(CalleeProfile::current());
    RECORD_USER_SCOPE("open");
    profile->finish(response);
    at::ones(1);
  };
  EXPECT_FALSE(profiling());
  CallRecorder recorder(false);
  EXPECT_TRUE(profiling());
  call().get();
  const auto events = recorder.stop();
  EXPECT_FALSE(profiling());
  EXPECT_THAT(names_of(events),
              testing::ElementsAre("f(w -> w)", "serve#f(w -> w)", "elsewhere", "serve#f(w -> w)", "open"));
  EXPECT_FALSE(events.back().finished);
  EXPECT_LE(events.back().end, events.front().end);
}

TEST_F(ProfiledCalls, AScopeInsideThatOfAnotherCallTakesItsEventsAndShapes) {
  body_ = [this](const auto& profile, Message& response) {
    std::string fields(1 + 2 * sizeof(std::uint64_t), '\0');
    const CalleeProfile::Scope outer(std::make_shared<CalleeProfile>(fields, agent_.self()));
    const at::Tensor input = at::ones({2, 3});
    const CalleeProfile::Scope inner(profile);
    input.t();
    profile->finish(response);
  };
  CallRecorder recorder(true);
  call().get();
  const auto events = recorder.stop();
  EXPECT_THAT(names_of(events), testing::Contains("aten::t").Times(1));
  EXPECT_THAT(events.at(2).shapes, testing::ElementsAre(testing::ElementsAre(2, 3)));
}

TEST_F(ProfiledCalls, AMalformedReportFailsTheCallAndLeavesItsSpan) {
  body_ = [](const auto& /*profile*/, Message& response) {
    wrap(response, MessageType::RUN_WITH_PROFILING_RESP, "nonsense");
  };
  CallRecorder recorder(false);
  EXPECT_THROW(call().get(), InvalidMessage);
  const auto events = recorder.stop();
  ASSERT_EQ(events.size(), 1U);
  EXPECT_TRUE(events[0].finished);
}

}  // namespace
}  // namespace tensorway::rpc::detail
