#include "backend/expired_call.h"

#include <torch/csrc/distributed/autograd/rpc_messages/rpc_with_autograd.h>
#include <torch/csrc/distributed/autograd/rpc_messages/rpc_with_profiling_req.h>
#include <torch/csrc/distributed/autograd/rpc_messages/rpc_with_profiling_resp.h>
#include <torch/csrc/distributed/rpc/python_call.h>
#include <torch/csrc/distributed/rpc/python_remote_call.h>
#include <torch/csrc/distributed/rpc/python_resp.h>
#include <torch/csrc/distributed/rpc/rref_context.h>
#include <torch/csrc/distributed/rpc/rref_proto.h>
#include <torch/csrc/distributed/rpc/script_remote_call.h>
#include <torch/csrc/distributed/rpc/utils.h>

namespace tensorway::rpc::detail {
namespace {

void fail_creation(const torch_rpc::RRefId& reference, const torch_rpc::ForkId& fork,
                   const c10::TypePtr& type, const Error& reason) {
  // A worker that calls itself has made the owner's reference, and fails that itself.
  if (reference == fork) return;
  torch_rpc::RRefContext& references = torch_rpc::RRefContext::getInstance();
  const auto owner = references.getOrCreateOwnerRRef(reference, type);
  references.addForkOfOwner(reference, fork);
  owner->setError(std::make_exception_ptr(reason));
}

}  // namespace

void drop_expired(const torch_rpc::Message& request, const TorchAgentOptions& options, const Error& reason) {
  namespace wrappers = ::torch::distributed::autograd;
  // This reads the references among the arguments of TorchScript.
  const std::unique_ptr<torch_rpc::RpcCommandBase> whole = torch_rpc::deserializeRequest(request);
  torch_rpc::RpcCommandBase* command = whole.get();
  if (auto* profiled = dynamic_cast<wrappers::RpcWithProfilingReq*>(command))
    command = &profiled->wrappedRpc();
  if (auto* recorded = dynamic_cast<wrappers::RpcWithAutograd*>(command)) command = &recorded->wrappedRpc();

  if (const auto* script = dynamic_cast<const torch_rpc::ScriptRemoteCall*>(command)) {
    if (!script->hasOp() && options.script_result_type == nullptr) return;
    const c10::TypePtr type = script->hasOp() ? script->op()->schema().returns().at(0).type()
                                              : options.script_result_type(script->qualifiedName());
    return fail_creation(script->retRRefId(), script->retForkId(), type, reason);
  }
  if (options.unpickle == nullptr) return;
  if (const auto* call = dynamic_cast<const torch_rpc::PythonCall*>(command))
    options.unpickle(call->serializedPyObj());
  if (const auto* remote = dynamic_cast<const torch_rpc::PythonRemoteCall*>(command)) {
    fail_creation(torch_rpc::RRefId::fromIValue(remote->retRRefId()),
                  torch_rpc::ForkId::fromIValue(remote->retForkId()), c10::PyObjectType::get(), reason);
    options.unpickle(remote->serializedPyObj());
  }
}

void drop_late_result(const torch_rpc::Message& response, const TorchAgentOptions& options) {
  namespace wrappers = ::torch::distributed::autograd;
  // Reading a response attaches its tensors to a graph, and these are the function's own.
  std::vector<at::Tensor> tensors;
  for (const at::Tensor& tensor : response.tensors()) tensors.push_back(tensor.detach());
  const auto copy = c10::make_intrusive<torch_rpc::Message>(std::vector(response.payload()),
                                                            std::move(tensors), response.type());
  torch_rpc::MessageType wrapped_type = response.type();
  // This reads the references in a result of TorchScript.
  std::unique_ptr<torch_rpc::RpcCommandBase> command;
  if (response.type() == torch_rpc::MessageType::FORWARD_AUTOGRAD_RESP) {
    command = std::move(*wrappers::RpcWithAutograd::fromMessage(*copy)).moveWrappedRpc();
  } else if (response.type() == torch_rpc::MessageType::RUN_WITH_PROFILING_RESP) {
    command = std::move(*wrappers::RpcWithProfilingResp::fromMessage(*copy)).moveWrappedRpc();
  } else if (response.type() != torch_rpc::MessageType::EXCEPTION) {
    command = torch_rpc::deserializeResponse(*copy, wrapped_type);
  }
  if (options.unpickle == nullptr) return;
  if (const auto* result = dynamic_cast<const torch_rpc::PythonResp*>(command.get()))
    options.unpickle(result->serializedPyObj());
  if (auto* fetched = dynamic_cast<torch_rpc::PythonRRefFetchRet*>(command.get()))
    options.unpickle(torch_rpc::SerializedPyObj::fromIValues(fetched->values()));
}

}  // namespace tensorway::rpc::detail
