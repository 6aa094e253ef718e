#pragma once

#include <array>

#include "interpreter.h"

namespace tensorway::python {

/// Decodes text that may quote a file or a peer, with escapes for bytes that are no UTF-8.
inline py::object decode_leniently(std::string_view text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

/// For pybind11: raises an `Error` as the Python class of its kind.
inline void translate_error(std::exception_ptr thrown) {
  constexpr std::array kClasses{"Error",  "TimedOut",        "PeerLost",    "Overloaded", "InvalidMessage",
                                "Closed", "InvalidArgument", "RemoteError", "Cancelled"};
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    // Imported inside the handler: torch's exceptions pass through here too, and may have left Python's
    // error set.
    static py::handle package;
    if (!package) package = py::module_::import("tensorway").release();
    py::set_error(package.attr(kClasses.at(static_cast<std::size_t>(error.kind()))),
                  decode_leniently(error.what()));
  }
}

}  // namespace tensorway::python
