#include "cycle_collector.h"

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// A group that keeps passing references around never comes to rest.
constexpr int kMostPasses = 6;

Surveys read_surveys(const std::map<WorkerId, std::string>& answers) {
  Surveys surveys;
  for (const auto& [worker, bytes] : answers) surveys.emplace(worker, Survey::read(bytes));
  return surveys;
}

}  // namespace

std::size_t CycleCollector::collect(Timeout timeout, InterruptCheck check) {
  const Clock::time_point began = Clock::now();
  const auto step = [&](Step which, const Orders& orders) {
    return ask(which, orders, timeout ? Timeout(*timeout - (Clock::now() - began)) : timeout, check);
  };
  {
    const Engine::Lock lock(agent_.engine());
    if (!agent_.started()) return 0;
  }
  Orders everybody;
  for (const WorkerInfo& worker : agent_.workers()) everybody[worker.id];

  std::size_t freed = 0;
  for (int pass = 0; pass < kMostPasses; ++pass) {
    everybody = step(Step::kFlush, everybody);
    const Surveys first = read_surveys(step(Step::kSurvey, everybody));
    const Garbage garbage = find_garbage(first, read_surveys(step(Step::kRecount, everybody)));
    Orders sweeps;
    for (const auto& [owner, ids] : garbage.values) {
      sweeps[owner].assign(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(ReferenceId));
      freed += ids.size();
    }
    step(Step::kSweep, sweeps);
    if (!garbage.restless) break;
  }
  return freed;
}

CycleCollector::Orders CycleCollector::ask(Step step, const Orders& orders, Timeout timeout,
                                           InterruptCheck check) {
  const WorkerId self = agent_.roster().self().info.id;
  const auto request = [step](const std::string& order) {
    return Message{MessageType::COLLECT_CYCLES_REQ, static_cast<char>(step) + order};
  };
  bool closed = false;
  {
    const Engine::Lock lock(agent_.engine());
    closed = agent_.closed();
  }
  std::map<WorkerId, Future<Message>> calls;
  for (const auto& [worker, order] : orders) {
    if (worker != self && !closed)
      calls[worker] = agent_.call(worker, request(order), {.timeout = timeout}, {.urgent = true}).result;
  }
  Orders answers;
  if (orders.contains(self)) answers[self] = serve(request(orders.at(self))).payload;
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
    response.payload = survey(step == Step::kSurvey).write();
  }
  return response;
}

void CycleCollector::flush() {
  std::vector<Future<Message>> flushes;
  {
    const Engine::Lock lock(agent_.engine());
    agent_.references().flush();
    for (const auto& link : std::set(agent_.membership().links())) {
      if (link->admitted()) flushes.push_back(agent_.call_own(*link, kFlush));
    }
  }
  for (const Future<Message>& flush : flushes) flush.wait();
}

Survey CycleCollector::survey(bool traced) {
  Survey survey;
  std::vector<std::shared_ptr<Value>> values;
  std::map<ReferenceId, std::size_t> holds;
  {
    const Engine::Lock lock(agent_.engine());
    const References& references = agent_.references();
    survey.restless = references.freeing() || references.ledger().in_transit();
    for (const RecordPtr& record : references.ledger().records()) {
      Survey::Entry& entry = survey.entries[record->id];
      entry.touched = record->touched;
      if (!traced) continue;
      entry.users.assign(record->users.begin(), record->users.end());
      entry.rooted = record->holds > 0;
      holds[record->id] = record->holds;
      const auto* slot = static_cast<const Slot*>(record->slot.get());
      if (slot == nullptr || !slot->value.done() || slot->value.failure()) continue;
      entry.node = static_cast<HeapGraph::Node>(values.size());
      values.push_back(slot->value.get());
    }
  }
  if (holds.empty() || !tracer_.trace) return survey;

  const HeapGraph graph = tracer_.trace(values);
  survey.edges.insert(graph.edges.begin(), graph.edges.end());
  std::map<const Anchor*, long> copies;
  for (const auto& [node, reference] : graph.references) {
    const Anchor& anchor = References::anchor_of(reference);
    if (&anchor.core != &agent_) continue;
    survey.references.emplace(node, reference.id());
    // The graph has a copy of each copy.
    const bool all_found = 2 * ++copies[&anchor] == References::copies_of(reference);
    if (all_found && holds.contains(reference.id()) && !reference.failure() && --holds[reference.id()] == 0)
      survey.entries[reference.id()].rooted = false;
  }
  return survey;
}

void CycleCollector::sweep(std::string_view ids) {
  std::set<ReferenceId> garbage;
  for (WireReader in(std::as_bytes(std::span(ids))); !in.rest().empty();)
    garbage.insert(in.get<ReferenceId>());
  std::vector<std::shared_ptr<void>> slots;
  const Engine::Lock lock(agent_.engine());
  for (const RecordPtr& record : agent_.references().ledger().records()) {
    if (!record->owned || !garbage.contains(record->id)) continue;
    slots.push_back(std::move(record->slot));
    agent_.references().slot_of(record).promise.fail(Closed("the value was freed by collect_cycles"));
  }
}

}  // namespace tensorway::rpc::detail
