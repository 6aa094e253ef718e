#include "worker_table.h"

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

WorkerTable::WorkerTable(std::vector<WorkerInfo> workers, std::string_view own_name, bool open)
    : open_(open) {
  std::ranges::sort(workers, {}, &WorkerInfo::id);
  for (WorkerInfo& worker : workers) add_unique(std::move(worker));
  self_ = find(own_name);
  if (self_ == nullptr)
    throw InvalidArgument(fmt::format("the list of workers lacks this one, \"{}\"", own_name));
}

void WorkerTable::add_unique(WorkerInfo worker) {
  check_worker_name(worker.name);
  if (find(worker.name) != nullptr)
    throw InvalidArgument(fmt::format("the worker name \"{}\" is not unique", worker.name));
  if (find(worker.id) != nullptr)
    throw InvalidArgument(fmt::format("the worker id {} is not unique", worker.id));
  add(std::move(worker));
}

Peer& WorkerTable::add(WorkerInfo worker) {
  const std::array holders{find(worker.name), find(worker.id)};
  Peer& added = peers_.emplace_back(Peer{std::move(worker)});
  const std::lock_guard lock(mutex_);
  for (Peer* holder : holders) {
    if (holder == nullptr) continue;
    holder->left = true;
    by_name_.erase(holder->info.name);
    by_id_.erase(holder->info.id);
  }
  by_name_.emplace(added.info.name, &added);
  by_id_.emplace(added.info.id, &added);
  return added;
}

Peer* WorkerTable::find(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

Peer* WorkerTable::find(WorkerId id) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

const Peer* WorkerTable::latest_at(std::string_view url) const {
  const auto found =
      std::find_if(peers_.rbegin(), peers_.rend(), [&](const Peer& peer) { return peer.info.url == url; });
  return found == peers_.rend() ? nullptr : &*found;
}

Peer& WorkerTable::at(std::string_view name) const {
  Peer* peer = find(name);
  if (peer == nullptr) unknown(fmt::format("\"{}\"", name));
  return *peer;
}

Peer& WorkerTable::at(WorkerId id) const {
  Peer* peer = find(id);
  if (peer == nullptr) unknown(fmt::format("with id {}", id));
  return *peer;
}

void WorkerTable::unknown(std::string_view what) const {
  constexpr std::size_t kListed = 8;
  std::vector<std::string> known;
  const std::lock_guard lock(mutex_);
  for (auto next = by_id_.begin(); next != by_id_.end() && known.size() < kListed; ++next)
    known.push_back(fmt::format("{} ({})", next->second->info.name, next->first));
  if (by_id_.size() > kListed) known.push_back(fmt::format("and {} more", by_id_.size() - kListed));
  throw InvalidArgument(
      fmt::format("could not find destination worker {}; the group has {}", what, fmt::join(known, ", ")));
}

}  // namespace tensorway::rpc::detail
