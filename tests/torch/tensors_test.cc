#include "tensorway/torch/tensors.h"

#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <c10/core/CPUAllocator.h>
#include <gmock/gmock.h>

#include <cstring>
#include <random>

namespace tensorway::rpc {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

at::Tensor matrix(std::int64_t rows, std::int64_t columns) {
  return at::arange(rows * columns, at::kFloat).view({rows, columns});
}

Message with(const std::vector<at::Tensor>& tensors) {
  Message message{.payload = "payload"};
  attach_tensors(message, tensors);
  return message;
}

/// The message as a peer would have it.
Message delivered(Message message) {
  for (Buffer& buffer : message.tensors) {
    auto copy = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->clone(buffer.data, buffer.size));
    buffer = {.data = copy->get(), .size = buffer.size, .owner = copy};
  }
  return message;
}

std::vector<at::Tensor> one_of_each() {
  const at::Tensor x = matrix(4, 6);
  return {x.t(),
          x.slice(0, 2, 2),
          x.to_sparse(),
          x.to_sparse_csr(),
          x.to_sparse_bsc({2, 3}),
          at::quantize_per_tensor(x, 2.0, 1, at::kQUInt4x2),
          at::quantize_per_channel(x, at::arange(4, at::kDouble).add(1), at::arange(4), 0, at::kQInt8),
          at::_nested_tensor_from_tensor_list({x, x.slice(0, 1)})};
}

at::Tensor elements(const at::Tensor& tensor) {
  if (tensor.is_nested()) return tensor.to_padded_tensor(0);
  return tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense();
}

TEST(TensorCodec, KeepsPayloadAndTensors) {
  const std::vector<at::Tensor> sent = one_of_each();
  const Message message = delivered(with(sent));
  const Contents got = read_contents(message);
  EXPECT_EQ(got.payload, "payload");
  ASSERT_EQ(got.tensors.size(), sent.size());
  for (std::size_t index = 0; index < sent.size(); ++index) {
    EXPECT_EQ(got.tensors[index].key_set(), sent[index].key_set()) << index;
    EXPECT_TRUE(elements(got.tensors[index]).equal(elements(sent[index]))) << index;
  }
  EXPECT_EQ(read_contents(with({})).payload, "payload");
  EXPECT_FALSE(read_contents(with({at::Tensor()})).tensors.at(0).defined());
}

TEST(TensorCodec, CopiesNothingOnEitherSide) {
  const at::Tensor rows = matrix(100, 100).slice(0, 10, 20).t();
  const Message sent = with({rows});
  ASSERT_EQ(sent.tensors.size(), 1U);
  EXPECT_EQ(sent.tensors[0].data, rows.data_ptr());
  EXPECT_EQ(sent.tensors[0].size, rows.nbytes());
  const Message arrived = delivered(sent);
  EXPECT_EQ(read_contents(arrived).tensors[0].data_ptr(), arrived.tensors[0].data);
}

TEST(TensorCodec, MemoryLivesAsLongAsItsLastUser) {
  at::Tensor tensor = matrix(2, 2);
  const auto storage = tensor.storage().getWeakStorageImpl();
  Message message = with({tensor});
  tensor.reset();
  tensor = read_contents(message).tensors[0];
  message = {};
  EXPECT_FALSE(storage.expired());
  tensor.reset();
  EXPECT_TRUE(storage.expired());
}

TEST(TensorCodec, RefusesADeviceTensorAndChangesNothing) {
  const at::Tensor cuda =
      at::detail::make_tensor<c10::TensorImpl>(c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                               caffe2::TypeMeta::Make<float>(), c10::Device(at::kCUDA, 1));
  Message message{.payload = "payload"};
  EXPECT_THAT(
      [&] {
        attach_tensors(message, std::vector{matrix(2, 2), cuda});
      },
      ThrowsMessage<InvalidArgument>(HasSubstr("cuda:1")));
  EXPECT_EQ(message.payload, "payload");
  EXPECT_TRUE(message.tensors.empty());
}

