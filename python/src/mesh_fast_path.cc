// Issues an operator straight from torch's dispatcher if a call like it has gone through Python before. That
// halves its cost. A call that is new, has a handler or is invalid goes to Python, which raises all errors.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include <set>

#include "mesh_plans.h"

namespace tensorway::python {
namespace {

/// The dispatch key just above `Python`. Torch reserves it for other libraries.
constexpr c10::DispatchKey kFastPathKey = c10::DispatchKey::Fake;

/// A copy of the thread's `Target` in Python, which keeps the mesh alive.
struct ThreadTarget {
  std::weak_ptr<const mesh::MeshHandle> mesh;
  mesh::StreamId stream = 0;
  int backward_pass = -1;
};

thread_local ThreadTarget thread_target;
thread_local std::weak_ptr<Plan> last_plan;

/// Under the GIL. Never destroyed: it holds Python objects.
struct FastPathState {
  bool installed = false;
  py::handle mode_type;
  std::set<std::string> python_only;
  PlanCache cache;
  /// Empty for an operator that always goes through Python.
  std::unordered_map<const c10::FunctionSchema*, std::optional<OperatorInfo>> operators;
}& fast_path = *new FastPathState;

bool returns_one_list(const c10::FunctionSchema& schema) {
  return schema.returns().size() == 1 && *schema.returns()[0].type() == *c10::ListType::ofTensors();
}

const std::optional<OperatorInfo>& info_of(const c10::FunctionSchema& schema) {
  const auto [entry, fresh] = fast_path.operators.try_emplace(&schema);
  if (!fresh) return entry->second;
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  OperatorInfo info(schema);
  if (!fast_path.python_only.contains(info.name) &&
      (returns_one_list(schema) || std::ranges::all_of(schema.returns(), is_tensor))) {
    entry->second = std::move(info);
  }
  return entry->second;
}

/// Whether no other mode, and no `torch.compile`, wants to see the call.
bool only_the_mesh_intercepts() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::stack_len() == 1 &&
         py::type::handle_of(Modes::get_stack_at(0)->ptr(getPyInterpreter())).is(fast_path.mode_type) &&
         _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == _PyEval_EvalFrameDefault;
}

/// The argument as the Python path would send it. Empty if it cannot be sent.
std::optional<rpc::Argument::Value> sendable(const c10::IValue& value, const c10::Argument& parameter) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return c10::IValue();
    if (!tensor.unsafeGetTensorImpl()->is_wrapped_number() || mesh::Shard::of(tensor) != nullptr)
      return value;
    const c10::impl::ExcludeDispatchKeyGuard locally(c10::python_ks.add(kFastPathKey));
    return c10::IValue(tensor.item());
  }
  if (value.isDevice()) return c10::IValue(c10::Device(value.toDevice().type()));
  if (value.isInt()) {
    const c10::Type* type = parameter.real_type().get();
    if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0).get();
    if (type->kind() == c10::TypeKind::ScalarTypeType) return value.toScalarType();
    if (type->kind() == c10::TypeKind::LayoutType) return value.toLayout();
    if (type->kind() == c10::TypeKind::MemoryFormatType) return value.toMemoryFormat();
    return value;
  }
  const bool plain = value.isNone() || value.isBool() || value.isDouble() || value.isComplexDouble() ||
                     value.isString() || (value.isList() && !value.isSymIntList());
  return plain ? std::optional<rpc::Argument::Value>(value) : std::nullopt;
}

/// The call's mesh and stream, or null if an input does not belong there. In a backward pass they are the
/// first input's.
std::pair<mesh::MeshPtr, mesh::StreamId> target_of(std::span<const at::Tensor> inputs) {
  mesh::MeshPtr mesh;
  mesh::StreamId stream = thread_target.stream;
  if (thread_target.backward_pass == torch::autograd::get_current_graph_task_id()) {
    mesh = thread_target.mesh.lock();
  } else if (const mesh::Shard* first = inputs.empty() ? nullptr : mesh::Shard::of(inputs.front())) {
    mesh = first->aliases->mesh;
    stream = first->aliases->stream;
  }
  for (const at::Tensor& input : inputs) {
    const mesh::Shard* shard = mesh::Shard::of(input);
    if (shard == nullptr || shard->aliases->dropped || shard->aliases->mesh != mesh ||
        shard->aliases->stream != stream) {
      return {};
    }
  }
  return {mesh, stream};
}

