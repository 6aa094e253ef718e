#include "tensorway/torch/serialize.h"

#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/quantize_per_tensor.h>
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

// The files must never change: users have stored such bytes.
Deserialized read_stored(const char* file) {
  std::stringstream stored;
  stored << std::ifstream(file, std::ios::binary).rdbuf();
  return wire_deserialize(stored.str());
}

TEST(Serialize, ReadsWhatVersion1Wrote) { expect_sample(read_stored(SAMPLES "/serialized_v1.bin")); }

std::vector<at::Tensor> further_kinds() {
  const at::Tensor x = at::arange(24, at::kFloat).view({4, 6});
  const at::Tensor complex = x.mul(c10::complex<double>(1, 2));
  std::vector<at::Tensor> tensors{
      at::Tensor(),
      x.to(at::kMeta),
      x.sum(),
      x[0].clone().expand({3, 6}),
      x.clone().view({1, 2, 3, 4}).contiguous(at::MemoryFormat::ChannelsLast),
      complex.conj(),
      x.clone()._neg_view(),
      x.to_sparse(1),
      x.to_sparse_csr(),
      x.to_sparse_csc(),
      x.to_sparse_bsr({2, 3}),
      x.to_sparse_bsc({2, 3}),
      at::quantize_per_tensor(x, 2.0, 1, at::kQUInt4x2),
      at::quantize_per_channel(x, at::arange(4, at::kDouble).add(1), at::arange(4), 0, at::kQInt8),
      at::_nested_tensor_from_tensor_list({x, x.slice(0, 1)})};
  for (const at::ScalarType type : {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kUInt16,
                                    at::kHalf, at::kDouble, at::kComplexDouble, at::kFloat8_e4m3fn})
    tensors.push_back(x.to(type));
  return tensors;
}

at::Tensor as_numbers(const at::Tensor& tensor) {
  if (tensor.is_nested()) return tensor.to_padded_tensor(0);
  return tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense().to(at::kComplexDouble);
}

TEST(Serialize, ReadsEveryKindOfTensorThatVersion1Wrote) {
  const std::vector<at::Tensor> read = read_stored(SAMPLES "/serialized_v1_kinds.bin").tensors;
  const std::vector<at::Tensor> wanted = further_kinds();
  ASSERT_EQ(read.size(), wanted.size());
  EXPECT_FALSE(read[0].defined());
  EXPECT_EQ(read[1].sizes(), wanted[1].sizes());
  for (std::size_t index = 1; index < wanted.size(); ++index) {
    SCOPED_TRACE(index);
    EXPECT_EQ(read[index].key_set(), wanted[index].key_set());
    EXPECT_EQ(read[index].layout(), wanted[index].layout());
    EXPECT_EQ(read[index].scalar_type(), wanted[index].scalar_type());
    EXPECT_TRUE(read[index].is_meta() || as_numbers(read[index]).equal(as_numbers(wanted[index])));
  }
  for (const std::size_t index : {3, 4}) EXPECT_EQ(read[index].strides(), wanted[index].strides());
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
