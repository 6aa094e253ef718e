#pragma once

#include "references/snapshot.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class AgentCore;

/// Finds and frees values that keep each other alive. The thread that asks leads: it has every worker send
/// its notes, survey its references, count them again, and sweep. Takes the lock as needed; the tracer is set
/// before the agent starts.
class CycleCollector {
 public:
  explicit CycleCollector(AgentCore& agent) : agent_(agent) {}

  void swap_tracer(Tracer& tracer) { std::swap(tracer_, tracer); }
  std::size_t collect(Timeout timeout, InterruptCheck check);
  /// The handler of `COLLECT_CYCLES_REQ`.
  Message serve(const Message& request);

 private:
  enum class Step : char { kFlush, kSnapshot, kRecount, kSweep };
  using Payloads = std::map<WorkerId, std::string>;

  /// Workers that are lost give no answer.
  Payloads ask(Step step, const Payloads& payloads, Timeout timeout, InterruptCheck check);
  void flush();
  Snapshot snapshot(bool traced);
  void sweep(std::string_view ids);

  AgentCore& agent_;
  Tracer tracer_;
};

}  // namespace tensorway::rpc::detail
