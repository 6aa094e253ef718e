#pragma once

#include "link/frame_link.h"
#include "pipe/completion_queue.h"
#include "pipe/setup.h"

namespace tensorway::detail {

/// What the sender, the receiver and the channels of one pipe share. Owned by the progress lock.
struct PipeState {
  const std::shared_ptr<ContextCore> context;
  /// The peer, as errors call it.
  std::string label;
  /// The control connection.
  FrameLink link;
  /// Ends the pipe because a channel has failed. Not from inside a channel.
  const Callback<void(const Error&)> fail;

  EngineCore& engine = context->engine();
  const Config& config = context->config();
  const Limits limits = Limits::of(config);
  const std::shared_ptr<CompletionQueue> completions = std::make_shared<CompletionQueue>(engine);
  Negotiated negotiated{};
  PeerMetrics metrics{};
  /// Why no more messages are sent or received.
  Failure closed{};
};

}  // namespace tensorway::detail