TEST(TensorCodec, RefusesAShortOrMissingBuffer) {
  for (const at::Tensor& tensor : one_of_each()) {
    const Message whole = with({tensor});
    for (std::size_t index = 0; index < whole.tensors.size(); ++index) {
      Message broken = whole;
      --broken.tensors[index].size;
      EXPECT_THROW(read_contents(broken), InvalidMessage);
      broken.tensors.resize(index);
      EXPECT_THROW(read_contents(broken), InvalidMessage);
    }
  }
}

TEST(TensorCodec, RefusesADescriptionThatIsCutShort) {
  const Message whole = with(one_of_each());
  const std::size_t end = whole.payload.size() - sizeof(std::uint64_t);
  for (std::size_t cut = std::strlen("payload") + 1; cut < end; ++cut) {
    Message broken = whole;
    broken.payload.erase(cut, end - cut);
    EXPECT_THROW(read_contents(broken), InvalidMessage) << cut;
  }
  EXPECT_THROW(read_contents(Message{.payload = "short"}), InvalidMessage);
  EXPECT_THROW(read_contents(Message{.payload = "no tensors were attached"}), InvalidMessage);
}

TEST(TensorCodec, RefusesIndicesOutOfBounds) {
  const at::Tensor values = at::arange(2, at::kFloat);
  const at::Tensor far = at::arange(2).mul(9);
  const auto csr = [&](const at::Tensor& rows, const at::Tensor& columns) {
    return at::_sparse_compressed_tensor_unsafe(rows, columns, values, {1, 4},
                                                values.options().layout(at::kSparseCsr));
  };
  for (const at::Tensor& tensor :
       {at::_sparse_coo_tensor_unsafe(far.view({1, 2}), values, {4}, values.options().layout(at::kSparse)),
        csr(at::arange(2).mul(2), far), csr(far, at::arange(2))}) {
    EXPECT_THROW(read_contents(with({tensor})), InvalidMessage);
  }
}

TEST(TensorCodec, ExpandedIndicesAreWrittenOutAndRefusedOtherwise) {
  const at::Tensor values = at::arange(3, at::kFloat);
  const at::Tensor diagonal = at::_sparse_coo_tensor_unsafe(at::arange(3).expand({2, 3}), values, {3, 3},
                                                            values.options().layout(at::kSparse));
  Message message = delivered(with({diagonal}));
  EXPECT_TRUE(read_contents(message).tensors.at(0).to_dense().equal(values.diag()));

  // Each is the number of dimensions and the sizes, then the same for the strides.
  const auto shape = [](std::array<std::int64_t, 6> numbers) {
    return std::string(reinterpret_cast<const char*>(numbers.data()), sizeof numbers);
  };
  const std::string sent = shape({2, 2, 3, 2, 3, 1});
  message.payload.replace(message.payload.find(sent), sent.size(), shape({2, 2, 1LL << 40, 2, 3, 0}));
  EXPECT_THAT([&] { read_contents(message); },
              ThrowsMessage<InvalidMessage>(HasSubstr("more elements than memory")));
}

TEST(TensorCodec, DamagedDescriptionIsRefusedOrStaysInBounds) {
  std::mt19937 random(1);
  int refused = 0;
  for (const at::Tensor& tensor : one_of_each()) {
    const Message whole = delivered(with({tensor}));
    for (int round = 0; round < 400; ++round) {
      Message damaged = whole;
      damaged.payload[random() % damaged.payload.size()] = static_cast<char>(random() >> (24 + round % 8));
      try {
        for (const at::Tensor& got : read_contents(damaged).tensors) {
          // The sender's side checks bounds on its own, and throws another class of error.
          EXPECT_NO_THROW(with({got}));
        }
      } catch (const InvalidMessage&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace tensorway::rpc
