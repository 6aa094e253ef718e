#pragma once

#include <optional>

#include "tensorway/backend/wire.h"

// A delta lists the 16-bit words in which two byte strings of one even size differ. It compares bits, so it
// is exact for every type, NaNs and signed zeros included. Each entry is two 16-bit numbers: how many words
// to skip, and the new value of the next one.

namespace tensorway::weights {

/// Writes the delta from `base` to `next`, and returns its size. Returns nothing if it does not fit `delta`,
/// and gives up early if the start of the data shows that it is unlikely to.
std::optional<std::size_t> encode_delta(Bytes base, Bytes next, std::span<std::byte> delta);

/// Turns the base in `data` into the next version. Throws `InvalidMessage` if the delta is malformed.
void apply_delta(Bytes delta, std::span<std::byte> data);

}  // namespace tensorway::weights
