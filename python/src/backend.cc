#include "backend.h"

#include <pybind11/stl.h>
#include <torch/csrc/distributed/rpc/python_rpc_handler.h>
#include <torch/csrc/distributed/rpc/request_callback_impl.h>

#include "calls.h"
#include "tensorway/torch/agent.h"
#include "tensorway/torch/detail/seconds.h"
#include "worker.h"

namespace tensorway::python {
namespace {

namespace torch_rpc = rpc::torch_rpc;

void run_torch_task(const Callback<void()>& task) {
  const TorchCodeScope scope;
  run_on_agent_thread(task);
}

/// Calls `function` for torch's C++ code, which would not survive the interpreter's exit. So once that is
/// near, the thread parks here instead of returning.
py::object call_from_torch(py::handle function, py::handle argument) {
  PyObject* const result =
      park_if_unwound([&] { return PyObject_CallOneArg(function.ptr(), argument.ptr()); });
  if (interpreter->locked_out() && interpreter->in_agent_thread()) {
    PyEval_SaveThread();
    park_for_ever();
  }
  return checked(result);
}

void unpickle(const torch_rpc::SerializedPyObj& call) {
  // Torch refuses to give its handler to a thread that holds the GIL.
  torch_rpc::PythonRpcHandler& handler = torch_rpc::PythonRpcHandler::getInstance();
  const Gil gil;
  handler.deserialize(call);
}

c10::TypePtr script_result_type(const c10::QualifiedName& function) {
  const auto unit = torch_rpc::PythonRpcHandler::getInstance().jitCompilationUnit();
  return unit->get_function(function).getSchema().returns().at(0).type();
}

class BackendAgent final : public rpc::TorchAgent {
 public:
  using TorchAgent::TorchAgent;

 private:
  /// The `Worker` shuts the agent down instead, since a wait for handlers must allow for Ctrl-C and
  /// time-outs.
  void shutdownImpl() override {}
};

/// `group` is empty for an open group.
std::shared_ptr<BackendAgent> make_backend_agent(Worker& worker, const std::string& name, rpc::WorkerId rank,
                                                 const NamesAndUrls& group, double timeout, bool fresh_ids) {
  const rpc::TorchAgentOptions options{.timeout = std::chrono::ceil<std::chrono::milliseconds>(
                                           rpc::detail::to_timeout(timeout).value_or(Clock::duration())),
                                       .fresh_ids = fresh_ids,
                                       .run_task = run_torch_task,
                                       .interrupt_check = signal_check,
                                       .unpickle = unpickle,
                                       .script_result_type = script_result_type};
  return std::make_shared<BackendAgent>(worker.shared_agent(), rpc::WorkerInfo{name, rank, {}},
                                        worker_infos(group),
                                        std::make_unique<torch_rpc::RequestCallbackImpl>(), options);
}

}  // namespace

void bind_backend(py::module_& module) {
  py::class_<BackendAgent, torch_rpc::RpcAgent, std::shared_ptr<BackendAgent>>(module, "BackendAgent")
      .def(py::init(&make_backend_agent))
      .def("get_worker_info", [](const BackendAgent& agent) { return agent.getWorkerInfo(); })
      .def("get_worker_info",
           [](const BackendAgent& agent, const std::string& name) { return agent.getWorkerInfo(name); })
      .def("get_worker_info",
           [](const BackendAgent& agent, torch_rpc::worker_id_t id) { return agent.getWorkerInfo(id); });
  module.def("call_from_torch", call_from_torch);
  module.def("expect_wait", rpc::TorchAgent::expect_wait);
}

}  // namespace tensorway::python
