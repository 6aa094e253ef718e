// A transfer waits for the streams of both ends, and nothing else does: no thread, no other message, no
// deadline.

#include "cases.h"

namespace tensorway::conformance {
namespace {

using namespace std::chrono_literals;

/// Ample for a transfer that wrongly does not wait.
constexpr Clock::duration kChance = 50ms;

Plan held_up() { return {0, {8, kMiB + 1}}; }
Plan bystander() { return {1, {8, kMiB + 1}}; }

// Each case starts with a message of the same shape: a driver may wait for all its streams when it allocates.

void send_behind_slow_stream(Side& side) {
  side.finish(side.start_sends({held_up(), bystander()}));
  Transfer transfer = side.prepare_send(held_up());
  Transfer other = side.prepare_send(bystander());
  side.meet();
  Stall stall = transfer.payload.stall();
  side.start_send(transfer, held_up());
  side.start_send(other, bystander());
  side.finish(other);
  require(!stall || !transfer.operation.result.wait_for(kChance), "a send did not wait for its stream");
  stall.reset();
  side.finish(transfer);
}

/// With `Stalls`, the first target's stream has yet to write to it.
template <bool Stalls>
void receive_pair(Side& side) {
  side.receive(held_up());
  side.receive(bystander());
  Transfer transfer = side.prepare_receive(held_up());
  Transfer other = side.prepare_receive(bystander());
  side.meet();
  Stall stall = Stalls ? transfer.payload.stall() : nullptr;
  transfer.payload.scribble();
  transfer.operation = side.pipe().receive(side.expect(held_up()), transfer.payload.buffers());
  other.operation = side.pipe().receive(side.expect(bystander()), other.payload.buffers());
  side.finish(other);
  require(!stall || !transfer.operation.result.wait_for(kChance), "a receive did not wait for its stream");
  stall.reset();
  side.finish(transfer);
}

void send_pair(Side& side) {
  side.finish(side.start_sends({held_up(), bystander()}));
  Transfer transfer = side.prepare_send(held_up());
  Transfer other = side.prepare_send(bystander());
  side.meet();
  side.start_send(transfer, held_up());
  side.start_send(other, bystander());
  side.finish({other, transfer});
}

void time_out_behind_slow_stream(Side& side) {
  side.send(bystander());
  Transfer transfer = side.prepare_send(held_up());
  Stall stall = transfer.payload.stall();
  side.start_send(transfer, held_up(), 10ms);
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kTimedOut}),
          "a send succeeded although nobody had received it");
  side.await_release(transfer);
  stall.reset();
  side.meet();
  side.send(bystander());
}

void receive_what_timed_out(Side& side) {
  side.receive(bystander());
  Descriptor descriptor = side.expect(held_up());
  side.meet();
  const Transfer transfer = side.start_receive(std::move(descriptor), held_up());
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kTimedOut}),
          "a message arrived that its sender had taken back");
  side.receive(bystander());
}

void send_to_one_who_closes(Side& side) {
  side.send(bystander());
  const Transfer transfer = side.start_send(held_up());
  side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kClosed, ErrorKind::kPeerLost});
  side.await_release(transfer);
}

void close_behind_slow_stream(Side& side) {
  side.receive(bystander());
  Transfer transfer = side.prepare_receive(held_up());
  Descriptor descriptor = side.expect(held_up());
  const Stall stall = transfer.payload.stall();
  transfer.operation = side.pipe().receive(std::move(descriptor), transfer.payload.buffers());
  side.pipe().close();
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kClosed}) || !stall,
          "a receive did not wait for its stream");
  side.await_release(transfer);
}

}  // namespace

std::vector<Case> stream_cases() {
  return {{"slow_sending_stream", send_behind_slow_stream, receive_pair<false>, Needs::kADevice},
          {"slow_receiving_stream", send_pair, receive_pair<true>, Needs::kADevice},
          {"timeout_behind_stream", time_out_behind_slow_stream, receive_what_timed_out, Needs::kADevice},
          {"close_behind_stream", send_to_one_who_closes, close_behind_slow_stream, Needs::kADevice}};
}

}  // namespace tensorway::conformance
