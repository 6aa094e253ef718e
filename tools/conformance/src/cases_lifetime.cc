// Result and release: however an operation ends, the receiver has the right bytes or a typed error, and
// released memory is left alone.

#include "cases.h"

namespace tensorway::conformance {
namespace {

using namespace std::chrono_literals;

/// Sent after a failure, to show that the pipe still works.
Plan follow_up() { return {1000, {5, kMiB + 5}}; }

std::vector<Plan> shapes() {
  return {
      {0, {8}}, {1, {kMaxInlineBytes}}, {2, {kMaxInlineBytes + 1}}, {3, {5 * kMiB}}, {4, {8, 2 * kMiB, 8}}};
}

void receive_shapes_late(Side& side) {
  side.barrier();
  for (const Plan& plan : shapes()) side.receive(plan);
}

void send_for_discard(Side& side) {
  for (const Plan& plan : shapes()) {
    side.finish(side.start_sends({plan, follow_up()}));
  }
}

void discard(Side& side) {
  for (const Plan& plan : shapes()) {
    side.expect(plan);
    side.receive(follow_up());
  }
}

void drop_at_once(Side& side) {
  std::vector<std::pair<Operation<void>, std::weak_ptr<void>>> dropped;
  for (const Plan& plan : shapes()) {
    const Transfer transfer = side.start_send(plan);
    dropped.emplace_back(transfer.operation, transfer.payload.owner());
  }
  side.barrier();
  for (const auto& [operation, owner] : dropped) {
    side.value(operation.released, "the release of a dropped buffer");
    require(owner.expired(), "a buffer was still owned after its release");
    side.value(operation.result, "sending a dropped buffer");
  }
}

void overwrite_after_release(Side& side) {
  side.barrier();
  for (const Plan& plan : shapes()) {
    const Transfer transfer = side.start_send(plan);
    side.await_release(transfer);
    transfer.payload.scribble();
    side.value(transfer.operation.result, transfer.name);
  }
}

/// Waits for a receive that may end with one of `allowed`. Scribbles over its memory once that is released.
bool await_receive(Side& side, const Transfer& transfer, std::initializer_list<ErrorKind> allowed) {
  const bool arrived = side.succeeded(transfer.operation.result, transfer.name, allowed);
  arrived ? side.finish(transfer) : side.await_release(transfer);
  transfer.payload.scribble();
  return arrived;
}

void require_untouched(const Transfer& transfer) {
  const std::string differences = transfer.payload.differences_from_scribble();
  require(differences.empty(), "after the release from " + transfer.name + ", " + differences);
}

Plan late() { return {0, {6 * kMiB}}; }

void send_until_timeout(Side& side) {
  const Transfer transfer = side.start_send(late(), 50ms);
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kTimedOut}),
          "a send succeeded although nobody had received it");
  // Without the receiver, who has not acted yet.
  side.await_release(transfer);
  transfer.payload.scribble();
  side.barrier();
  side.send(follow_up());
  require(transfer.operation.result.failure().has_value(), "a send that had timed out got a second result");
}

void receive_after_timeout(Side& side) {
  Descriptor descriptor = side.expect(late());
  side.barrier();
  await_receive(side, side.start_receive(std::move(descriptor), late()), {ErrorKind::kTimedOut});
  side.receive(follow_up());
}

constexpr std::uint64_t kImpatientRounds = 8;
constexpr std::initializer_list<std::chrono::microseconds> kShortTimeouts = {0us, 100us, 500us, 2ms};

void send_with_short_timeouts(Side& side) {
  side.send(follow_up());
  for (std::uint64_t round = 0; round < kImpatientRounds; ++round) {
    // From before the first byte moves until after the last.
    const Transfer transfer = side.start_send({round, {6 * kMiB}}, round * round * 100us);
    side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kTimedOut});
    side.await_release(transfer);
    transfer.payload.scribble();
    side.barrier();
  }
}

void receive_short_timeout_sends(Side& side) {
  side.receive(follow_up());
  for (std::uint64_t round = 0; round < kImpatientRounds; ++round) {
    const Plan plan{round, {6 * kMiB}};
    Transfer transfer = side.prepare_receive(plan);
    transfer.operation = side.pipe().receive(side.expect(plan), transfer.payload.buffers());
    await_receive(side, transfer, {ErrorKind::kTimedOut});
    side.barrier();
  }
}

void send_to_short_timeout_receives(Side& side) {
  for (std::size_t round = 0; round < kShortTimeouts.size(); ++round) {
    side.send(late());
    side.send(follow_up());
  }
}

void receive_with_short_timeouts(Side& side) {
  for (const auto timeout : kShortTimeouts) {
    const Transfer transfer = side.start_receive(side.expect(late()), late(), timeout);
    await_receive(side, transfer, {ErrorKind::kTimedOut});
    side.receive(follow_up());
    require_untouched(transfer);
  }
}

