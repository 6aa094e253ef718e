// From torch's operators and Python's functions to the controller's commands. All under the GIL.

#include <c10/util/strides.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_map>

#include "calls.h"
#include "mesh.h"
#include "sites.h"
#include "tensorway/mesh/controller.h"
#include "tensorway/torch/detail/seconds.h"
#include "worker.h"

namespace tensorway::python {
namespace {

using mesh::Controller;
using mesh::Effects;
using mesh::Kind;
using mesh::Place;
using mesh::PlacePtr;
using mesh::Shard;
using mesh::StreamId;
using Inputs = std::vector<at::Tensor>;

constexpr std::size_t kMostPlans = 16'384;
constexpr std::size_t kOperatorNesting = 4;

/// What inference has found out about a call.
struct Plan {
  Effects effects;
  /// Inputs whose sizes or strides change.
  std::map<std::size_t, mesh::Shape> reshaped;
  /// Makes the result from its leaves; None if it is the only one.
  py::object rebuild;
};

/// Never destroyed: it holds Python objects.
struct MeshState {
  py::handle tensor_type;
  py::handle plan_operator;
  Sites sites;
  std::unordered_map<std::string, std::shared_ptr<Plan>> plans;
  /// By `OpOverload`: its name, and for each parameter whether a number there leaves the shapes alone.
  std::unordered_map<PyObject*, std::pair<std::string, std::vector<std::pair<std::string, bool>>>> operators;
}& mesh_state = *new MeshState;

/// A wrong argument. Python names it.
struct Refusal {
  std::size_t input;
  std::string reason;
  bool by_borrow = false;
};

template <typename Body>
auto naming_refusals(const Inputs& inputs, Body body) {
  static const py::handle refused =
      py::object(py::module_::import("tensorway.mesh._errors").attr("Refused")).release();
  const auto raise = [&](const Refusal& refusal) {
    py::set_error(refused, py::object(refused(inputs.at(refusal.input), refusal.reason, refusal.by_borrow)));
    return py::error_already_set();
  };
  try {
    return body();
  } catch (const Refusal& refusal) {
    throw raise(refusal);
  } catch (const mesh::BorrowConflict& conflict) {
    throw raise({conflict.input, conflict.what(), true});
  }
}

/// `place` is null if any will do.
const mesh::Family& check_input(const Inputs& inputs, std::size_t index, const Place* place,
                                std::optional<StreamId> stream) {
  const Shard* shard = Shard::of(inputs[index]);
  if (shard == nullptr) throw Refusal{index, "it is a local tensor"};
  const mesh::Family& family = *shard->family;
  if (family.dropped) throw Refusal{index, "it has been dropped"};
  if (place != nullptr && family.place.get() != place)
    throw Refusal{index, "it is on another mesh; move it with to_mesh"};
  if (stream && family.stream != *stream) throw Refusal{index, "it belongs to another stream; borrow it"};
  return family;
}

void check_inputs(const Inputs& inputs, const Place& place, StreamId stream) {
  for (std::size_t index = 0; index < inputs.size(); ++index) check_input(inputs, index, &place, stream);
}

void go_on(Controller& controller) {
  if (!controller.crowded()) return;
  const InterruptCheck check = signal_check();
  const NoGil no_gil;
  controller.make_room(check);
}

void reshape(const at::Tensor& tensor, const mesh::Shape& shape) {
  if (shape.storage_bytes() > tensor.storage().nbytes()) tensor.storage().set_nbytes(shape.storage_bytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(shape.sizes),
                                                      c10::IntArrayRef(shape.strides), shape.offset);
}

/// A `mesh.Tensor`. It has no memory, but views share a storage as they do on the workers.
py::object stand_in(const mesh::Shape& shape, c10::intrusive_ptr<c10::BackendMeta> shard,
                    const at::Tensor& base = {}) {
  const c10::Device device(shape.device, shape.device == at::kCPU || shape.device == at::kMeta ? -1 : 0);
  c10::Storage storage = base.defined()
                             ? base.storage()
                             : c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device),
                                            c10::GetAllocator(at::kMeta), /*resizable=*/true);
  const at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::computeDispatchKey(shape.dtype, at::kStrided, device)),
      c10::scalarTypeToTypeMeta(shape.dtype));
  reshape(tensor, shape);
  tensor._set_conj(shape.conj);
  tensor._set_neg(shape.neg);
  tensor.unsafeGetTensorImpl()->set_backend_meta(std::move(shard));
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
  return checked(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(mesh_state.tensor_type.ptr())));
}

