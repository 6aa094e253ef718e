// From torch's operators and Python's functions to the controller's commands. All under the GIL.

#include <c10/util/strides.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_map>

#include "calls.h"
#include "mesh.h"
#include "mesh_plans.h"
#include "sites.h"
#include "tensorway/mesh/controller.h"
#include "tensorway/mesh/random.h"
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

constexpr const char* kNoData =
    "a mesh.Tensor has no data on the controller. To save it, as save_pretrained does, or to hand it to "
    "another library, get a local copy with fetch_shard; or run this code in a remote function or with spawn";

/// Never destroyed: it holds Python objects.
struct MeshState {
  py::handle tensor_type;
  py::handle argument_error_type;
  py::handle plan_operator;
  py::handle send_default_dtype;
  Sites sites;
  PlanCache cache;
  /// By `OpOverload`.
  std::unordered_map<PyObject*, OperatorInfo> operators;
}& mesh_state = *new MeshState;

/// A wrong argument. Python names it.
struct Refusal {
  std::size_t input;
  std::string reason;
  bool by_borrow = false;
};

template <typename Body>
auto naming_refusals(const Inputs& inputs, Body body) {
  const py::handle refused = mesh_state.argument_error_type;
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
  if (shard == nullptr)
    throw Refusal{index,
                  "it is a local tensor; send it with replicate or scatter, or work on local tensors under "
                  "active_mesh(None)"};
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
  if (!base.defined())
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(kNoData);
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

/// A worker's streams share one default dtype, so it changes only while none of them has work.
void follow_default_dtype(const Place& place) {
  const c10::ScalarType dtype = c10::get_default_dtype_as_scalartype();
  if (dtype == place.controller->default_dtype) return;
  {
    const InterruptCheck check = signal_check();
    const NoGil no_gil;
    place.controller->drain({}, check);
  }
  call(mesh_state.send_default_dtype, {py::int_(place.label)});
  place.controller->default_dtype = dtype;
}

/// For a command that is about to be issued.
Controller::Order prepare_order(Kind kind, const PlacePtr& place, StreamId stream, const Inputs& inputs,
                                const Plan& plan, std::string_view argument, std::uint64_t seed) {
  follow_default_dtype(*place);
  for (const std::uint32_t input : plan.effects.mutated)
    Shard::of(inputs.at(input))->family->known_member = 0;
  if (kind != Kind::kOperator) {
    for (const at::Tensor& input : inputs) Shard::of(input)->family->known_member = 0;
  }
  return {
      kind, place, stream, mesh_state.sites.here(), inputs, plan.effects, std::as_bytes(std::span(argument)),
      seed};
}

/// Gives the leaves of its result.
py::list issue(Kind kind, const PlacePtr& place, StreamId stream, const Inputs& inputs, const Plan& plan,
               std::string_view argument, std::uint64_t seed = 0,
               std::span<const mesh::NDSlice> receivers = {}) {
  Controller::Order order = prepare_order(kind, place, stream, inputs, plan, argument, seed);
  order.receivers = receivers;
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

/// `place` is null for that of the first mesh tensor. Gives `NotImplemented` for what is not to run as a
/// command: a call with only local tensors, with an argument that cannot be sent, or whose result is a value.
py::object run_operator(py::handle function, const py::tuple& args, py::handle kwargs, PlacePtr place,
                        StreamId stream) {
  const OperatorInfo& info = operator_entry(function);
  rpc::detail::NamedCall named{info.name};
  if (!add_arguments(named, args, kwargs)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  for (rpc::Argument& argument : named.arguments) {
    // Each worker has one GPU, which is its current one.
    if (auto* value = std::get_if<c10::IValue>(&argument.value); value != nullptr && value->isDevice())
      *value = c10::Device(value->toDevice().type());
  }
  const rpc::detail::Parcel parcel = rpc::detail::write_call(named, kOperatorNesting);
  const Inputs& inputs = parcel.tensors;
  const auto first = std::ranges::find_if(inputs, Shard::of);
  if (first == inputs.end() && !(place && inputs.empty()))
    return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  return naming_refusals(inputs, [&] {
    if (!place) {
      const mesh::Family& family = *Shard::of(*first)->family;
      place = family.place;
      stream = family.stream;
    }
    check_inputs(inputs, *place, stream);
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
    py::object result = result_of(*plan, issue_operator(place, stream, parcel, *plan));
    note_plan(plan);
    return result;
  });
}

/// `outputs` are the results' stand-ins or None, each with its base.
std::shared_ptr<Plan> make_plan(
    const std::vector<std::pair<std::optional<at::Tensor>, std::int32_t>>& outputs,
    const std::map<std::size_t, std::int32_t>& returned_inputs, std::vector<std::uint32_t> mutated,
    const std::map<std::size_t, at::Tensor>& reshaped, py::object rebuild, bool draws_random_numbers) {
  auto plan =
      std::make_shared<Plan>(Plan{{{}, std::move(mutated)}, {}, std::move(rebuild), draws_random_numbers});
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
               clone.payload)[0];
}

/// Each rank joins its part with the empty tensors that it gets in place of the others.
py::object scatter(const PlacePtr& place, StreamId stream, const Inputs& parts,
                   const std::vector<mesh::NDSlice>& receivers) {
  const rpc::detail::Parcel cat =
      rpc::detail::write_call({"aten::cat.default", {c10::IValue(parts)}}, kOperatorNesting);
  return issue(Kind::kOperator, place, stream, cat.tensors,
               {{{{contiguous_like(parts.at(0))}}}, {}, py::none()}, cat.payload, /*seed=*/0, receivers)[0];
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
    Shard::of(tensor)->family->known_member = 0;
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
              bool collective, std::uint64_t seed) {
             return naming_refusals(inputs, [&] {
               check_inputs(inputs, *place, stream);
               return result_of(plan, issue(collective ? Kind::kCollective : Kind::kFunction, place, stream,
                                            inputs, plan, pickle, seed));
             });
           })
      .def("watch",
           [](Self place, StreamId stream, const Inputs& inputs, const Plan& plan, std::string_view pickle,
              bool collective, std::uint64_t seed) {
             Verdict verdict = naming_refusals(inputs, [&] {
               return place->controller->watch(prepare_order(collective ? Kind::kCollective : Kind::kFunction,
                                                             place, stream, inputs, plan, pickle, seed));
             });
             const NoGil no_gil;
             place->controller->flush();
             return verdict;
           })
      .def("upload",
           [](Self place, StreamId stream, const at::Tensor& copy) { return upload(place, stream, copy); })
      .def("scatter",
           [](Self place, StreamId stream, const Inputs& parts, const std::vector<mesh::NDSlice>& receivers) {
             return scatter(place, stream, parts, receivers);
           })
      .def("transfer", [](Self from, Self to, StreamId stream, const at::Tensor& tensor,
                          std::string_view hops) { return transfer(tensor, from, to, stream, hops); });
}

}  // namespace

