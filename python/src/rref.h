#pragma once

#include "interpreter.h"
#include "tensorway/torch/detail/calls.h"

// Python's `RRef` holds a C++ one, its handle. All under the GIL, unless it says otherwise.

namespace tensorway::python {

/// The C++ reference in a Python `RRef`, and in its handle. Null for any other object. The result lives as
/// long as `object`.
const rpc::RRef* as_rref(py::handle object);
const rpc::RRef* as_rref_handle(py::handle object);

py::object rref_to_python(rpc::RRef rref);

/// An RRef's value that is a Python object. It may be used and dropped without the GIL.
class PythonRRefValue final : public rpc::detail::RRefValue {
 public:
  PythonRRefValue(py::object value, const std::shared_ptr<rpc::Streams>& streams);

  [[nodiscard]] rpc::detail::UnencodedMessage encode(bool for_python, std::size_t max_nesting) const override;
  [[nodiscard]] rpc::Message make_response(const rpc::detail::Reply& reply, bool for_python) const override;
  [[nodiscard]] c10::IValue to_ivalue() const override;
  [[nodiscard]] py::handle value() const { return value_.get(); }

 private:
  /// Under the GIL.
  [[nodiscard]] rpc::detail::UnencodedMessage pickled(bool in_place) const;

  mutable GilSafeObject value_;
};

/// What an RRef holds if its function raised: the response that raises that again. It needs no GIL.
class PythonFailure final : public rpc::detail::RRefValue {
 public:
  PythonFailure(rpc::detail::UnencodedMessage response, std::string text)
      : response_(std::move(response)), text_(std::move(text)) {}

  [[nodiscard]] rpc::detail::UnencodedMessage encode(bool for_python,
                                                     std::size_t /*max_nesting*/) const override {
    if (!for_python) throw RemoteError(text_);
    return response_;
  }
  [[nodiscard]] c10::IValue to_ivalue() const override { throw RemoteError(text_); }
  [[nodiscard]] bool is_error() const override { return true; }

 private:
  const rpc::detail::UnencodedMessage response_;
  const std::string text_;
};

/// Only on the owner. Waits without the GIL, and raises what the value's function raised.
py::object local_value(const rpc::RRef& rref, Timeout timeout = {});

void bind_rref(py::module_& module);

}  // namespace tensorway::python
