#include "tensorway/mesh/history.h"

#include <tuple>
#include <utility>

namespace tensorway::mesh {
namespace {

void keep_earliest(FaultPtr& kept, const FaultPtr& other) {
  const auto order = [](const Fault& fault) { return std::tuple(fault.command, !fault.lost, fault.rank); };
  if (other && (!kept || order(*other) < order(*kept))) kept = other;
}

}  // namespace

History::EntryPtr History::add(std::uint32_t call_site) {
  ++unsettled_;
  return detail::make_pooled<Entry>(Entry{++last_command_, call_site});
}

void History::depend(const EntryPtr& entry, const EntryPtr& on) {
  if (!on) return;
  if (on->settled()) return keep_earliest(entry->fault, on->fault);
  on->dependents.push_back(entry);
  ++entry->pending;
}

void History::fail(Entry& entry, std::uint32_t rank, std::string text, bool lost) {
  keep_earliest(entry.fault,
                std::make_shared<Fault>(Fault{entry.command, rank, entry.call_site, std::move(text), lost}));
}

void History::complete(const EntryPtr& entry, std::vector<EntryPtr>& settled) {
  detail::Vector<EntryPtr> stack{entry};
  while (!stack.empty()) {
    const EntryPtr next = std::move(stack.back());
    stack.pop_back();
    if (--next->pending > 0) continue;
    --unsettled_;
    if (next->inputs_valid && next->fault && next->fault->lost) next->fault = nullptr;
    if (next->watched) settled.push_back(next);
    for (EntryPtr& dependent : std::exchange(next->dependents, {})) {
      keep_earliest(dependent->fault, next->fault);
      stack.push_back(std::move(dependent));
    }
  }
}

}  // namespace tensorway::mesh
