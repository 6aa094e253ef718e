// A receiver that does not keep up holds the sender back, and nothing is lost over it.

#include "cases.h"

namespace tensorway::conformance {
namespace {

using namespace std::chrono_literals;

/// Three times the 4 MiB that a receiver takes inside control frames before it has dispatched any.
std::vector<Plan> backlog() { return series(1500, 8 * kKiB + 1); }

void send_backlog(Side& side) {
  const std::vector<Transfer> transfers = side.start_sends(backlog());
  side.barrier();
  require(!transfers.back().operation.result.done(), "the receiver queues payloads without a bound");
  side.barrier();
  side.finish(transfers);

  // The credit came back ahead of this message, so a small send needs nothing from the receiver again.
  side.receive({});
  side.send({0, {8}});
  side.barrier();
}

void receive_backlog(Side& side) {
  side.barrier();
  side.barrier();
  // Credit delays payloads, never descriptors: all of them arrive before any is received.
  const std::vector<Plan> plans = backlog();
  std::vector<Descriptor> descriptors;
  descriptors.reserve(plans.size());
  for (const Plan& plan : plans) descriptors.push_back(side.expect(plan));
  std::vector<Transfer> transfers;
  transfers.reserve(plans.size());
  for (const Plan& plan : plans)
    transfers.push_back(side.start_receive(std::move(descriptors[plan.id]), plan));
  side.finish(transfers);

  side.send({});
  side.barrier();
  side.receive({0, {8}});
}

constexpr std::size_t kQueue = 8;

std::vector<Plan> through_short_queue() {
  std::vector<Plan> plans = series(25 * kQueue, 100);
  for (std::size_t i = kQueue; i < plans.size(); i += 5) plans[i].sizes = {200 * kKiB};
  return plans;
}

void send_into_full_queue(Side& side) {
  std::vector<Transfer> transfers;
  for (const Plan& plan : through_short_queue()) {
    if (plan.id == kQueue) {
      const Transfer refused = side.start_send({1000, {100}}, 30ms);
      require(!side.succeeded(refused.operation.result, refused.name, {ErrorKind::kTimedOut}),
              "a send went past max_queued_messages");
      side.await_release(refused);
      side.barrier();
    }
    transfers.push_back(side.start_send(plan, side.time_left()));
  }
  side.finish(transfers);
}

void drain_full_queue(Side& side) {
  side.barrier();
  for (const Plan& plan : through_short_queue()) side.receive(plan);
}

}  // namespace

std::vector<Case> flow_cases() {
  return {{"backlog_beyond_credit", send_backlog, receive_backlog, Needs::kOnlyCpus},
          {"full_queue", send_into_full_queue, drain_full_queue, Needs::kNothing,
           [](Config& config) { config.max_queued_messages = kQueue; }}};
}

}  // namespace tensorway::conformance
