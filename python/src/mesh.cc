#include "mesh.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "calls.h"
#include "tensorway/mesh/executor.h"
#include "tensorway/mesh/random.h"
#include "worker.h"

namespace tensorway::python {
namespace {

using mesh::NDSlice;

template <typename Found>
Found member(const NDSlice& slice, std::optional<Found> (NDSlice::*find)(std::int64_t) const,
             std::int64_t rank) {
  if (std::optional<Found> found = (slice.*find)(rank)) return std::move(*found);
  throw InvalidArgument("rank " + std::to_string(rank) + " is not in the slice");
}

py::tuple fields_of(const NDSlice& slice) {
  return py::make_tuple(slice.offset(), py::tuple(py::cast(slice.sizes())),
                        py::tuple(py::cast(slice.strides())));
}

void bind_slice(py::module_& module) {
  py::class_<NDSlice>(module, "NDSlice", "An immutable sequence of ranks, whose last dimension runs fastest.")
      .def(py::init<std::int64_t, NDSlice::Ints, NDSlice::Ints>(), py::arg("offset"), py::arg("sizes"),
           py::arg("strides"))
      .def_property_readonly("offset", &NDSlice::offset)
      .def_property_readonly("sizes", &NDSlice::sizes)
      .def_property_readonly("strides", &NDSlice::strides)
      .def_property_readonly("ndim", [](const NDSlice& slice) { return slice.sizes().size(); })
      .def("__len__", &NDSlice::size)
      .def("__getitem__",
           [](const NDSlice& slice, std::int64_t index) {
             return slice.at(index < 0 ? index + slice.size() : index);
           })
      .def("__iter__", [](const py::object& slice) { return checked(PySeqIter_New(slice.ptr())); })
      .def("__contains__",
           [](const NDSlice& slice, std::int64_t rank) { return slice.index(rank).has_value(); })
      .def("nditem",
           [](const NDSlice& slice, const NDSlice::Ints& coordinates) { return slice.at(coordinates); })
      .def("index",
           [](const NDSlice& slice, std::int64_t rank) { return member(slice, &NDSlice::index, rank); })
      .def("coordinates",
           [](const NDSlice& slice, std::int64_t rank) { return member(slice, &NDSlice::coordinates, rank); })
      .def(
          "__eq__", [](const NDSlice& slice, const NDSlice& other) { return slice == other; },
          py::is_operator())
      .def("__hash__", [](const NDSlice& slice) { return py::hash(fields_of(slice)); })
      .def("__reduce__",
           [](const NDSlice& slice) { return py::make_tuple(py::type::of<NDSlice>(), fields_of(slice)); })
      .def("__repr__", [](const NDSlice& slice) {
        return py::str("NDSlice(offset={}, sizes={}, strides={})")
            .format(slice.offset(), slice.sizes(), slice.strides());
      });
}

/// `run` returns its outputs (tensors and Nones) and its value as a pair; or its error, as bytes; or None if
/// another rank has failed.
py::tuple serve_commands(Worker& worker, std::uint32_t rank, std::optional<c10::Device> gpu,
                         py::function run) {
  const auto run_function = [held = std::make_shared<GilSafeObject>(std::move(run))](
                                Bytes argument, std::span<const at::Tensor> inputs, mesh::StreamId stream) {
    std::optional<mesh::CommandResult> done;
    run_user_code([&] {
      const py::bytes pickle(chars_of(argument));
      const py::object result =
          call(held->get(), {pickle, py::cast(std::vector(inputs.begin(), inputs.end())), py::int_(stream)});
      if (py::isinstance<py::bytes>(result)) throw RemoteError(result.cast<std::string>());
      if (result.is_none()) return;
      const auto [outputs, value] = result.cast<std::pair<py::list, std::string>>();
      done = mesh::CommandResult{{}, value};
      for (const py::handle output : outputs)
        done->outputs.push_back(output.is_none() ? at::Tensor() : output.cast<at::Tensor>());
    });
    return done;
  };
  const auto [on_rank_lost, set_gpu_of, poison] =
      mesh::serve_commands(worker.agent(), rank, gpu, run_function);
  return py::make_tuple(py::cpp_function(on_rank_lost, py::call_guard<NoGil>()),
                        py::cpp_function(set_gpu_of, py::call_guard<NoGil>()),
                        py::cpp_function(poison, py::call_guard<NoGil>()));
}

}  // namespace

void bind_mesh(py::module_& module) {
  bind_slice(module);
  module.def("serve_commands", serve_commands);
  module.def("command_generators", mesh::CommandGenerators::current);
  bind_mesh_controller(module);
}

}  // namespace tensorway::python