void push_results(const c10::FunctionSchema& schema, const py::list& leaves, torch::jit::Stack& stack) {
  const auto tensor_of = [](py::handle leaf) {
    return leaf.is_none() ? at::Tensor() : THPVariable_Unpack(leaf.ptr());
  };
  torch::jit::drop(stack, schema.arguments().size());
  if (returns_one_list(schema)) {
    c10::List<at::Tensor> list;
    for (const py::handle leaf : leaves) list.push_back(tensor_of(leaf));
    stack.emplace_back(std::move(list));
    return;
  }
  for (std::size_t index = 0; index < schema.returns().size(); ++index)
    stack.emplace_back(tensor_of(leaves[index]));
}

/// Returns whether it has issued the call. Sets `key` if only the plan was missing from the cache.
bool try_cached_plan(const c10::FunctionSchema& schema, torch::jit::Stack& stack, std::string& key) {
  const py::gil_scoped_acquire gil;
  if (!only_the_mesh_intercepts()) return false;
  const std::optional<OperatorInfo>& info = info_of(schema);
  if (!info) return false;
  rpc::detail::NamedCall named{info->name};
  named.arguments.reserve(schema.arguments().size());
  for (const c10::IValue& value : torch::jit::last(stack, schema.arguments().size())) {
    const c10::Argument& parameter = schema.arguments()[named.arguments.size()];
    std::optional<rpc::Argument::Value> sent = sendable(value, parameter);
    if (!sent) return false;
    named.arguments.emplace_back(std::move(*sent), parameter.kwarg_only() ? parameter.name() : "");
  }
  try {
    const rpc::detail::UnencodedMessage unencoded = rpc::detail::write_call(named, kOperatorNesting);
    const auto [mesh, stream] = target_of(unencoded.tensors);
    if (!mesh) return false;
    std::string wanted = plan_key(std::move(named), *info, unencoded.tensors);
    const auto found = fast_path.cache.plans.find(wanted);
    if (found == fast_path.cache.plans.end()) {
      key = std::move(wanted);
      return false;
    }
    // Another thread may empty the cache while this one waits for room.
    const std::shared_ptr<Plan> plan = found->second;
    push_results(schema, issue_operator(mesh, stream, unencoded, *plan), stack);
    return true;
  } catch (const mesh::BorrowConflict&) {
    return false;
  } catch (const Error&) {
    return false;
  }
}

void issue_or_redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::string key;
  // The cache is keyed by a schema's address, and other libraries' schemas may be freed.
  const bool eligible = keys.has(c10::DispatchKey::Python) && op.schema().name().starts_with("aten::");
  if (eligible && try_cached_plan(op.schema(), *stack, key)) return;
  last_plan.reset();
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFastPathKey), stack);
  if (key.empty()) return;
  const py::gil_scoped_acquire gil;
  if (std::shared_ptr<Plan> plan = last_plan.lock()) fast_path.cache.add(key, std::move(plan));
}

}  // namespace

void set_last_plan(const std::shared_ptr<Plan>& plan) { last_plan = plan; }

void bind_mesh_fast_path(py::module_& module) {
  module.def("install_fast_path", [](py::type mode_type, std::set<std::string> python_only) {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    // Another library has the key, so every call goes through Python.
    if (dispatcher.hasBackendFallbackForDispatchKey(kFastPathKey)) return;
    fast_path.mode_type = mode_type.release();
    fast_path.python_only = std::move(python_only);
    [[maybe_unused]] static const auto* const registration =
        new c10::RegistrationHandleRAII(dispatcher.registerFallback(
            kFastPathKey, c10::KernelFunction::makeFromBoxedFunction<&issue_or_redispatch>(), "mesh"));
    fast_path.installed = true;
  });
  module.def("set_target",
             [](const std::shared_ptr<mesh::MeshHandle>& mesh, mesh::StreamId stream, int backward_pass) {
               thread_target = {mesh, stream, backward_pass};
               if (fast_path.installed)
                 c10::impl::tls_set_dispatch_key_included(kFastPathKey, mesh != nullptr);
             });
}

}  // namespace tensorway::python