/// Tensors that `detach` has made share a shard, so one that changes its shape first needs its own.
void give_own_shard(const at::Tensor& tensor, Controller::Order order) {
  const rpc::detail::Parcel alias = rpc::detail::write_call({"aten::alias.default", {tensor}}, 0);
  const Effects view{.outputs = {{mesh::Shape::of(tensor), 0}}};
  const mesh::Shards made = order.place->controller->issue({Kind::kOperator,
                                                            order.place,
                                                            order.stream,
                                                            order.site,
                                                            {&tensor, 1},
                                                            view,
                                                            std::as_bytes(std::span(alias.payload))});
  tensor.unsafeGetTensorImpl()->set_backend_meta(made.front());
}

py::object issue(Kind kind, const PlacePtr& place, StreamId stream, const Inputs& inputs, const Plan& plan,
                 std::string_view argument) {
  const Controller::Order order{
      kind, place, stream, mesh_state.sites.here(), inputs, plan.effects, std::as_bytes(std::span(argument))};
  for (const auto& entry : plan.reshaped) give_own_shard(inputs[entry.first], order);
  const mesh::Shards shards = place->controller->issue(order);
  for (const auto& [input, shape] : plan.reshaped) reshape(inputs[input], shape);

  py::list leaves(plan.effects.outputs.size());
  const auto* shard = shards.begin();
  for (std::size_t index = 0; index < leaves.size(); ++index) {
    const auto& [shape, base] = plan.effects.outputs[index];
    const auto which = static_cast<std::size_t>(base);
    if (base == Effects::kFresh) {
      leaves[index] = stand_in(shape, *shard++);
    } else if (base > Effects::kIgnored) {
      leaves[index] =
          stand_in(shape, *shard++,
                   which < inputs.size() ? inputs[which] : leaves[which - inputs.size()].cast<at::Tensor>());
    } else {
      leaves[index] = base < Effects::kIgnored ? py::cast(inputs[Effects::returned(base)]) : py::none();
    }
  }
  go_on(*place->controller);
  return plan.rebuild.is_none() ? py::object(leaves[0]) : call(plan.rebuild, {leaves});
}

const auto& operator_entry(py::handle function) {
  const auto found = mesh_state.operators.find(function.ptr());
  if (found != mesh_state.operators.end()) return found->second;
  const auto& schema = function.attr("_schema").cast<const c10::FunctionSchema&>();
  auto& entry = mesh_state.operators[function.inc_ref().ptr()];
  entry.first = schema.name() + "." + (schema.overload_name().empty() ? "default" : schema.overload_name());
  // In the likes of `arange(n, out=x)`, a number is the shape.
  const bool fills = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  for (const c10::Argument& parameter : schema.arguments()) {
    const c10::TypeKind kind = parameter.type()->kind();
    entry.second.emplace_back(
        parameter.name(), !fills && (kind == c10::TypeKind::NumberType || kind == c10::TypeKind::TensorType));
  }
  return entry;
}

/// All that the shapes of a call's results may depend on. A learning rate that changes is not part of it.
std::string plan_key(rpc::detail::NamedCall call, const std::vector<std::pair<std::string, bool>>& parameters,
                     const Inputs& inputs) {
  for (std::size_t index = 0; !inputs.empty() && index < call.arguments.size(); ++index) {
    rpc::Argument& argument = call.arguments[index];
    auto* value = std::get_if<c10::IValue>(&argument.value);
    if (value == nullptr || !(value->isDouble() || value->isInt())) continue;
    const bool free = argument.keyword.empty()
                          ? parameters.at(index).second
                          : std::ranges::count(parameters, std::pair(argument.keyword, true)) != 0;
    if (free) *value = value->isInt() ? c10::IValue(0) : c10::IValue(0.0);
  }
  WireWriter shapes;
  shapes.put(c10::get_default_dtype_as_scalartype());
  for (const at::Tensor& input : inputs) mesh::Shape::of(input).write(shapes);
  return rpc::detail::write_call(call, kOperatorNesting).payload.append(chars_of(shapes.bytes()));
}

