#pragma once

#include <map>
#include <unordered_map>

#include "interpreter.h"
#include "tensorway/mesh/controller.h"
#include "tensorway/torch/detail/operators.h"

// Shared by the two paths from an operator to its command: through Python in mesh_controller.cc, and
// straight from the dispatcher in mesh_fast_path.cc. All under the GIL.

namespace tensorway::python {

inline constexpr std::size_t kOperatorNesting = 4;

/// The cached result of shape inference for one call.
struct Plan {
  mesh::Effects effects;
  /// Inputs whose sizes or strides change.
  std::map<std::size_t, mesh::TensorMeta> reshaped;
  /// Builds the result from its leaves; None if the result is a single tensor.
  py::object rebuild;
  /// Only for operators.
  bool draws_random_numbers = false;
};

/// By `plan_key`. It is emptied when it is full.
struct PlanCache {
  void add(const std::string& key, std::shared_ptr<Plan> plan) {
    if (plans.size() == kMaxPlans) std::exchange(plans, {});
    plans[key] = std::move(plan);
  }

  static constexpr std::size_t kMaxPlans = 16'384;
  std::unordered_map<std::string, std::shared_ptr<Plan>> plans;
};

struct OperatorInfo {
  explicit OperatorInfo(const c10::FunctionSchema& schema);

  std::string name;
  /// Each parameter's name, and whether the results' shapes are independent of a number passed there.
  std::vector<std::pair<std::string, bool>> parameters;
};

/// All that the shapes of a call's results may depend on. A learning rate that changes is not part of it.
std::string plan_key(rpc::detail::NamedCall call, const OperatorInfo& info,
                     std::span<const at::Tensor> inputs);

/// Returns the leaves of the operator's result. `unencoded` holds the call, whose tensors have been checked.
py::list issue_operator(const mesh::MeshPtr& mesh, mesh::StreamId stream,
                        const rpc::detail::UnencodedMessage& unencoded, const Plan& plan);

/// Hands the fast path the plan of the operator that this thread has just issued through Python.
void set_last_plan(const std::shared_ptr<Plan>& plan);

void bind_mesh_fast_path(py::module_& module);

}  // namespace tensorway::python
