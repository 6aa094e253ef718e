// Turns torch's operators and Python's functions into the controller's commands. All under the GIL.

#include <c10/util/strides.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_map>

#include "calls.h"
#include "mesh.h"
#include "mesh_call_sites.h"
#include "mesh_plans.h"
#include "tensorway/mesh/controller.h"
#include "tensorway/mesh/random.h"
#include "tensorway/torch/detail/seconds.h"
#include "worker.h"

namespace tensorway::python {
namespace {

using mesh::CommandKind;
using mesh::Controller;
using mesh::Effects;
using mesh::MeshHandle;
using mesh::MeshPtr;
using mesh::Shard;
using mesh::StreamId;
using Inputs = std::vector<at::Tensor>;

constexpr const char* kNoData =
    "a mesh.Tensor has no data on the controller. To save it, as save_pretrained does, or to hand it to "
    "another library, get a local copy with fetch_shard; or run this code in a remote function or with spawn";

/// Never destroyed: it holds Python objects.
struct MeshState {
  py::handle tensor_type;
  py::handle argument_error_type;
  py::handle plan_operator;
  py::handle send_torch_settings;
  CallSites call_sites;
  PlanCache cache;
  /// By `OpOverload`.
  std::unordered_map<PyObject*, OperatorInfo> operators;
}& mesh_state = *new MeshState;

/// An input that a command cannot take. Python finds the argument's name for the error message.
struct BadArgument {
  std::size_t input;
  std::string reason;
  bool by_borrow = false;
};

template <typename Body>
auto with_argument_errors(const Inputs& inputs, Body body) {
  const py::handle type = mesh_state.argument_error_type;
  const auto raise = [&](const BadArgument& bad) {
    py::set_error(type, py::object(type(inputs.at(bad.input), bad.reason, bad.by_borrow)));
    return py::error_already_set();
  };
  try {
    return body();
  } catch (const BadArgument& bad) {
    throw raise(bad);
  } catch (const mesh::BorrowConflict& conflict) {
    throw raise({conflict.input, conflict.what(), true});
  }
}

/// Throws `BadArgument` unless the input is a live tensor of that mesh and stream. Null or empty means any.
const mesh::AliasGroup& check_input(const Inputs& inputs, std::size_t index, const MeshHandle* mesh,
                                    std::optional<StreamId> stream) {
  const Shard* shard = Shard::of(inputs[index]);
  if (shard == nullptr)
    throw BadArgument{
        index,
        "it is a local tensor; send it with replicate or scatter, or work on local tensors under "
        "active_mesh(None)"};
  const mesh::AliasGroup& aliases = *shard->aliases;
  if (aliases.dropped) throw BadArgument{index, "it has been dropped"};
  if (mesh != nullptr && aliases.mesh.get() != mesh)
    throw BadArgument{index, "it is on another mesh; move it with to_mesh"};
  if (stream && aliases.stream != *stream)
    throw BadArgument{index, "it belongs to another stream; borrow it"};
  return aliases;
}

void check_inputs(const Inputs& inputs, const MeshHandle& mesh, StreamId stream) {
  for (std::size_t index = 0; index < inputs.size(); ++index) check_input(inputs, index, &mesh, stream);
}

void throttle(Controller& controller) {
  if (!controller.needs_flush()) return;
  const InterruptCheck check = signal_check();
  const NoGil no_gil;
  controller.flush_and_throttle(check);
}

void reshape(const at::Tensor& tensor, const mesh::TensorMeta& meta) {
  if (meta.storage_bytes() > tensor.storage().nbytes()) tensor.storage().set_nbytes(meta.storage_bytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(meta.sizes),
                                                      c10::IntArrayRef(meta.strides), meta.offset);
}

/// A `mesh.Tensor`. It has no memory, but views share a storage as they do on the workers.
py::object make_mesh_tensor(const mesh::TensorMeta& meta, c10::intrusive_ptr<c10::BackendMeta> shard,
                            const at::Tensor& base = {}) {
  const c10::Device device(meta.device, meta.device == at::kCPU || meta.device == at::kMeta ? -1 : 0);
  c10::Storage storage = base.defined()
                             ? base.storage()
                             : c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device),
                                            c10::GetAllocator(at::kMeta), /*resizable=*/true);
  if (!base.defined())
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(kNoData);
  const at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::computeDispatchKey(meta.dtype, at::kStrided, device)),
      c10::scalarTypeToTypeMeta(meta.dtype));
  reshape(tensor, meta);
  tensor._set_conj(meta.conj);
  tensor._set_neg(meta.neg);
  tensor.unsafeGetTensorImpl()->set_backend_meta(std::move(shard));
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
  return checked(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(mesh_state.tensor_type.ptr())));
}

