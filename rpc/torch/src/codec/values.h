#pragma once

#include "common/wire.h"
#include "tensorway/torch/detail/message_forms.h"
#include "tensorway/torch/worker.h"

namespace tensorway::rpc::detail {

/// Writes `IValue`s into a message's payload, and their tensors and references beside it.
class ValueWriter : public wire::Writer {
 public:
  ValueWriter(UnencodedMessage& unencoded, std::size_t max_nesting)
      : Writer(unencoded.payload), unencoded_(unencoded), max_nesting_(max_nesting) {}

  void put_value(const c10::IValue& value, std::size_t depth = 0);

 private:
  void put_items(c10::ArrayRef<c10::IValue> items, std::size_t depth);

  UnencodedMessage& unencoded_;
  const std::size_t max_nesting_;
};

/// Its containers hold `Any`.
class ValueReader : public wire::Reader {
 public:
  ValueReader(DecodedMessage message, std::size_t max_nesting)
      : Reader(message.payload), message_(std::move(message)), max_nesting_(max_nesting) {}

  c10::IValue get_value(std::size_t depth = 0);

 private:
  std::vector<c10::IValue> get_items(std::size_t depth);
  c10::IValue get_dict(std::size_t depth);
  c10::Device get_device();

  DecodedMessage message_;
  const std::size_t max_nesting_;
  std::size_t tensors_used_ = 0;
  std::size_t references_used_ = 0;
};

/// `value` with each part that is no list, tuple or dict replaced by what `change` makes of it.
c10::IValue map_leaves(const c10::IValue& value, c10::function_ref<c10::IValue(const c10::IValue&)> change);

}  // namespace tensorway::rpc::detail
