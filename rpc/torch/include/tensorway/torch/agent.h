#pragma once

#include <torch/csrc/distributed/rpc/rpc_agent.h>

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "tensorway/rpc/agent.h"

namespace tensorway::rpc {

namespace torch_rpc = ::torch::distributed::rpc;

struct TorchAgentOptions {
  /// Of calls that name none. Zero means no limit.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// Set it if another member may have known an earlier process with this id. Torch then numbers references
  /// and autograd contexts from a random start, as it always does in an open group.
  bool fresh_ids = false;
  /// Runs each request, and each future's callbacks, on one of the agent's threads.
  void (*run_task)(const Callback<void()>& task) = [](const Callback<void()>& task) { task(); };
  /// Gives the check for a wait that this thread is about to begin.
  InterruptCheck (*interrupt_check)() = []() -> InterruptCheck { return nullptr; };
  /// Used for a call that has timed out and is dropped, since torch releases its references only once it has
  /// read them. The first unpickles the arguments of a Python function; the second gives the type of a
  /// TorchScript function's result.
  void (*unpickle)(const torch_rpc::SerializedPyObj& call) = nullptr;
  c10::TypePtr (*script_result_type)(const c10::QualifiedName& function) = nullptr;
};

/// Carries the messages of `torch.distributed.rpc` over an `Agent`. Any thread may use it.
///
/// Make it torch's current agent, then `start` it. Its futures fail with tensorway's errors.
class TorchAgent : public torch_rpc::RpcAgent {
 public:
  /// `agent` has not started. `workers` is the whole group, `self` included, or empty for an open group,
  /// which `Agent::introduce` then joins. Device tensors need `AgentOptions::runtime` to be `torch_runtime`.
  TorchAgent(std::shared_ptr<Agent> agent, const WorkerInfo& self, std::vector<WorkerInfo> workers,
             std::unique_ptr<torch_rpc::RequestCallback> callback, const TorchAgentOptions& options = {});
  ~TorchAgent() override;

  /// Tells whether this thread will wait for its next call at once. If so, `send` returns only with the
  /// answer, having polled for it, which spares both a hand-off between threads.
  static void expect_wait(bool expected);

  c10::intrusive_ptr<torch_rpc::JitFuture> send(const torch_rpc::WorkerInfo& to,
                                                c10::intrusive_ptr<torch_rpc::Message> message, float seconds,
                                                const torch_rpc::DeviceMap& device_map) override;

  using RpcAgent::getWorkerInfo;
  const torch_rpc::WorkerInfo& getWorkerInfo(const std::string& name) const override;
  const torch_rpc::WorkerInfo& getWorkerInfo(torch_rpc::worker_id_t id) const override;
  std::vector<torch_rpc::WorkerInfo> getWorkerInfos() const override;
  torch_rpc::DeviceMap getDeviceMap(const torch_rpc::WorkerInfo& to) const override;
  const std::vector<c10::Device>& getDevices() const override;
  std::unordered_map<std::string, std::string> getMetrics() override;

  /// `Agent::join` if `leaving`, else `Agent::sync`.
  void join(bool leaving, float seconds) override;
  void sync() override;

 protected:
  void startImpl() override;
  void shutdownImpl() override;

 private:
  struct Shared;

  void addGilWaitTime(std::chrono::microseconds waited) override;
  void serve(Message request, Responder& responder);
  const torch_rpc::WorkerInfo& as_torch(const WorkerInfo& worker) const;

  const std::shared_ptr<Agent> agent_;
  const std::vector<WorkerInfo> workers_;
  /// State that callbacks share, since they may outlive this object.
  const std::shared_ptr<Shared> shared_;
  std::atomic<bool> started_ = false;
  mutable std::mutex mutex_;
  /// Never shrinks, since torch holds references.
  mutable std::map<const WorkerInfo*, torch_rpc::WorkerInfo> known_;
};

}  // namespace tensorway::rpc