/// `detach` shares the `Shard` of its input, so a tensor needs one of its own before its shape changes.
void give_own_shard(const at::Tensor& tensor, Controller::CommandSpec spec) {
  const rpc::detail::UnencodedMessage alias = rpc::detail::write_call({"aten::alias.default", {tensor}}, 0);
  const Effects view{.outputs = {{mesh::TensorMeta::of(tensor), 0}}};
  const mesh::Shards made = spec.mesh->controller->issue({CommandKind::kOperator,
                                                          spec.mesh,
                                                          spec.stream,
                                                          spec.call_site,
                                                          {&tensor, 1},
                                                          view,
                                                          std::as_bytes(std::span(alias.payload))});
  tensor.unsafeGetTensorImpl()->set_backend_meta(made.front());
}

/// A worker's streams share torch's settings, so those change only while none of them has work.
void sync_torch_settings(const MeshHandle& mesh) {
  const mesh::TorchSettings settings = mesh::current_torch_settings();
  if (settings == mesh.controller->torch_settings) return;
  {
    const InterruptCheck check = signal_check();
    const NoGil no_gil;
    mesh.controller->drain({}, check);
  }
  call(mesh_state.send_torch_settings, {py::int_(mesh.id)});
  mesh.controller->torch_settings = settings;
}

/// Also forgets the known scalars that the command may change.
Controller::CommandSpec prepare_spec(CommandKind kind, const MeshPtr& mesh, StreamId stream,
                                     const Inputs& inputs, const Plan& plan, std::string_view argument,
                                     std::uint64_t seed) {
  sync_torch_settings(*mesh);
  for (const std::uint32_t input : plan.effects.mutated)
    Shard::of(inputs.at(input))->aliases->known_scalar_id = 0;
  if (kind != CommandKind::kOperator) {
    for (const at::Tensor& input : inputs) Shard::of(input)->aliases->known_scalar_id = 0;
  }
  return {kind,
          mesh,
          stream,
          mesh_state.call_sites.current(),
          inputs,
          plan.effects,
          std::as_bytes(std::span(argument)),
          seed};
}

/// Returns the leaves of the command's result.
py::list issue(CommandKind kind, const MeshPtr& mesh, StreamId stream, const Inputs& inputs, const Plan& plan,
               std::string_view argument, std::uint64_t seed = 0, std::span<const MeshPtr> receivers = {}) {
  Controller::CommandSpec spec = prepare_spec(kind, mesh, stream, inputs, plan, argument, seed);
  spec.receivers = receivers;
  for (const auto& entry : plan.reshaped) give_own_shard(inputs[entry.first], spec);
  const mesh::Shards shards = mesh->controller->issue(spec);
  for (const auto& [input, meta] : plan.reshaped) reshape(inputs[input], meta);

  py::list leaves(plan.effects.outputs.size());
  const auto* shard = shards.begin();
  for (std::size_t index = 0; index < leaves.size(); ++index) {
    const auto& [meta, base] = plan.effects.outputs[index];
    const auto which = static_cast<std::size_t>(base);
    if (base == Effects::kNewStorage) {
      leaves[index] = make_mesh_tensor(meta, *shard++);
    } else if (base > Effects::kIgnored) {
      leaves[index] = make_mesh_tensor(
          meta, *shard++,
          which < inputs.size() ? inputs[which] : leaves[which - inputs.size()].cast<at::Tensor>());
    } else {
      leaves[index] = base < Effects::kIgnored ? py::cast(inputs[Effects::returned(base)]) : py::none();
    }
  }
  throttle(*mesh->controller);
  return leaves;
}

