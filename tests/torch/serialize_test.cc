#include "tensorway/torch/serialize.h"

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

#include "tensorway/error.h"

namespace tensorway::rpc {
namespace {

std::vector<at::Tensor> sample_tensors() {
  const at::Tensor table = at::arange(6, at::kFloat).view({2, 3});
  return {table.t(),         table[1],    table.to(at::kBFloat16).requires_grad_(),
          table.to_sparse(), table.gt(2), table.slice(0, 0, 0)};
}

void expect_sample(const Deserialized& read) {
  EXPECT_EQ(read.payload, std::string("a\0b", 3));
  const std::vector<at::Tensor> wanted = sample_tensors();
  ASSERT_EQ(read.tensors.size(), wanted.size());
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    EXPECT_TRUE(read.tensors[index].to_dense().equal(wanted[index].to_dense())) << index;
    EXPECT_EQ(read.tensors[index].options().type_equal(wanted[index].options()), true) << index;
    EXPECT_EQ(read.tensors[index].requires_grad(), wanted[index].requires_grad()) << index;
  }
  EXPECT_TRUE(read.tensors[0].is_alias_of(read.tensors[1]));
}

std::string serialized_sample() { return wire_serialize({"a\0b", 3}, sample_tensors()); }

TEST(Serialize, RoundTrips) { expect_sample(wire_deserialize(serialized_sample())); }

// The file must never change: users have stored such bytes.
TEST(Serialize, ReadsWhatVersion1Wrote) {
  std::stringstream stored;
  stored << std::ifstream(SAMPLES "/serialized_v1.bin", std::ios::binary).rdbuf();
  expect_sample(wire_deserialize(stored.str()));
}

TEST(Serialize, StoresAViewWithoutItsBase) {
  const at::Tensor base = at::arange(1'000'000).view({1000, 1000});
  for (const at::Tensor& view : {base[7], base.select(1, 7)}) {
    const std::string bytes = wire_serialize("", {&view, 1});
    EXPECT_LT(bytes.size(), view.nbytes() + 200);
    EXPECT_TRUE(wire_deserialize(bytes).tensors.at(0).equal(view));
  }
}

TEST(Serialize, RefusesWhatIsCutShortOverlongOrNewer) {
  std::string bytes = serialized_sample();
  for (std::size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THROW(wire_deserialize(bytes.substr(0, size)), InvalidMessage) << size;
  EXPECT_THROW(wire_deserialize(bytes + "x"), InvalidMessage);
  bytes[4] = 2;
  EXPECT_THAT([&] { wire_deserialize(bytes); },
              testing::ThrowsMessage<InvalidMessage>(testing::HasSubstr("format version 2")));
}

}  // namespace
}  // namespace tensorway::rpc
