#pragma once

#include <new>

#include "tensorway/error.h"

namespace tensorway {

/// Runs `action` and gives what it threw, as an `Error`. For the places where protocol code meets the
/// engine, which no exception may cross. An exception of another library's gets the kind `fallback`.
template <typename Action>
Failure attempt(ErrorKind fallback, Action&& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Overloaded("out of memory");
  } catch (const std::exception& error) {
    return Error(fallback, error.what());
  } catch (...) {
    return Error(fallback, "something was thrown that is no std::exception");
  }
}

}  // namespace tensorway
