#pragma once

#include <cstddef>

#include "interpreter.h"
#include "tensorway/torch/detail/message_forms.h"

// Python values as messages: a pickle in the payload, and the tensors and references outside it. All under
// the GIL.

namespace tensorway::python {

/// How the bytes of NumPy arrays travel.
enum class Arrays : std::uint8_t {
  kInPickle,
  /// As tensors of bytes if they are large. So do other large objects.
  kLargeAsTensors,
  /// As tensors of their own shapes and types, which can land in a caller's targets.
  kAllAsTensors,
};

/// Appends `value` to the payload of a unencoded that has no tensors or references yet.
void dump(py::handle value, rpc::detail::UnencodedMessage& unencoded, Arrays arrays = Arrays::kLargeAsTensors,
          bool honour_borrowed = true);

/// The value inside a `Borrowed`; null for any other object.
py::object borrowed_value(py::handle object);
/// `value` with each `Borrowed` in its containers replaced by the value inside.
py::object without_borrowing(py::object value);

/// The value that `dump` appended to a payload of `offset` bytes.
py::object load(const rpc::detail::DecodedMessage& message, std::size_t offset = 0);

void bind_pickling(py::module_& module);

}  // namespace tensorway::python
