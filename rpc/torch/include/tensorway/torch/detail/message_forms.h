#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tensorway/rpc/message.h"

namespace tensorway::rpc::detail {

/// A message without its wrappers, and with its tensors decoded. Points into the message.
struct DecodedMessage {
  MessageType type;
  std::string_view payload;
  std::vector<at::Tensor> tensors;
  std::span<const Reference> references;
};

/// A request or response before its tensors are encoded and its wrappers are added.
struct UnencodedMessage {
  MessageType type = MessageType::EXCEPTION;
  std::string payload{};
  std::vector<at::Tensor> tensors{};
  std::vector<Reference> references{};
  /// For a call: None, or the tensors that its result is written into, nested as the result is.
  c10::IValue out{};
  /// Set if nobody can write the tensors until they are sent, as when the caller blocks. Then none is copied.
  bool skip_snapshot = false;
  /// For a result: tensors that the sender drops right after sending, such as the call's arguments. They do
  /// not count as other owners of the result's memory.
  std::span<const at::Tensor> temporaries{};

  /// The message as its receiver would see it, but with the very same tensors.
  [[nodiscard]] DecodedMessage as_decoded() const { return {type, payload, tensors, references}; }
};

/// The indices and keys that lead to a part of a value.
using Path = std::vector<c10::IValue>;
/// The tensor at each path of a `PYTHON_RET`'s value; undefined where there is none.
using TensorFinder =
    std::function<std::vector<at::Tensor>(const DecodedMessage& result, std::span<const Path> paths)>;

/// The first byte of a `SCRIPT_RET` or `PYTHON_RET` that holds no error.
inline constexpr char kReturned = 0;

}  // namespace tensorway::rpc::detail