py::object result_of(const Plan& plan, const py::list& leaves) {
  return plan.rebuild.is_none() ? py::object(leaves[0]) : call(plan.rebuild, {leaves});
}

const OperatorInfo& operator_entry(py::handle function) {
  const auto found = mesh_state.operators.find(function.ptr());
  if (found != mesh_state.operators.end()) return found->second;
  const auto& schema = function.attr("_schema").cast<const c10::FunctionSchema&>();
  return mesh_state.operators.try_emplace(function.inc_ref().ptr(), schema).first->second;
}

/// A null `mesh` means that of the first mesh tensor. Returns `NotImplemented` for what is not to run as a
/// command: a call with only local tensors, with an argument that cannot be sent, or whose result is a value.
py::object run_operator(py::handle function, const py::tuple& args, py::handle kwargs, MeshPtr mesh,
                        StreamId stream) {
  const OperatorInfo& info = operator_entry(function);
  rpc::detail::NamedCall named{info.name};
  if (!add_arguments(named, args, kwargs)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  for (rpc::Argument& argument : named.arguments) {
    // Each worker has one GPU, which is its current one.
    if (auto* value = std::get_if<c10::IValue>(&argument.value); value != nullptr && value->isDevice())
      *value = c10::Device(value->toDevice().type());
  }
  const rpc::detail::UnencodedMessage unencoded = rpc::detail::write_call(named, kOperatorNesting);
  const Inputs& inputs = unencoded.tensors;
  const auto first = std::ranges::find_if(inputs, Shard::of);
  if (first == inputs.end() && !(mesh && inputs.empty()))
    return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  return with_argument_errors(inputs, [&] {
    if (!mesh) {
      const mesh::AliasGroup& aliases = *Shard::of(*first)->aliases;
      mesh = aliases.mesh;
      stream = aliases.stream;
    }
    check_inputs(inputs, *mesh, stream);
    const std::string key = plan_key(std::move(named), info, inputs);
    std::shared_ptr<Plan> plan;
    if (const auto found = mesh_state.cache.plans.find(key); found != mesh_state.cache.plans.end()) {
      plan = found->second;
    } else {
      const py::object made = call(mesh_state.plan_operator, {function, args, kwargs});
      if (!made.is_none()) plan = made.cast<std::shared_ptr<Plan>>();
      mesh_state.cache.add(key, plan);
    }
    if (!plan) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    py::object result = result_of(*plan, issue_operator(mesh, stream, unencoded, *plan));
    set_last_plan(plan);
    return result;
  });
}

/// `outputs` has a fake tensor or None for each result, with its `Effects::Output::base`.
std::shared_ptr<Plan> make_plan(
    const std::vector<std::pair<std::optional<at::Tensor>, std::int32_t>>& outputs,
    const std::map<std::size_t, std::int32_t>& returned_inputs, std::vector<std::uint32_t> mutated,
    const std::map<std::size_t, at::Tensor>& reshaped, py::object rebuild, bool draws_random_numbers) {
  auto plan =
      std::make_shared<Plan>(Plan{{{}, std::move(mutated)}, {}, std::move(rebuild), draws_random_numbers});
  for (const auto& [tensor, base] : outputs)
    plan->effects.outputs.push_back(
        {tensor ? mesh::TensorMeta::of(*tensor) : mesh::TensorMeta(), tensor ? base : Effects::kIgnored});
  for (const auto& [output, input] : returned_inputs)
    plan->effects.outputs.at(output).base = Effects::returned(input);
  for (const auto& [input, tensor] : reshaped) plan->reshaped[input] = mesh::TensorMeta::of(tensor);
  return plan;
}

mesh::TensorMeta contiguous_like(const at::Tensor& tensor) {
  mesh::TensorMeta meta = mesh::TensorMeta::of(tensor);
  meta.offset = 0;
  meta.conj = meta.neg = false;
  meta.strides = c10::contiguous_strides(meta.sizes);
  return meta;
}

py::object upload(const MeshPtr& mesh, StreamId stream, const at::Tensor& copy) {
  const rpc::detail::UnencodedMessage clone = rpc::detail::write_call({"aten::clone.default", {copy}}, 0);
  return issue(CommandKind::kOperator, mesh, stream, clone.tensors,
               {{{{mesh::TensorMeta::of(copy)}}}, {}, py::none()}, clone.payload)[0];
}

/// Runs `cat` on all parts. Each rank gets its own part, and empty tensors in place of the others.
py::object scatter(const MeshPtr& mesh, StreamId stream, const Inputs& parts,
                   const std::vector<MeshPtr>& receivers) {
  const rpc::detail::UnencodedMessage cat =
      rpc::detail::write_call({"aten::cat.default", {c10::IValue(parts)}}, kOperatorNesting);
  return issue(CommandKind::kOperator, mesh, stream, cat.tensors,
               {{{{contiguous_like(parts.at(0))}}}, {}, py::none()}, cat.payload, /*seed=*/0, receivers)[0];
}

py::object transfer(const at::Tensor& tensor, const MeshPtr& from, const MeshPtr& to, StreamId stream,
                    const mesh::NDSlice& receivers) {
  const Inputs inputs{tensor};
  return with_argument_errors(inputs, [&] {
    check_input(inputs, 0, nullptr, stream);
    const Effects none;
    const Effects made{{{contiguous_like(tensor)}}};
    const std::uint32_t call_site = mesh_state.call_sites.current();
    const WireWriter route = mesh::TransferRoute{from->ranks, receivers}.write();
    const Bytes argument = route.bytes();
    py::object received = make_mesh_tensor(
        made.outputs[0].meta,
        to->controller->transfer({CommandKind::kSend, from, stream, call_site, inputs, none, argument},
                                 {CommandKind::kReceive, to, stream, call_site, {}, made, argument}));
    throttle(*to->controller);
    return received;
  });
}

py::object borrow(const at::Tensor& tensor, StreamId stream, bool mutably) {
  const Inputs inputs{tensor};
  return with_argument_errors(inputs, [&] {
    Controller& controller = *check_input(inputs, 0, nullptr, {}).mesh->controller;
    Shard::of(tensor)->aliases->known_scalar_id = 0;
    py::object borrowed = make_mesh_tensor(
        mesh::TensorMeta::of(tensor),
        controller.borrow(*Shard::of(tensor), stream, mutably, mesh_state.call_sites.current()), tensor);
    throttle(controller);
    return borrowed;
  });
}

mesh::AliasGroup& aliases_of(const at::Tensor& tensor) {
  const Shard* shard = Shard::of(tensor);
  if (shard == nullptr) throw py::type_error("a mesh.Tensor comes only from an operator on a mesh");
  return *shard->aliases;
}

using CommandOutcome = Future<const mesh::FinalStatus>;

py::object fault_to_python(const mesh::FaultPtr& fault) {
  if (!fault) return py::none();
  return py::make_tuple(fault->rank, py::bytes(fault->text), mesh_state.call_sites.frames(fault->call_site));
}

void bind_outcome(py::module_& module) {
  py::class_<CommandOutcome>(module, "CommandOutcome")
      .def("done", &CommandOutcome::done)
      .def("wait", wait_without_gil<const mesh::FinalStatus>)
      .def("fault", [](const CommandOutcome& outcome) { return fault_to_python(outcome.get().fault); })
      .def("values",
           [](const CommandOutcome& outcome) {
             py::list values;
             for (const auto& [value, hosts] : outcome.get().values) {
               py::list ranks;
               for (const mesh::RankSet& host : hosts) {
                 for (const std::uint32_t rank : host.ranks()) ranks.append(rank);
               }
               values.append(py::make_tuple(py::bytes(value), ranks));
             }
             return values;
           })
      .def("on_done", [](const CommandOutcome& outcome, py::function callback) {
        outcome.on_done([held = GilSafeObject(std::move(callback))](const CommandOutcome& /*done*/) mutable {
          run_user_code([&] { call(held.get()); });
        });
      });
}

void bind_handle(py::module_& module) {
  using Self = const std::shared_ptr<MeshHandle>&;
  py::class_<MeshHandle, std::shared_ptr<MeshHandle>>(module, "MeshHandle")
      .def(py::init([](Controller& controller, mesh::NDSlice ranks, std::size_t id) {
        return controller.make_mesh(std::move(ranks), id);
      }))
      .def("check",
           [](Self mesh, StreamId stream, const Inputs& inputs) {
             with_argument_errors(inputs, [&] { check_inputs(inputs, *mesh, stream); });
           })
      .def("call",
           [](Self mesh, StreamId stream, const Inputs& inputs, const Plan& plan, std::string_view pickle,
              bool collective, std::uint64_t seed) {
             return with_argument_errors(inputs, [&] {
               check_inputs(inputs, *mesh, stream);
               return result_of(plan, issue(collective ? CommandKind::kCollective : CommandKind::kFunction,
                                            mesh, stream, inputs, plan, pickle, seed));
             });
           })
      .def("watch",
           [](Self mesh, StreamId stream, const Inputs& inputs, const Plan& plan, std::string_view pickle,
              bool collective, std::uint64_t seed) {
             CommandOutcome outcome = with_argument_errors(inputs, [&] {
               return mesh->controller->watch(
                   prepare_spec(collective ? CommandKind::kCollective : CommandKind::kFunction, mesh, stream,
                                inputs, plan, pickle, seed));
             });
             const NoGil no_gil;
             mesh->controller->flush();
             return outcome;
           })
      .def("upload",
           [](Self mesh, StreamId stream, const at::Tensor& copy) { return upload(mesh, stream, copy); })
      .def("scatter",
           [](Self mesh, StreamId stream, const Inputs& parts,
              const std::vector<std::shared_ptr<MeshHandle>>& receivers) {
             return scatter(mesh, stream, parts, {receivers.begin(), receivers.end()});
           })
      .def("transfer",
           [](Self from, Self to, StreamId stream, const at::Tensor& tensor, const mesh::NDSlice& receivers) {
             return transfer(tensor, from, to, stream, receivers);
           });
}

}  // namespace

