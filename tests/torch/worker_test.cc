#include "tensorway/torch/worker.h"

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/jit.h>

#include <future>

#include "rpc/group.h"

namespace tensorway::rpc {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Values = std::vector<c10::IValue>;

class WorkerTest : public testing::Test {
 protected:
  WorkerTest() {
    for (Agent& agent : group_) workers_.emplace_back(agent);
    group_.start();
  }

  test::Group group_{3, Config::defaults(), {.handler_threads = 1}};
  std::deque<Worker> workers_;
  const at::Tensor x_ = at::arange(4);
};

TEST_F(WorkerTest, RunsOperators) {
  const at::Tensor large = at::arange(1 << 20);
  EXPECT_TRUE(
      workers_[0].rpc_sync(1, "aten::add", {large, large, {2, "alpha"}}).toTensor().equal(large.mul(3)));
  EXPECT_EQ(workers_[0].rpc_sync(1, "aten::sum", {x_, {at::kDouble, "dtype"}}).toTensor().dtype(),
            at::kDouble);
  EXPECT_EQ(workers_[0].rpc_sync(1, "aten::max", {x_, 0}).toTupleRef().size(), 2U);
}

TEST_F(WorkerTest, AnArgumentIsSentAsItWasUnlessItIsBorrowed) {
  test::Tally entered;
  test::Tally open;
  workers_[1].define("stall", [&](const Values&) {
    entered.add();
    open.await();
    return c10::IValue();
  });
  const ValueFuture stalled = workers_[0].rpc_async(1, "stall");
  entered.await();
  // The first fills the window, so the others stay with their sender.
  const at::Tensor filler = at::arange(8 << 20);
  const ValueFuture first = workers_[0].rpc_async(1, "aten::max", {borrowed(filler)});
  const at::Tensor value = at::arange(1 << 20);
  const ValueFuture copied = workers_[0].rpc_async(1, "aten::max", {value});
  const ValueFuture lent = workers_[0].rpc_async(1, "aten::max", {borrowed(value)});
  value.zero_();
  open.add();
  EXPECT_EQ(copied.get().toTensor().item<std::int64_t>(), (1 << 20) - 1);
  EXPECT_EQ(lent.get().toTensor().item<std::int64_t>(), 0);
}

TEST_F(WorkerTest, ErrorsKeepTheirClass) {
  const auto out_of_range = ThrowsMessage<c10::IndexError>(HasSubstr("out of range"));
  EXPECT_THAT([&] { workers_[0].rpc_sync(1, "aten::select", {x_, 0, 9}); }, out_of_range);
  const RRef failed = workers_[0].remote(1, "aten::select", {x_, 0, 9});
  EXPECT_THAT([&] { (void)failed.to_here(); }, out_of_range);
  EXPECT_THAT([&] { workers_[0].rpc_sync(2, "aten::neg", {failed}); }, out_of_range);
  EXPECT_THAT([&] { workers_[0].rpc_sync(1, "aten::add", {x_}); },
              ThrowsMessage<RemoteError>(HasSubstr("aten::add.Scalar(Tensor self")));
  EXPECT_THAT([&] { (void)workers_[0].remote(1, "absent").to_here(); },
              ThrowsMessage<RemoteError>(HasSubstr("there is no function or operator \"absent\"")));
}

TEST_F(WorkerTest, RunsTorchScriptOnContainers) {
  workers_[1].define_script(::torch::jit::compile(R"(
def pick(table: Dict[str, Tensor], key: Tuple[str, int], scale: float = 2.0):
  return {key[0]: (table[key[0]][key[1]] * scale, [key[1]])}
)"));
  c10::Dict<std::string, at::Tensor> table;
  table.insert("a", x_);
  const c10::IValue picked =
      workers_[0].rpc_sync(1, "pick", {table, c10::ivalue::Tuple::create("a", 3), {5, "scale"}});
  EXPECT_EQ(picked.toGenericDict().at("a").toTupleRef().elements()[0].toTensor().item<double>(), 15.0);
  EXPECT_THAT([&] { workers_[0].rpc_sync(1, "pick", {x_}); },
              ThrowsMessage<RemoteError>(HasSubstr("do not fit pick(")));
}

TEST_F(WorkerTest, DefinedFunctionsGetAndGiveReferences) {
  workers_[1].define("swap", [&](const Values& arguments) {
    return workers_[1].own(RRef(arguments.at(0)).to_here().toTensor().neg());
  });
  EXPECT_THROW(workers_[1].define("swap", [](const Values& /*arguments*/) { return 0; }), InvalidArgument);
  const RRef swapped(workers_[0].rpc_sync(1, "swap", {workers_[0].own(x_)}));
  EXPECT_EQ(swapped.owner().name, "w1");
  EXPECT_TRUE(swapped.confirmed_by_owner());
  EXPECT_TRUE(swapped.to_here().toTensor().equal(x_.neg()));
  EXPECT_THROW((void)swapped.local_value(), InvalidArgument);
}

TEST_F(WorkerTest, AnOperatorWaitsForValuesWithoutAThread) {
  test::Tally go;
  workers_[2].define("slow", [&](const Values& arguments) {
    go.await();
    return arguments.at(0);
  });
  const RRef far = workers_[0].remote(2, "slow", {x_});
  const RRef near = workers_[0].remote(1, "aten::neg", {far});
  c10::impl::GenericList parts(c10::AnyType::get());
  for (const c10::IValue& part : Values{near, far, x_}) parts.push_back(part);
  const ValueFuture joined = workers_[0].rpc_async(1, "aten::cat", {parts});

  EXPECT_TRUE(workers_[0].rpc_sync(1, "aten::neg", {x_}).isTensor());
  EXPECT_FALSE(joined.done());
  std::promise<std::int64_t> sum;
  joined.on_done(
      [&](const ValueFuture& done) { sum.set_value(done.get().toTensor().sum().item<std::int64_t>()); });
  go.add();
  EXPECT_EQ(sum.get_future().get(), 6);
  group_[0].shutdown();
}

TEST_F(WorkerTest, AReferenceOutlivesItsAgent) {
  const RRef owned = workers_[0].own(x_);
  const RRef used = workers_[0].remote(1, "aten::neg", {x_});
  group_[0] = Agent("other", builtin_registry(), Config::defaults());
  EXPECT_TRUE(owned.local_value().toTensor().is_same(x_));
  EXPECT_THROW((void)used.to_here(), Closed);
}

}  // namespace
}  // namespace tensorway::rpc
