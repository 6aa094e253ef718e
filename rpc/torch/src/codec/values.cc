#include "codec/values.h"

#include <ATen/core/jit_type.h>

#include "tensorway/torch/detail/calls.h"
#include "tensorway/torch/detail/operators.h"

// NOLINTBEGIN(misc-no-recursion): bounded by max_nesting

namespace tensorway::rpc::detail {
namespace {

using c10::IValue;

enum class Tag : std::uint8_t {
  kNone,
  kTensor,
  kBool,
  kInt,
  kFloat,
  kComplex,
  kString,
  kDevice,
  kList,
  kTuple,
  kDict,
  kRRef,
  kEnd
};

/// Before a container is entered, with the number of those around it.
void check_nesting(std::size_t depth, std::size_t max_nesting) {
  if (depth < max_nesting) return;
  throw InvalidMessage("lists are nested deeper than the limit of " + std::to_string(max_nesting) +
                       " (max_nesting)");
}

c10::impl::GenericList list_of(std::vector<IValue> items) {
  c10::impl::GenericList list(c10::AnyType::get());
  list.reserve(items.size());
  for (IValue& item : items) list.push_back(std::move(item));
  return list;
}

c10::impl::GenericDict empty_dict() {
  return c10::impl::GenericDict(c10::AnyType::get(), c10::AnyType::get());
}

}  // namespace

void ValueWriter::put_items(c10::ArrayRef<IValue> items, std::size_t depth) {
  check_nesting(depth, max_nesting_);
  put_count(items.size());
  for (const IValue& item : items) put_value(item, depth + 1);
}

void ValueWriter::put_value(const IValue& value, std::size_t depth) {
  if (value.isTensor()) {
    put(Tag::kTensor);
    unencoded_.tensors.push_back(value.toTensor());
  } else if (value.isNone()) {
    put(Tag::kNone);
  } else if (value.isBool()) {
    put(Tag::kBool);
    put(value.toBool());
  } else if (value.isInt()) {
    put(Tag::kInt);
    put(value.toInt());
  } else if (value.isDouble()) {
    put(Tag::kFloat);
    put(value.toDouble());
  } else if (value.isComplexDouble()) {
    put(Tag::kComplex);
    put(value.toComplexDouble().real());
    put(value.toComplexDouble().imag());
  } else if (value.isString()) {
    put(Tag::kString);
    put_text(value.toStringView());
  } else if (value.isDevice()) {
    put(Tag::kDevice);
    put_text(value.toDevice().str());
  } else if (value.isList()) {
    put(Tag::kList);
    put_items(value.toListRef(), depth);
  } else if (value.isTuple()) {
    put(Tag::kTuple);
    put_items(value.toTupleRef().elements(), depth);
  } else if (value.isGenericDict()) {
    std::vector<IValue> items;
    for (const auto& entry : value.toGenericDict()) items.insert(items.end(), {entry.key(), entry.value()});
    put(Tag::kDict);
    put_items(items, depth);
  } else if (value.isRRef()) {
    put(Tag::kRRef);
    unencoded_.references.push_back(RRefAccess::reference(RRef(value)));
  } else {
    throw InvalidArgument("cannot send an argument or result of type " + value.type()->str());
  }
}

std::vector<IValue> ValueReader::get_items(std::size_t depth) {
  check_nesting(depth, max_nesting_);
  std::vector<IValue> items;
  for (std::size_t left = get_count(); left > 0; --left) items.push_back(get_value(depth + 1));
  return items;
}

IValue ValueReader::get_dict(std::size_t depth) {
  std::vector<IValue> items = get_items(depth);
  wire::require(items.size() % 2 == 0, "a dict has a key without a value");
  c10::impl::GenericDict dict = empty_dict();
  for (std::size_t index = 0; index < items.size(); index += 2) {
    const IValue& key = items[index];
    wire::require(key.isScalar() || key.isString() || key.isTensor() || key.isDevice(),
                  "a dict has a key of the wrong type");
    dict.insert_or_assign(std::move(items[index]), std::move(items[index + 1]));
  }
  return dict;
}

c10::Device ValueReader::get_device() {
  try {
    return {std::string(get_text())};
  } catch (const c10::Error& error) {
    throw InvalidMessage(std::string("malformed message: ") + error.what_without_backtrace());
  }
}

IValue ValueReader::get_value(std::size_t depth) {
  switch (get_below(Tag::kEnd)) {
    case Tag::kTensor:
      wire::require(tensors_used_ < message_.tensors.size(), "a tensor is missing");
      return std::move(message_.tensors[tensors_used_++]);
    case Tag::kBool:
      return get<bool>();
    case Tag::kInt:
      return get<std::int64_t>();
    case Tag::kFloat:
      return get<double>();
    case Tag::kComplex:
      return c10::complex<double>{get<double>(), get<double>()};
    case Tag::kString:
      return std::string(get_text());
    case Tag::kDevice:
      return get_device();
    case Tag::kList:
      return list_of(get_items(depth));
    case Tag::kTuple:
      return c10::ivalue::Tuple::create(get_items(depth));
    case Tag::kDict:
      return get_dict(depth);
    case Tag::kRRef:
      wire::require(references_used_ < message_.references.size(), "a reference is missing");
      return RRefAccess::make(message_.references[references_used_++]);
    default:
      return {};
  }
}

IValue map_leaves(const IValue& value, c10::function_ref<IValue(const IValue&)> change) {
  if (value.isGenericDict()) {
    c10::impl::GenericDict dict = empty_dict();
    for (const auto& entry : value.toGenericDict())
      dict.insert(entry.key(), map_leaves(entry.value(), change));
    return dict;
  }
  if (!value.isList() && !value.isTuple()) return change(value);
  std::vector<IValue> items;
  for (const IValue& item : detail::items_of(value)) items.push_back(map_leaves(item, change));
  return value.isList() ? IValue(list_of(std::move(items))) : c10::ivalue::Tuple::create(std::move(items));
}

}  // namespace tensorway::rpc::detail

// NOLINTEND(misc-no-recursion)
