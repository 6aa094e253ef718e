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
struct Opened {
  MessageType type;
  std::string_view payload;
  std::vector<at::Tensor> tensors;
  std::span<const Reference> references;
};

/// A call or a result, before its tensors are encoded and the services wrap it.
struct Parcel {
  MessageType type = MessageType::EXCEPTION;
  std::string payload{};
  std::vector<at::Tensor> tensors{};
  std::vector<Reference> references{};
  /// Of a call: None, or the tensors that its result is to land in, nested as that is.
  c10::IValue out{};
  /// Nobody writes the tensors until they have left, because the caller blocks, say. So none is copied.
  bool unwritten = false;
  /// Of a result: tensors that the sender keeps only until it is sent, such as the call's arguments.
  std::span<const at::Tensor> spent{};

  /// As its receiver would see it, but with the very same tensors.
  [[nodiscard]] Opened opened() const { return {type, payload, tensors, references}; }
};

/// The indices and keys that lead to a part of a value.
using Path = std::vector<c10::IValue>;
/// The tensor at each path of a `PYTHON_RET`'s value; undefined where there is none.
using TensorFinder =
    std::function<std::vector<at::Tensor>(const Opened& result, std::span<const Path> paths)>;

/// The first byte of a `SCRIPT_RET` or `PYTHON_RET` that holds no error.
inline constexpr char kReturned = 0;

}  // namespace tensorway::rpc::detail
