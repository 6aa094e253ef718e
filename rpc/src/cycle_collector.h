#pragma once

#include "references/snapshot.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class AgentCore;

/// Finds and frees values that only keep each other alive. The calling thread leads: it has every worker
/// flush its notes, take a snapshot of its references, take a second one to see what has changed, and free
/// the garbage. Takes the lock as needed; the tracer is set before the agent starts.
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

  /// Runs one step on each worker in `payloads`, and returns their responses. Lost workers are left out.
  Payloads ask(Step step, const Payloads& payloads, Timeout timeout, InterruptCheck check);
  void flush();
  Snapshot snapshot(bool traced);
  void sweep(std::string_view ids);

  AgentCore& agent_;
  Tracer tracer_;
};

}  // namespace tensorway::rpc::detail