OperatorInfo::OperatorInfo(const c10::FunctionSchema& schema)
    : name(schema.name() + "." + (schema.overload_name().empty() ? "default" : schema.overload_name())) {
  // In the likes of `arange(n, out=x)`, a number is the shape.
  const bool fills = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  for (const c10::Argument& parameter : schema.arguments()) {
    const c10::TypeKind kind = parameter.type()->kind();
    parameters.emplace_back(
        parameter.name(), !fills && (kind == c10::TypeKind::NumberType || kind == c10::TypeKind::TensorType));
  }
}

std::string plan_key(rpc::detail::NamedCall call, const OperatorInfo& info,
                     std::span<const at::Tensor> inputs) {
  for (std::size_t index = 0; !inputs.empty() && index < call.arguments.size(); ++index) {
    rpc::Argument& argument = call.arguments[index];
    auto* value = std::get_if<c10::IValue>(&argument.value);
    if (value == nullptr || !(value->isDouble() || value->isInt())) continue;
    const bool free = argument.keyword.empty()
                          ? info.parameters.at(index).second
                          : std::ranges::count(info.parameters, std::pair(argument.keyword, true)) != 0;
    if (free) *value = value->isInt() ? c10::IValue(0) : c10::IValue(0.0);
  }
  WireWriter shapes;
  shapes.put(c10::get_default_dtype_as_scalartype());
  for (const at::Tensor& input : inputs) {
    rpc::detail::TensorLayout::of(input).write(shapes, /*storage=*/0);
    shapes.put(input.device().type());
  }
  return rpc::detail::write_call(call, kOperatorNesting).payload.append(chars_of(shapes.bytes()));
}

py::list issue_operator(const PlacePtr& place, StreamId stream, const rpc::detail::Parcel& parcel,
                        const Plan& plan) {
  return issue(Kind::kOperator, place, stream, parcel.tensors, plan, parcel.payload,
               plan.draws_random_numbers ? mesh::draw_seed() : 0);
}

void bind_mesh_controller(py::module_& module) {
  py::class_<Controller, std::shared_ptr<Controller>>(module, "Controller")
      .def(py::init([](Worker& worker) { return std::make_shared<Controller>(worker.agent().borrow()); }))
      .def("drain",
           [](Controller& controller, double seconds) {
             const InterruptCheck check = signal_check();
             const NoGil no_gil;
             return controller.drain(rpc::detail::to_timeout(seconds), check);
           })
      .def("make_room",
           [](Controller& controller) {
             const InterruptCheck check = signal_check();
             const NoGil no_gil;
             controller.make_room(check);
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
  bind_mesh_repeats(module);

  module.def("install_mesh", [](py::type tensor_type, py::type argument_error_type,
                                py::function plan_operator, py::function send_default_dtype) {
    mesh_state.send_default_dtype = send_default_dtype.release();
    mesh_state.tensor_type = tensor_type.release();
    mesh_state.argument_error_type = argument_error_type.release();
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
  module.def("is_on_mesh", [](py::handle value) {
    return THPVariable_Check(value.ptr()) && Shard::of(THPVariable_Unpack(value.ptr())) != nullptr;
  });
  module.def("known_value", [](const at::Tensor& tensor) {
    const mesh::Family& family = family_of(tensor);
    const bool known = !family.dropped && family.known_member == Shard::of(tensor)->id;
    return known ? std::optional(family.known_value) : std::nullopt;
  });
  module.def("set_known_value", [](const at::Tensor& tensor, double value) {
    mesh::Family& family = family_of(tensor);
    family.known_member = Shard::of(tensor)->id;
    family.known_value = value;
  });
  module.def("draw_seed", mesh::draw_seed);
  module.def("borrow", borrow);
  module.def("drop", [](const at::Tensor& tensor) {
    mesh::Family& family = family_of(tensor);
    naming_refusals({tensor}, [&] { family.place->controller->drop(family); });
  });
}

}  // namespace tensorway::python
