// A transfer waits for the streams of both ends, and nothing else does: no thread, no other message, no
// deadline.

#include "cases.h"

namespace tensorway::conformance {
namespace {

using namespace std::chrono_literals;

/// Ample for a transfer that wrongly does not wait.
constexpr Clock::duration kChance = 50ms;

Plan delayed_message() { return {0, {8, kMiB + 1}}; }
Plan independent_message() { return {1, {8, kMiB + 1}}; }

// Each case starts with a message of the same shape: a driver may wait for all its streams when it allocates.

void send_behind_slow_stream(Side& side) {
  side.finish(side.start_sends({delayed_message(), independent_message()}));
  Transfer transfer = side.prepare_send(delayed_message());
  Transfer other = side.prepare_send(independent_message());
  side.barrier();
  Stall stall = transfer.payload.stall();
  side.start_send(transfer, delayed_message());
  side.start_send(other, independent_message());
  side.finish(other);
  require(!stall || !transfer.operation.result.wait_for(kChance), "a send did not wait for its stream");
  stall.reset();
  side.finish(transfer);
}

/// With `Stalls`, the first target's stream has yet to write to it.
template <bool Stalls>
void receive_pair(Side& side) {
  side.receive(delayed_message());
  side.receive(independent_message());
  Transfer transfer = side.prepare_receive(delayed_message());
  Transfer other = side.prepare_receive(independent_message());
  side.barrier();
  Stall stall = Stalls ? transfer.payload.stall() : nullptr;
  transfer.payload.scribble();
  transfer.operation = side.pipe().receive(side.expect(delayed_message()), transfer.payload.buffers());
  other.operation = side.pipe().receive(side.expect(independent_message()), other.payload.buffers());
  side.finish(other);
  require(!stall || !transfer.operation.result.wait_for(kChance), "a receive did not wait for its stream");
  stall.reset();
  side.finish(transfer);
}

void send_pair(Side& side) {
  side.finish(side.start_sends({delayed_message(), independent_message()}));
  Transfer transfer = side.prepare_send(delayed_message());
  Transfer other = side.prepare_send(independent_message());
  side.barrier();
  side.start_send(transfer, delayed_message());
  side.start_send(other, independent_message());
  side.finish({other, transfer});
}

void time_out_behind_slow_stream(Side& side) {
  side.send(independent_message());
  Transfer transfer = side.prepare_send(delayed_message());
  Stall stall = transfer.payload.stall();
  side.start_send(transfer, delayed_message(), 10ms);
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kTimedOut}),
          "a send succeeded although nobody had received it");
  side.await_release(transfer);
  stall.reset();
  side.barrier();
  side.send(independent_message());
}

void receive_what_timed_out(Side& side) {
  side.receive(independent_message());
  Descriptor descriptor = side.expect(delayed_message());
  side.barrier();
  const Transfer transfer = side.start_receive(std::move(descriptor), delayed_message());
  require(!side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kTimedOut}),
          "a message arrived that its sender had taken back");
  side.receive(independent_message());
}

void send_to_closing_receiver(Side& side) {
  side.send(independent_message());
  const Transfer transfer = side.start_send(delayed_message());
  side.succeeded(transfer.operation.result, transfer.name, {ErrorKind::kClosed, ErrorKind::kPeerLost});
  side.await_release(transfer);
}

void close_behind_slow_stream(Side& side) {
  side.receive(independent_message());
  Transfer transfer = side.prepare_receive(delayed_message());
  Descriptor descriptor = side.expect(delayed_message());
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
          {"close_behind_stream", send_to_closing_receiver, close_behind_slow_stream, Needs::kADevice}};
}

}  // namespace tensorway::conformance
