#pragma once

#include "tensorway/backend/wire.h"

namespace tensorway::mesh {

/// Writes the number of items, and then the items.
template <typename Items>
void put_all(WireWriter& out, const Items& items) {
  out.put(static_cast<std::uint32_t>(items.size()))
      .append(std::as_bytes(std::span(items.data(), items.size())));
}

template <typename Items>
Items get_all(WireReader& in) {
  Items items;
  for (auto left = in.get<std::uint32_t>(); left > 0; --left)
    items.push_back(in.get<typename Items::value_type>());
  return items;
}

}  // namespace tensorway::mesh