OperatorInfo::OperatorInfo(const c10::FunctionSchema& schema)
    : name(schema.name() + "." + (schema.overload_name().empty() ? "default" : schema.overload_name())) {
  // In an operator such as `arange(n, out=x)`, a number sets the shape.
  const bool has_out = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  for (const c10::Argument& parameter : schema.arguments()) {
    const c10::TypeKind kind = parameter.type()->kind();
    parameters.emplace_back(parameter.name(), !has_out && (kind == c10::TypeKind::NumberType ||
                                                           kind == c10::TypeKind::TensorType));
  }
}

std::string plan_key(rpc::detail::NamedCall call, const OperatorInfo& info,
                     std::span<const at::Tensor> inputs) {
  for (std::size_t index = 0; !inputs.empty() && index < call.arguments.size(); ++index) {
    rpc::Argument& argument = call.arguments[index];
    auto* value = std::get_if<c10::IValue>(&argument.value);
    if (value == nullptr || !(value->isDouble() || value->isInt())) continue;
    const bool ignored = argument.keyword.empty()
                             ? info.parameters.at(index).second
                             : std::ranges::count(info.parameters, std::pair(argument.keyword, true)) != 0;
    if (ignored) *value = value->isInt() ? c10::IValue(0) : c10::IValue(0.0);
  }
  WireWriter shapes;
  shapes.put(c10::get_default_dtype_as_scalartype());
  for (const at::Tensor& input : inputs) {
    rpc::detail::TensorLayout::of(input).write(shapes, /*storage=*/0);
    shapes.put(input.device().type());
  }
  return rpc::detail::write_call(call, kOperatorNesting).payload.append(chars_of(shapes.bytes()));
}

