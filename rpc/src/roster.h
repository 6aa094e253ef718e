#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

/// Throws `InvalidArgument`.
void check_worker_name(std::string_view name);

/// The workers of a group. Constant, so any thread may read it.
class Roster {
 public:
  /// Throws `InvalidArgument`.
  Roster(std::vector<WorkerInfo> workers, std::string_view own_name);
  Roster(const Roster&) = delete;
  Roster& operator=(const Roster&) = delete;
  ~Roster() = default;

  /// In the order of their ids.
  [[nodiscard]] const std::vector<WorkerInfo>& workers() const { return workers_; }
  [[nodiscard]] const WorkerInfo& self() const { return *self_; }
  [[nodiscard]] const WorkerInfo* find(std::string_view name) const;

  /// These throw `InvalidArgument`.
  [[nodiscard]] const WorkerInfo& at(std::string_view name) const;
  [[nodiscard]] const WorkerInfo& at(WorkerId id) const;

  /// The worker's place in `workers()`.
  [[nodiscard]] std::size_t index(const WorkerInfo& worker) const { return &worker - workers_.data(); }

 private:
  [[noreturn]] void unknown(std::string_view what) const;

  std::vector<WorkerInfo> workers_;
  std::map<std::string_view, const WorkerInfo*> by_name_;
  const WorkerInfo* self_ = nullptr;
};

}  // namespace tensorway::rpc::detail
