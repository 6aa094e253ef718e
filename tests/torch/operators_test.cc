#include "tensorway/torch/detail/operators.h"

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>

namespace tensorway::rpc::detail {
namespace {

using c10::IValue;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

IValue numbers(std::int64_t count = 4) { return at::arange(count); }

std::vector<std::string> overload_names(const NamedCall& call) {
  const auto schemas = matching_overloads(call);
  std::vector<std::string> names;
  for (const c10::FunctionSchema* schema : schemas.value()) names.push_back(schema->overload_name());
  return names;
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

TEST(Operators, RefusesWhatCannotTravel) {
  EXPECT_THROW(write_call({"aten::add", {c10::Stream(c10::Stream::DEFAULT, at::kCPU)}}, 1), InvalidArgument);
  const UnencodedMessage whole = write_call({"aten::ones", {std::vector<std::int64_t>{2, 3}}}, 1);
  for (std::size_t size = 0; size < whole.payload.size(); ++size) {
    const UnencodedMessage cut{.payload = whole.payload.substr(0, size)};
    EXPECT_THROW(read_call(cut.as_decoded(), 1), InvalidMessage) << size;
  }
}

NamedCall nested_call(std::size_t levels) {
  IValue value(1);
  for (; levels > 0; --levels) {
    c10::impl::GenericList list(c10::AnyType::get());
    list.push_back(value);
    value = list;
  }
  return {"aten::ones", {{value}}};
}

TEST(Operators, NestingIsLimitedAtBothEnds) {
  const UnencodedMessage deepest = write_call(nested_call(3), 3);
  EXPECT_EQ(read_call(deepest.as_decoded(), 3).name, "aten::ones");
  EXPECT_THAT([] { write_call(nested_call(4), 3); }, ThrowsMessage<InvalidMessage>(HasSubstr("max_nesting")));
  EXPECT_THAT([&] { read_call(deepest.as_decoded(), 2); },
              ThrowsMessage<InvalidMessage>(HasSubstr("limit of 2 (max_nesting)")));
}

}  // namespace
}  // namespace tensorway::rpc::detail
