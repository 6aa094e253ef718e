#include "roster.h"

#include <fmt/format.h>

#include <algorithm>

namespace tensorway::rpc::detail {

void check_worker_name(std::string_view name) {
  constexpr std::string_view kAllowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_:";
  if (name.empty() || name.size() > 127 || name.find_first_not_of(kAllowed) != std::string_view::npos) {
    throw InvalidArgument(
        fmt::format("Worker name must match [A-Za-z0-9-_:]+ and be non-empty and shorter than 128 "
                    "characters, but is \"{}\"",
                    name));
  }
}

Roster::Roster(std::vector<WorkerInfo> workers, std::string_view own_name) : workers_(std::move(workers)) {
  std::ranges::sort(workers_, {}, &WorkerInfo::id);
  for (const WorkerInfo& worker : workers_) {
    check_worker_name(worker.name);
    if (!by_name_.emplace(worker.name, &worker).second) {
      throw InvalidArgument(fmt::format("the worker name \"{}\" is not unique", worker.name));
    }
    if (index(worker) > 0 && workers_[index(worker) - 1].id == worker.id) {
      throw InvalidArgument(fmt::format("the worker id {} is not unique", worker.id));
    }
  }
  self_ = find(own_name);
  if (self_ == nullptr)
    throw InvalidArgument(fmt::format("the list of workers lacks this one, \"{}\"", own_name));
}

const WorkerInfo* Roster::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const WorkerInfo& Roster::at(std::string_view name) const {
  const WorkerInfo* worker = find(name);
  if (worker == nullptr) unknown(fmt::format("\"{}\"", name));
  return *worker;
}

const WorkerInfo& Roster::at(WorkerId id) const {
  const auto found = std::ranges::lower_bound(workers_, id, {}, &WorkerInfo::id);
  if (found == workers_.end() || found->id != id) unknown(fmt::format("with id {}", id));
  return *found;
}

void Roster::unknown(std::string_view what) const {
  constexpr std::size_t kListed = 8;
  std::vector<std::string> known;
  for (std::size_t i = 0; i < std::min(kListed, workers_.size()); ++i) {
    known.push_back(fmt::format("{} ({})", workers_[i].name, workers_[i].id));
  }
  if (workers_.size() > kListed) known.push_back(fmt::format("and {} more", workers_.size() - kListed));
  throw InvalidArgument(
      fmt::format("could not find destination worker {}; the group has {}", what, fmt::join(known, ", ")));
}

}  // namespace tensorway::rpc::detail
