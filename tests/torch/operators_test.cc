#include "tensorway/torch/operators.h"

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>

#include "tensorway/tensorway.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::rpc {
namespace {

using c10::IValue;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

IValue numbers(std::int64_t count = 4) { return at::arange(count); }

std::vector<std::string> overload_names(const OperatorCall& call) {
  const auto schemas = matching_overloads(call);
  std::vector<std::string> names;
  for (const c10::FunctionSchema* schema : schemas.value()) names.push_back(schema->overload_name());
  return names;
}

std::vector<IValue> run(const OperatorCall& call) {
  return operator_results(run_operator(operator_request(call)));
}

TEST(Operators, TypesChooseTheOverload) {
  EXPECT_THAT(overload_names({"aten::add", {{numbers()}, {numbers()}}}), ElementsAre("Tensor"));
  EXPECT_THAT(overload_names({"aten::add", {{numbers()}, {IValue(2)}}}), ElementsAre("Scalar"));
  EXPECT_THAT(overload_names({"aten::view", {{numbers()}, {at::kDouble}}}), ElementsAre("dtype"));
  EXPECT_THAT(overload_names({"aten::sum", {{numbers()}, {IValue(0)}}}), ElementsAre("dim_IntList"));
  EXPECT_THAT(overload_names({"aten::sum", {{numbers()}, {IValue(true)}}}), IsEmpty());
  EXPECT_EQ(matching_overloads({"aten::no_such"}), std::nullopt);
}

TEST(Operators, EveryArgumentMustFindExactlyOnePlace) {
  EXPECT_THAT(overload_names({"aten::add", {{numbers()}}}), IsEmpty());
  EXPECT_THAT(overload_names({"aten::add.Tensor", {{numbers()}, {numbers()}, {IValue(2)}}}), IsEmpty());
  EXPECT_THAT(overload_names({"aten::add", {{numbers()}, {numbers()}, {IValue(2), "beta"}}}), IsEmpty());
  EXPECT_THAT(overload_names({"aten::add", {{numbers()}, {numbers()}, {numbers(), "self"}}}), IsEmpty());
}

TEST(Operators, ErrorsKeepTheirClass) {
  const Message response =
      run_operator(operator_request({"aten::select", {{numbers()}, {IValue(0)}, {IValue(9)}}}));
  EXPECT_TRUE(operator_failed(response));
  EXPECT_THAT([&] { operator_results(response); }, ThrowsMessage<c10::IndexError>(HasSubstr("out of range")));
  const OperatorCall too_few{"aten::add", {{numbers()}}};
  EXPECT_THAT([&] { run(too_few); },
              ThrowsMessage<InvalidArgument>(HasSubstr("aten::add.Scalar(Tensor self")));
}

TEST(Operators, RefusesWhatCannotTravel) {
  EXPECT_THROW(operator_request({"aten::add", {{IValue(c10::Dict<std::string, double>())}}}),
               InvalidArgument);
  const Message whole = operator_request({"aten::ones", {{IValue(std::vector<std::int64_t>{2, 3})}}});
  for (std::size_t size = 0; size + sizeof(std::uint64_t) < whole.payload.size(); ++size) {
    Message cut{.payload = whole.payload.substr(0, size)};
    attach_tensors(cut, {});
    EXPECT_THROW(run_operator(cut), InvalidMessage) << size;
  }
}

OperatorCall nested_call(std::size_t levels) {
  IValue value(1);
  for (; levels > 0; --levels) {
    c10::impl::GenericList list(c10::AnyType::get());
    list.push_back(value);
    value = list;
  }
  return {"aten::ones", {{value}}};
}

TEST(Operators, NestingIsLimitedAtBothEnds) {
  EXPECT_EQ(kMaxNesting, Config::defaults().max_nesting);
  EXPECT_NO_THROW(operator_request(nested_call(kMaxNesting)));
  EXPECT_THAT([] { operator_request(nested_call(kMaxNesting + 1)); },
              ThrowsMessage<InvalidMessage>(HasSubstr("max_nesting")));

  Config config = Config::defaults();
  config.max_nesting = 1;
  Agent agent("alone", builtin_registry(), config);
  serve_operators(agent);
  agent.start({{"alone", 0, agent.url()}});
  EXPECT_THAT([&] { agent.call(0, operator_request(nested_call(2))).result.get(); },
              ThrowsMessage<RemoteError>(HasSubstr("limit of 1 (max_nesting)")));
  EXPECT_EQ(operator_results(agent.call(0, operator_request(nested_call(1))).result.get()).size(), 1U);
}

TEST(Operators, RunBetweenAgentsWithoutPython) {
  Agent client("client", builtin_registry(), Config::defaults());
  Agent server("server", builtin_registry(), Config::defaults());
  serve_operators(server);
  const std::vector<WorkerInfo> group{{"client", 0, client.url()}, {"server", 1, server.url()}};
  client.start(group);
  server.start(group);

  const IValue large = numbers(1 << 20);
  const OperatorCall call{"aten::add", {{large}, {large}, {IValue(2), "alpha"}}};
  const std::vector<IValue> results = operator_results(client.call(1, operator_request(call)).result.get());
  ASSERT_EQ(results.size(), 1U);
  EXPECT_TRUE(results[0].toTensor().equal(large.toTensor().mul(3)));
}

}  // namespace
}  // namespace tensorway::rpc