py::list issue_operator(const MeshPtr& mesh, StreamId stream, const rpc::detail::UnencodedMessage& unencoded,
                        const Plan& plan) {
  return issue(CommandKind::kOperator, mesh, stream, unencoded.tensors, plan, unencoded.payload,
               plan.draws_random_numbers ? mesh::draw_seed() : 0);
}

void bind_mesh_controller(py::module_& module) {
  py::class_<Controller, std::shared_ptr<Controller>>(module, "Controller")
      .def(py::init([](Worker& worker, py::function warn) {
        return Controller::create(worker.agent(), [held = std::make_shared<GilSafeObject>(std::move(warn))](
                                                      const std::string& text) {
          run_user_code([&] { call(held->get(), {py::bytes(text)}); });
        });
      }))
      .def("add_host", &Controller::add_host)
      .def("on_rank_lost", &Controller::on_rank_lost, py::call_guard<NoGil>())
      .def("drain",
           [](Controller& controller, double seconds) {
             const InterruptCheck check = signal_check();
             const NoGil no_gil;
             return controller.drain(rpc::detail::to_timeout(seconds), check);
           })
      .def("flush_and_throttle",
           [](Controller& controller) {
             const InterruptCheck check = signal_check();
             const NoGil no_gil;
             controller.flush_and_throttle(check);
           })
      .def("close", [](Controller& controller) {
        const mesh::FaultPtr fault = controller.close();
        {
          // So that every future settles.
          const NoGil no_gil;
          controller.flush();
        }
        return fault_to_python(fault);
      });
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan").def(py::init(&make_plan));
  bind_outcome(module);
  bind_handle(module);
  bind_mesh_fast_path(module);

  module.def("install_mesh", [](py::type tensor_type, py::type argument_error_type,
                                py::function plan_operator, py::function send_torch_settings) {
    mesh_state.send_torch_settings = send_torch_settings.release();
    mesh_state.tensor_type = tensor_type.release();
    mesh_state.argument_error_type = argument_error_type.release();
    mesh_state.plan_operator = plan_operator.release();
  });
  module.def("run_operator", [](py::handle function, const py::tuple& args, py::handle kwargs,
                                const std::shared_ptr<MeshHandle>& mesh, StreamId stream) {
    return run_operator(function, args, kwargs, mesh, stream);
  });
  module.def("detached", [](const at::Tensor& tensor) {
    return make_mesh_tensor(mesh::TensorMeta::of(tensor),
                            tensor.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr(), tensor);
  });
  module.def("mesh_and_stream", [](const at::Tensor& tensor) {
    const mesh::AliasGroup& aliases = aliases_of(tensor);
    return py::make_tuple(aliases.mesh->id, aliases.stream, aliases.dropped.load());
  });
  module.def("is_on_mesh", [](py::handle value) {
    return THPVariable_Check(value.ptr()) && Shard::of(THPVariable_Unpack(value.ptr())) != nullptr;
  });
  module.def("known_scalar", [](const at::Tensor& tensor) {
    const mesh::AliasGroup& aliases = aliases_of(tensor);
    const bool known = !aliases.dropped && aliases.known_scalar_id == Shard::of(tensor)->id;
    return known ? std::optional(aliases.known_scalar) : std::nullopt;
  });
  module.def("set_known_scalar", [](const at::Tensor& tensor, double value) {
    mesh::AliasGroup& aliases = aliases_of(tensor);
    aliases.known_scalar_id = Shard::of(tensor)->id;
    aliases.known_scalar = value;
  });
  module.def("current_torch_settings", mesh::current_torch_settings);
  module.def("apply_torch_settings", mesh::apply_torch_settings);
  module.def("draw_seed", mesh::draw_seed);
  module.def("borrow", borrow);
  module.def("drop", [](const at::Tensor& tensor) {
    mesh::AliasGroup& aliases = aliases_of(tensor);
    with_argument_errors({tensor}, [&] { aliases.mesh->controller->drop(aliases); });
  });
}

}  // namespace tensorway::python
