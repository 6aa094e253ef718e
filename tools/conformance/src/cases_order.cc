// What stays in order, what may overtake, and traffic from both ends and many threads at once.

#include <atomic>

#include "cases.h"

namespace tensorway::conformance {
namespace {

std::vector<Plan> assorted(const Side& side) {
  Random random = side.random();
  std::vector<Plan> plans;
  for (std::size_t id = 0; id < 60; ++id) {
    plans.push_back({id, {id % 3 == 0 ? kMaxInlineBytes + 1 + random.size(21) : random.size(12)}});
  }
  return plans;
}

void send_assorted(Side& side) { side.finish(side.start_sends(assorted(side))); }

std::vector<Descriptor> expect_all(Side& side, const std::vector<Plan>& plans) {
  std::vector<Descriptor> descriptors;
  descriptors.reserve(plans.size());
  for (const Plan& plan : plans) descriptors.push_back(side.expect(plan));
  return descriptors;
}

/// Asks for all descriptors before looking at any: the requests must be answered in order too.
void receive_in_order(Side& side) {
  const std::vector<Plan> plans = assorted(side);
  std::vector<Future<Descriptor>> announced(plans.size());
  for (auto& future : announced) future = side.pipe().next();
  std::vector<Transfer> transfers;
  transfers.reserve(plans.size());
  for (const Plan& plan : plans) {
    transfers.push_back(side.start_receive(side.value(announced[plan.id], "waiting for a descriptor"), plan));
  }
  side.finish(transfers);
}

/// Finishes each before starting another, so a channel that serves in send order gets stuck.
void receive_out_of_order(Side& side) {
  const std::vector<Plan> plans = assorted(side);
  std::vector<Descriptor> descriptors = expect_all(side, plans);
  for (const std::size_t i : side.random().order(plans.size())) {
    side.finish(side.start_receive(std::move(descriptors[i]), plans[i]));
  }
}

std::vector<Plan> large_then_smaller(const Side& side) {
  return {{0, {side.large_size() / 2 + kMiB}}, {1, {8}}, {2, {200 * kKiB}}};
}

void send_past_large(Side& side) {
  const std::vector<Transfer> sent = side.start_sends(large_then_smaller(side));
  side.finish(sent[1]);
  side.finish(sent[2]);
  require(!sent[0].operation.result.done(), "a large send ended before the receiver had chosen its memory");
  side.barrier();
  side.finish(sent[0]);
}

void receive_past_large(Side& side) {
  const std::vector<Plan> plans = large_then_smaller(side);
  Descriptor large = side.expect(plans[0]);
  side.receive(plans[1]);
  side.receive(plans[2]);
  side.barrier();
  side.finish(side.start_receive(std::move(large), plans[0]));
}

std::vector<Plan> laned() {
  return {{0, {6 * kMiB}, 1}, {1, {200 * kKiB}, 1}, {2, {8}, 1}, {3, {kMiB}, 2}, {4, {8}, 2}, {5, {8}}};
}

void send_on_lanes(Side& side) { side.finish(side.start_sends(laned())); }

void receive_on_lanes(Side& side) {
  const std::vector<Plan> plans = laned();
  std::vector<Descriptor> descriptors = expect_all(side, plans);
  const auto start = [&](std::size_t i) { return side.start_receive(std::move(descriptors[i]), plans[i]); };

  const Transfer third = start(2);
  const Transfer second = start(1);
  const Transfer other_lane = start(4);
  side.finish(start(5));
  require(!other_lane.operation.result.done(), "a message completed ahead of an earlier one on its lane");

  // A discarded message makes way, and one lane does not wait for another.
  { const Descriptor discarded = std::move(descriptors[3]); }
  side.finish(other_lane);
  require(!second.operation.result.done() && !third.operation.result.done(),
          "a message completed while an earlier one on its lane had not been received");

  const Transfer first = start(0);
  side.value(third.operation.result, third.name);
  require(first.operation.result.done() && second.operation.result.done(),
          "a small message overtook a large one on its lane");
  side.finish({first, second, third});
}

/// More than any socket or ring holds, so each end must read while its own writes are stuck.
void both_directions(Side& side) {
  std::vector<Plan> plans = series(24, kMaxInlineBytes);
  for (std::size_t i = 0; i < plans.size(); i += 6) plans[i].sizes = {side.large_size() / 4 + i};
  const std::vector<Transfer> sent = side.start_sends(plans);
  std::vector<Transfer> received;
  received.reserve(plans.size());
  for (const Plan& plan : plans) received.push_back(side.start_receive(side.expect(plan), plan));
  side.finish(sent);
  side.finish(received);
}

void several_threads(Side& side) {
  constexpr std::size_t kThreads = 4;
  constexpr std::size_t kEach = 60;
  Random random = side.random();
  std::vector<Plan> plans;
  for (std::size_t id = 0; id < kThreads * kEach; ++id)
    plans.push_back({id, {random.size(20), random.size(18)}});

  std::vector<std::atomic<bool>> seen(plans.size());
  side.in_parallel(2 * kThreads, [&](std::size_t thread) {
    for (std::size_t i = 0; i < kEach; ++i) {
      if (thread < kThreads) {
        side.send(plans[thread * kEach + i]);
        continue;
      }
      Descriptor descriptor = side.next();
      const std::uint64_t id = id_of(descriptor);
      require(id < plans.size() && !seen[id].exchange(true),
              "message " + std::to_string(id) + " is one too many");
      side.finish(side.start_receive(std::move(descriptor), plans[id]));
    }
  });
}

/// Holds up to eight descriptors, and receives or discards them in any order.
void receive_at_random(Side& side, const std::vector<Plan>& plans, Random& random) {
  std::vector<std::pair<Descriptor, const Plan*>> held;
  std::vector<Transfer> started;
  for (std::size_t taken = 0; taken < plans.size() || !held.empty();) {
    if (taken < plans.size() && held.size() <= random.below(8)) {
      held.emplace_back(side.expect(plans[taken]), &plans[taken]);
      ++taken;
      continue;
    }
    const auto chosen = held.begin() + static_cast<std::ptrdiff_t>(random.below(held.size()));
    auto [descriptor, plan] = std::move(*chosen);
    held.erase(chosen);
    if (random.below(5) != 0) started.push_back(side.start_receive(std::move(descriptor), *plan));
  }
  side.finish(started);
}

void random_mix(Side& side) {
  Random random = side.random();
  std::vector<Plan> plans(200);
  for (std::size_t id = 0; id < plans.size(); ++id) {
    Plan& plan = plans[id];
    plan.id = id;
    plan.sizes.resize(random.size(4));
    for (std::size_t& size : plan.sizes) size = random.size(21);
    plan.lane = static_cast<Lane>(random.below(3));
    plan.layout = random.below(4) == 0 ? Layout::kPacked : Layout::kScattered;
    plan.metadata_bytes = random.size(16);
  }
  side.in_parallel(2, [&](std::size_t thread) {
    thread == 0 ? receive_at_random(side, plans, random) : side.finish(side.start_sends(plans));
  });
}

}  // namespace

std::vector<Case> order_cases() {
  return {{"descriptor_order", send_assorted, receive_in_order},
          {"receive_out_of_order", send_assorted, receive_out_of_order},
          {"small_overtakes_large", send_past_large, receive_past_large},
          {"ordered_lanes", send_on_lanes, receive_on_lanes},
          {"both_directions", both_directions, both_directions},
          {"several_threads", several_threads, several_threads},
          {"random_mix", random_mix, random_mix}};
}

}  // namespace tensorway::conformance