/// `place` is null for that of the first tensor. Gives `NotImplemented` for what is not to run as a command.
py::object run_operator(py::handle function, const py::tuple& args, py::handle kwargs, PlacePtr place,
                        StreamId stream) {
  const auto& entry = operator_entry(function);
  rpc::detail::NamedCall named{entry.first};
  if (!add_arguments(named, args, kwargs))
    throw py::type_error(entry.first + " has an argument that cannot be sent to a mesh, such as a generator");
  for (rpc::Argument& argument : named.arguments) {
    // Each worker has one GPU, which is its current one.
    if (auto* value = std::get_if<c10::IValue>(&argument.value); value != nullptr && value->isDevice())
      *value = c10::Device(value->toDevice().type());
  }
  const rpc::detail::Parcel parcel = rpc::detail::write_call(named, kOperatorNesting);
  const Inputs& inputs = parcel.tensors;
  return naming_refusals(inputs, [&] {
    if (!place) {
      if (inputs.empty()) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
      const mesh::Family& family = check_input(inputs, 0, nullptr, {});
      place = family.place;
      stream = family.stream;
    }
    check_inputs(inputs, *place, stream);
    const std::string key = plan_key(std::move(named), entry.second, inputs);
    std::shared_ptr<Plan> plan;
    if (const auto found = mesh_state.plans.find(key); found != mesh_state.plans.end()) {
      plan = found->second;
    } else {
      const py::object made = call(mesh_state.plan_operator, {function, args, kwargs});
      if (!made.is_none()) plan = made.cast<std::shared_ptr<Plan>>();
      if (mesh_state.plans.size() == kMostPlans) std::exchange(mesh_state.plans, {});
      mesh_state.plans[key] = plan;
    }
    return plan ? issue(Kind::kOperator, place, stream, inputs, *plan, parcel.payload)
                : py::reinterpret_borrow<py::object>(Py_NotImplemented);
  });
}

/// `outputs` are the results' stand-ins or None, each with its base.
std::shared_ptr<Plan> make_plan(
    const std::vector<std::pair<std::optional<at::Tensor>, std::int32_t>>& outputs,
    const std::map<std::size_t, std::int32_t>& returned_inputs, std::vector<std::uint32_t> mutated,
    const std::map<std::size_t, at::Tensor>& reshaped, py::object rebuild) {
  auto plan = std::make_shared<Plan>(Plan{{{}, std::move(mutated)}, {}, std::move(rebuild)});
  for (const auto& [tensor, base] : outputs)
    plan->effects.outputs.push_back(
        {tensor ? mesh::Shape::of(*tensor) : mesh::Shape(), tensor ? base : Effects::kIgnored});
  for (const auto& [output, input] : returned_inputs)
    plan->effects.outputs.at(output).base = Effects::returned(input);
  for (const auto& [input, tensor] : reshaped) plan->reshaped[input] = mesh::Shape::of(tensor);
  return plan;
}

mesh::Shape contiguous_like(const at::Tensor& tensor) {
  mesh::Shape shape = mesh::Shape::of(tensor);
  shape.offset = 0;
  shape.conj = shape.neg = false;
  shape.strides = c10::contiguous_strides(shape.sizes);
  return shape;
}

py::object upload(const PlacePtr& place, StreamId stream, const at::Tensor& copy) {
  const rpc::detail::Parcel clone = rpc::detail::write_call({"aten::clone.default", {copy}}, 0);
  return issue(Kind::kOperator, place, stream, clone.tensors, {{{{mesh::Shape::of(copy)}}}, {}, py::none()},
               clone.payload);
}

py::object transfer(const at::Tensor& tensor, const PlacePtr& from, const PlacePtr& to, StreamId stream,
                    std::string_view hops) {
  const Inputs inputs{tensor};
  return naming_refusals(inputs, [&] {
    check_input(inputs, 0, nullptr, stream);
    const Effects none;
    const Effects made{{{contiguous_like(tensor)}}};
    const std::uint32_t site = mesh_state.sites.here();
    const Bytes argument = std::as_bytes(std::span(hops));
    py::object taken =
        stand_in(made.outputs[0].shape,
                 to->controller->transfer({Kind::kOffer, from, stream, site, inputs, none, argument},
                                          {Kind::kTake, to, stream, site, {}, made, argument}));
    go_on(*to->controller);
    return taken;
  });
}

py::object borrow(const at::Tensor& tensor, StreamId stream, bool mutably) {
  const Inputs inputs{tensor};
  return naming_refusals(inputs, [&] {
    Controller& controller = *check_input(inputs, 0, nullptr, {}).place->controller;
    py::object borrowed =
        stand_in(mesh::Shape::of(tensor),
                 controller.borrow(*Shard::of(tensor), stream, mutably, mesh_state.sites.here()), tensor);
    go_on(controller);
    return borrowed;
  });
}

