#include "profiling.h"

#include <pybind11/stl.h>

#include <array>

#include "tensorway/torch/call_recorder.h"

namespace tensorway::python {

void bind_profiling(py::module_& module) {
  py::class_<rpc::CallRecorder>(module, "CallRecorder")
      .def(py::init<bool>())
      .def("stop", [](rpc::CallRecorder& recorder) {
        constexpr std::array kKinds{"call", "serve", "operator", "range"};
        py::list events;
        for (const rpc::ProfiledEvent& event : recorder.stop()) {
          // Bytes, since a name may have been cut in the middle of a character.
          events.append(py::make_tuple(py::bytes(event.name), py::bytes(event.worker),
                                       kKinds.at(static_cast<std::size_t>(event.kind)), event.worker_id,
                                       event.call, event.thread, event.start.count(), event.end.count(),
                                       event.finished, event.dropped, event.shapes));
        }
        return events;
      });
}

}  // namespace tensorway::python
