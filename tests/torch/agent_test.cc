// torch.distributed.rpc from C++, with no Python in the process.

#include "tensorway/torch/agent.h"

#include <gmock/gmock.h>
#include <torch/csrc/distributed/autograd/context/container.h>
#include <torch/csrc/distributed/rpc/request_callback_no_python.h>
#include <torch/csrc/distributed/rpc/script_call.h>
#include <torch/csrc/distributed/rpc/utils.h>
#include <torch/csrc/jit/runtime/operator.h>

#include "tensorway/tensorway.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::rpc {
namespace {

/// Torch's agent, and a plain one beside it.
class TorchAgentTest : public testing::Test {
 protected:
  TorchAgentTest() {
    const std::vector<WorkerInfo> workers{{"torch", 0, inner_->url()}, {"plain", 1, plain_.url()}};
    agent_ = std::make_shared<TorchAgent>(inner_, workers[0], workers,
                                          std::make_unique<torch_rpc::RequestCallbackNoPython>());
    ::torch::distributed::autograd::DistAutogradContainer::init(0);
    TorchAgent::setCurrentRpcAgent(agent_);
    agent_->setTypeResolver(std::make_shared<torch_rpc::TypeResolver>());
    agent_->start();
    plain_.start(workers);
  }

  ~TorchAgentTest() override {
    agent_->shutdown();
    TorchAgent::setCurrentRpcAgent(nullptr);
  }

  c10::intrusive_ptr<torch_rpc::JitFuture> negate(const std::string& on, const at::Tensor& tensor) {
    torch_rpc::ScriptCall call(::torch::jit::findOperatorFor({"aten::neg", ""}), {tensor});
    return agent_->send(agent_->getWorkerInfo(on), std::move(call).toMessage());
  }

  std::shared_ptr<Agent> inner_ = std::make_shared<Agent>("torch", builtin_registry(), Config::defaults());
  Agent plain_{"plain", builtin_registry(), Config::defaults()};
  std::shared_ptr<torch_rpc::RpcAgent> agent_;
};

TEST_F(TorchAgentTest, RunsAnOperatorWithAndWithoutAnExpectedWait) {
  const at::Tensor numbers = at::arange(1 << 18);
  for (const bool expected : {false, true}) {
    TorchAgent::expect_wait(expected);
    const auto future = negate("torch", numbers);
    EXPECT_TRUE(future->completed() || !expected);
    future->waitAndThrow();
    const auto response = future->value().toCustomClass<torch_rpc::Message>();
    EXPECT_TRUE(torch_rpc::deserializeRespToIValue(*response).toTensor().equal(-numbers));
  }
}

TEST_F(TorchAgentTest, FailsWithOurErrors) {
  const auto wait = [&] { negate("plain", at::ones(1))->waitAndThrow(); };
  EXPECT_THAT(wait, testing::ThrowsMessage<Error>(testing::HasSubstr("no handler for TORCH_CALL")));
  plain_.shutdown();
  EXPECT_THAT(wait, testing::Throws<Error>(testing::Property(&Error::kind, ErrorKind::kPeerLost)));
  agent_->shutdown();
  EXPECT_THAT(wait, testing::Throws<Error>(testing::Property(&Error::kind, ErrorKind::kClosed)));
}

TEST_F(TorchAgentTest, RefusesWhatIsNotARequestOfTorchs) {
  for (const std::string& payload : {std::string(), std::string("\x01"), std::string("\x01\x02")}) {
    Message request{MessageType::TORCH_CALL, payload};
    attach_tensors(request, {});
    EXPECT_THAT([&] { plain_.call(0, request).result.get(); },
                testing::ThrowsMessage<RemoteError>(testing::HasSubstr("malformed message")));
  }
}

}  // namespace
}  // namespace tensorway::rpc