mesh::Family& family_of(const at::Tensor& tensor) {
  const Shard* shard = Shard::of(tensor);
  if (shard == nullptr) throw py::type_error("a mesh.Tensor comes only from an operator on a mesh");
  return *shard->family;
}

using Verdict = Future<const mesh::FaultPtr>;

py::object fault_to_python(const mesh::FaultPtr& fault) {
  if (!fault) return py::none();
  return py::make_tuple(fault->rank, py::bytes(fault->text), mesh_state.sites.frames(fault->site));
}

void bind_verdict(py::module_& module) {
  py::class_<Verdict>(module, "Verdict")
      .def("done", &Verdict::done)
      .def("wait", wait_without_gil<const mesh::FaultPtr>)
      .def("fault", [](const Verdict& verdict) { return fault_to_python(verdict.get()); })
      .def("on_done", [](const Verdict& verdict, py::function callback) {
        verdict.on_done([held = Held(std::move(callback))](const Verdict& /*done*/) mutable {
          run_user_code([&] { call(held.get()); });
        });
      });
}

void bind_place(py::module_& module) {
  using Self = const std::shared_ptr<Place>&;
  py::class_<Place, std::shared_ptr<Place>>(module, "Place")
      .def(py::init([](std::shared_ptr<Controller> controller, mesh::NDSlice ranks, std::size_t label) {
        return Place{std::move(controller), std::move(ranks), label};
      }))
      .def("check",
           [](Self place, StreamId stream, const Inputs& inputs) {
             naming_refusals(inputs, [&] { check_inputs(inputs, *place, stream); });
           })
      .def("call",
           [](Self place, StreamId stream, const Inputs& inputs, const Plan& plan, std::string_view pickle,
              bool collective) {
             return naming_refusals(inputs, [&] {
               check_inputs(inputs, *place, stream);
               return issue(collective ? Kind::kCollective : Kind::kFunction, place, stream, inputs, plan,
                            pickle);
             });
           })
      .def("watch",
           [](Self place, StreamId stream, const Inputs& inputs, const Plan& plan, std::string_view pickle) {
             Verdict verdict = naming_refusals(inputs, [&] {
               return place->controller->watch({Kind::kFunction, place, stream, mesh_state.sites.here(),
                                                inputs, plan.effects, std::as_bytes(std::span(pickle))});
             });
             const NoGil no_gil;
             place->controller->flush();
             return verdict;
           })
      .def("upload",
           [](Self place, StreamId stream, const at::Tensor& copy) { return upload(place, stream, copy); })
      .def("transfer", [](Self from, Self to, StreamId stream, const at::Tensor& tensor,
                          std::string_view hops) { return transfer(tensor, from, to, stream, hops); });
}

}  // namespace

void bind_mesh_controller(py::module_& module) {
  py::class_<Controller, std::shared_ptr<Controller>>(module, "Controller")
      .def(py::init([](Worker& worker) { return std::make_shared<Controller>(worker.agent().borrow()); }))
      .def("drain",
           [](Controller& controller, double seconds) {
             const InterruptCheck check = signal_check();
             const NoGil no_gil;
             return controller.drain(rpc::detail::to_timeout(seconds), check);
           })
      .def("close", [](Controller& controller) {
        const mesh::FaultPtr fault = controller.close();
        {
          // So that every future gets its verdict.
          const NoGil no_gil;
          controller.flush();
        }
        return fault_to_python(fault);
      });
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan").def(py::init(&make_plan));
  bind_verdict(module);
  bind_place(module);

  module.def("install_mesh", [](py::type tensor_type, py::function plan_operator) {
    mesh_state.tensor_type = tensor_type.release();
    mesh_state.plan_operator = plan_operator.release();
  });
  module.def("run_operator", [](py::handle function, const py::tuple& args, py::handle kwargs,
                                const std::shared_ptr<Place>& place, StreamId stream) {
    return run_operator(function, args, kwargs, place, stream);
  });
  module.def("detached", [](const at::Tensor& tensor) {
    return stand_in(mesh::Shape::of(tensor), tensor.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr(),
                    tensor);
  });
  module.def("whereabouts", [](const at::Tensor& tensor) {
    const mesh::Family& family = family_of(tensor);
    return py::make_tuple(family.place->label, family.stream, family.dropped.load());
  });
  module.def("borrow", borrow);
  module.def("drop", [](const at::Tensor& tensor) {
    mesh::Family& family = family_of(tensor);
    naming_refusals({tensor}, [&] { family.place->controller->drop(family); });
  });
}

}  // namespace tensorway::python
