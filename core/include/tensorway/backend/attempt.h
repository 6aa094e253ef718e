#pragma once

#include <new>

#include "tensorway/error.h"

namespace tensorway {

/// Runs `action` and gives what it threw, as an `Error`. For the places where protocol code meets the
/// engine, which no exception may cross.
template <typename Action>
Failure attempt(Action&& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Overloaded("out of memory");
  } catch (const std::exception& error) {
    return PeerLost(error.what());
  }
}

}  // namespace tensorway
