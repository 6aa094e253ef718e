#include "cycle_collector.h"

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// Limits `collect`, which would never end in a group that keeps passing references around.
constexpr int kMaxPasses = 6;

Snapshots read_snapshots(const std::map<WorkerId, std::string>& answers) {
  Snapshots snapshots;
  for (const auto& [worker, bytes] : answers) snapshots.emplace(worker, Snapshot::read(bytes));
  return snapshots;
}

}  // namespace

std::size_t CycleCollector::collect(Timeout timeout, InterruptCheck check) {
  const Clock::time_point began = Clock::now();
  const auto step = [&](Step which, const Payloads& payloads) {
    return ask(which, payloads, timeout ? Timeout(*timeout - (Clock::now() - began)) : timeout, check);
  };
  {
    const Engine::Lock lock(agent_.engine());
    if (!agent_.started()) return 0;
  }
  Payloads all_workers;
  for (const WorkerInfo& worker : agent_.workers()) all_workers[worker.id];

  std::size_t freed = 0;
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    all_workers = step(Step::kFlush, all_workers);
    const Snapshots first = read_snapshots(step(Step::kSnapshot, all_workers));
    const Garbage garbage = find_garbage(first, read_snapshots(step(Step::kRecount, all_workers)));
    Payloads sweeps;
    for (const auto& [owner, ids] : garbage.values) {
      sweeps[owner].assign(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(ReferenceId));
      freed += ids.size();
    }
    step(Step::kSweep, sweeps);
    if (!garbage.changing) break;
  }
  return freed;
}

CycleCollector::Payloads CycleCollector::ask(Step step, const Payloads& payloads, Timeout timeout,
                                             InterruptCheck check) {
  const WorkerId self = agent_.worker_table().self().info.id;
  const auto request = [step](const std::string& payload) {
    return Message{MessageType::COLLECT_CYCLES_REQ, static_cast<char>(step) + payload};
  };
  bool closed = false;
  {
    const Engine::Lock lock(agent_.engine());
    closed = agent_.closed();
  }
  std::map<WorkerId, Future<Message>> calls;
  for (const auto& [worker, payload] : payloads) {
    if (worker != self && !closed)
      calls[worker] = agent_.call(worker, request(payload), {.timeout = timeout}, {.urgent = true}).result;
  }
  Payloads answers;
  if (payloads.contains(self)) answers[self] = serve(request(payloads.at(self))).payload;
  for (const auto& [worker, call] : calls) {
    call.wait(check);
    if (!call.failure() || call.failure()->kind() != ErrorKind::kPeerLost)
      answers[worker] = call.get().payload;
  }
  return answers;
}

Message CycleCollector::serve(const Message& request) {
  Message response{MessageType::COLLECT_CYCLES_RESP};
  const auto step = WireReader(std::as_bytes(std::span(request.payload))).get<Step>();
  if (step == Step::kFlush) {
    flush();
  } else if (step == Step::kSweep) {
    sweep(std::string_view(request.payload).substr(1));
    if (tracer_.tidy) tracer_.tidy();
  } else {
    response.payload = snapshot(step == Step::kSnapshot).write();
  }
  return response;
}

void CycleCollector::flush() {
  std::vector<Future<Message>> flushes;
  {
    const Engine::Lock lock(agent_.engine());
    agent_.references().flush();
    for (const auto& link : std::set(agent_.membership().links())) {
      if (link->admitted()) flushes.push_back(agent_.call_control(*link, {.type = kFlush}));
    }
  }
  for (const Future<Message>& flush : flushes) flush.wait();
}

Snapshot CycleCollector::snapshot(bool traced) {
  Snapshot snapshot;
  std::vector<std::shared_ptr<Value>> values;
  std::map<ReferenceId, std::size_t> holds;
  {
    const Engine::Lock lock(agent_.engine());
    const ReferenceManager& references = agent_.references();
    snapshot.changing = references.freeing() || references.ledger().in_transit();
    for (const RecordPtr& record : references.ledger().records()) {
      Snapshot::Entry& entry = snapshot.entries[record->id];
      entry.version = record->version;
      if (!traced) continue;
      entry.users.assign(record->users.begin(), record->users.end());
      entry.rooted = record->holds > 0;
      holds[record->id] = record->holds;
      const auto* owned_value = static_cast<const OwnedValue*>(record->owned_value.get());
      if (owned_value == nullptr || !owned_value->value.done() || owned_value->value.failure()) continue;
      entry.node = static_cast<HeapGraph::Node>(values.size());
      values.push_back(owned_value->value.get());
    }
  }
  if (holds.empty() || !tracer_.trace) return snapshot;

  const HeapGraph graph = tracer_.trace(values);
  snapshot.edges.insert(graph.edges.begin(), graph.edges.end());
  std::map<const ReferenceHandle*, long> copies;
  for (const auto& [node, reference] : graph.references) {
    const ReferenceHandle& handle = ReferenceManager::handle_of(reference);
    if (&handle.core != &agent_) continue;
    snapshot.references.emplace(node, reference.id());
    // The graph holds one more copy of the `Reference` for each that it found, hence the factor of two.
    const bool all_found = 2 * ++copies[&handle] == ReferenceManager::copies_of(reference);
    if (all_found && holds.contains(reference.id()) && !reference.failure() && --holds[reference.id()] == 0)
      snapshot.entries[reference.id()].rooted = false;
  }
  return snapshot;
}

void CycleCollector::sweep(std::string_view ids) {
  std::set<ReferenceId> garbage;
  for (WireReader in(std::as_bytes(std::span(ids))); !in.rest().empty();)
    garbage.insert(in.get<ReferenceId>());
  std::vector<std::shared_ptr<void>> dropped;
  const Engine::Lock lock(agent_.engine());
  for (const RecordPtr& record : agent_.references().ledger().records()) {
    if (!record->owned || !garbage.contains(record->id)) continue;
    dropped.push_back(std::move(record->owned_value));
    agent_.references().owned_value_of(record).promise.fail(Closed("the value was freed by collect_cycles"));
  }
}

}  // namespace tensorway::rpc::detail