constexpr std::initializer_list<ErrorKind> kCloseErrors = {ErrorKind::kClosed, ErrorKind::kPeerLost};

std::vector<Plan> in_flight() { return series(6, 3 * kMiB + 1); }

/// How many of `in_flight()` have arrived, at least, when the pipe is closed.
constexpr std::initializer_list<std::size_t> kHeadStarts = {0, 1, 3};

template <bool Closes>
void send_into_close(Side& side) {
  for (std::size_t round = 0; round < kHeadStarts.size(); ++round) {
    const std::vector<Transfer> transfers = side.start_sends(in_flight());
    side.barrier();
    if (Closes) side.pipe().close();
    // Last first: those are the ones that the receiver is most likely still reading.
    std::uint64_t successes = 0;
    for (std::size_t i = transfers.size(); i-- > 0;) {
      side.await_release(transfers[i]);
      transfers[i].payload.scribble();
      if (side.succeeded(transfers[i].operation.result, transfers[i].name, kCloseErrors))
        successes |= 1U << i;
    }
    const std::uint64_t arrivals = side.barrier();
    require(!Closes || (successes & ~arrivals) == 0, "a send succeeded, yet closing kept it from arriving");
    side.reconnect();
  }
}

template <bool Closes>
void receive_into_close(Side& side) {
  for (const std::size_t head_start : kHeadStarts) {
    // Preparing a target takes as long as filling it, so the earlier ones would be over before the last
    // began.
    std::vector<std::pair<Descriptor, Transfer>> prepared;
    for (const Plan& plan : in_flight()) prepared.emplace_back(side.expect(plan), side.prepare_receive(plan));
    for (std::size_t i = 0; i < prepared.size(); ++i) {
      auto& [descriptor, transfer] = prepared[i];
      if (i == head_start) side.barrier();
      transfer.operation = side.pipe().receive(std::move(descriptor), transfer.payload.buffers());
      if (i < head_start) side.finish(transfer);
    }
    if (Closes) side.pipe().close();
    std::uint64_t arrivals = 0;
    for (std::size_t i = prepared.size(); i-- > 0;) {
      if (await_receive(side, prepared[i].second, kCloseErrors)) arrivals |= 1U << i;
    }
    side.barrier(arrivals);
    side.reconnect();
    for (const auto& each : prepared) require_untouched(each.second);
  }
}

void close_then_overwrite(Side& side) {
  side.send(follow_up());
  const Transfer transfer = side.start_send(late());
  side.barrier();
  side.pipe().close();
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kClosed}),
          "a send succeeded although nobody had received it");
  side.await_release(transfer);
  transfer.payload.scribble();
  side.barrier();
}

void receive_revoked(Side& side) {
  side.receive(follow_up());
  Descriptor descriptor = side.expect(late());
  side.barrier();
  side.barrier();
  await_receive(side, side.start_receive(std::move(descriptor), late()), kCloseErrors);
}

/// More than a ring or a socket holds, and less than the inline credit.
std::vector<Plan> final_messages() { return series(40, 64 * kKiB + 1); }

void send_then_close(Side& side) {
  const std::vector<Transfer> transfers = side.start_sends(final_messages());
  for (const Transfer& transfer : transfers) side.value(transfer.operation.result, transfer.name);
  side.pipe().close();
  side.barrier();
}

void receive_after_close(Side& side) {
  // Closing a socket that has unread input resets it, which throws away what it had yet to deliver.
  for (const Plan& plan : series(200, 64)) side.start_send(plan);
  side.barrier();
  for (const Plan& plan : final_messages()) side.receive(plan);
  require(!side.succeeded(side.pipe().next(), "waiting on a closed pipe", {ErrorKind::kClosed}),
          "a descriptor arrived that was never sent");
}

}  // namespace

std::vector<Case> lifetime_cases() {
  return {{"discard", send_for_discard, discard},
          {"drop_at_once", drop_at_once, receive_shapes_late},
          {"overwrite_after_release", overwrite_after_release, receive_shapes_late},
          {"send_timeout", send_until_timeout, receive_after_timeout},
          {"send_timeout_in_flight", send_with_short_timeouts, receive_short_timeout_sends},
          {"receive_timeout", send_to_short_timeout_receives, receive_with_short_timeouts},
          {"sender_closes_in_flight", send_into_close<true>, receive_into_close<false>},
          {"receiver_closes_in_flight", send_into_close<false>, receive_into_close<true>},
          {"revoked_by_close", close_then_overwrite, receive_revoked},
          {"delivery_before_close", send_then_close, receive_after_close, Needs::kOnlyCpus}};
}

}  // namespace tensorway::conformance
