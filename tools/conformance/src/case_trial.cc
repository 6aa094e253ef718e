// The first use of a channel between two ends, which tells one that is unusable there from one that is
// broken.

#include "cases.h"
#include "tensorway/backend/channel.h"

namespace tensorway::conformance {
namespace {

Plan trial_message(std::uint64_t id) { return {id, {2 * kMaxInlineBytes}}; }

/// A same-host channel may be out of reach, and two devices may have no link. But a channel for the network
/// that does not decline, and yet cannot connect, is what an operator wants to hear about.
void end_if_unusable(Side& side, const Error& failure) {
  for (const ChannelUse& use : side.pipe().info().channels) {
    if (use.name != side.options().channel) continue;
    if (!use.unlinked.empty()) throw CaseEnded(CaseStatus::kUnusable, use.unlinked.front().reason);
    if (use.unusable.empty()) return;
    const bool skipped = failure.kind() == ErrorKind::kInvalidArgument ||
                         side.registry().channel(use.name).reach() != Reach::kNetwork;
    throw CaseEnded(skipped ? CaseStatus::kUnusable : CaseStatus::kStuck,
                    "channel " + use.name + " does not open: " + use.unusable);
  }
}

void send_trial(Side& side) {
  const Transfer first = side.start_send(trial_message(0));
  if (const Failure& failure = side.outcome(first.operation.result, first.name))
    end_if_unusable(side, *failure);
  side.finish(first);
  side.barrier();

  // Most other cases would only see what follows from an early release: reads of memory that is gone.
  const Transfer second = side.start_send(trial_message(1));
  side.barrier();
  require(!second.operation.released.done() || second.operation.result.failure().has_value(),
          "a buffer was released early, before the receiver had asked for its bytes");
  side.barrier();
  side.finish(second);
}

void receive_trial(Side& side) {
  side.receive(trial_message(0));
  side.barrier();

  Descriptor second = side.expect(trial_message(1));
  side.barrier();
  side.barrier();
  side.finish(side.start_receive(std::move(second), trial_message(1)));
}

}  // namespace

Case trial_case() { return {kTrial, send_trial, receive_trial}; }

}  // namespace tensorway::conformance
