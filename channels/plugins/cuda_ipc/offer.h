#pragma once

#include <vector>

#include "common/chunks.h"
#include "sharing.h"

namespace tensorway::cuda {

/// Where the pieces of one chunk lie in the sender's memory. A plain value.
struct Offer {
  struct Place {
    std::uint64_t allocation;
    std::uint64_t address;
  };

  /// Adds the next piece, which lies in `allocation`.
  void add(const Exported& allocation, const void* piece) {
    const auto same = [&](const Exported& other) {
      return other.loan == allocation.loan && other.base == allocation.base;
    };
    const auto index =
        static_cast<std::size_t>(std::ranges::find_if(allocations, same) - allocations.begin());
    if (index == allocations.size()) allocations.push_back(allocation);
    places.push_back({index, address_of(piece)});
  }

  void write(WireWriter& message) const {
    message.put(allocations.size()).append(std::as_bytes(std::span(allocations)));
    message.append(std::as_bytes(std::span(places)));
  }

  /// Takes the rest of the message.
  static Offer read(WireReader& message) {
    Offer offer;
    for (auto count = message.get<std::size_t>(); count > 0; --count)
      offer.allocations.push_back(message.get<Exported>());
    while (!message.rest().empty()) offer.places.push_back(message.get<Place>());
    return offer;
  }

  /// `mappings` are where `allocations` start here. Throws `InvalidMessage`.
  [[nodiscard]] std::vector<DeviceCopy> copies_into(const channels::Chunk& chunk,
                                                    const std::vector<std::byte*>& mappings) const {
    if (places.size() != chunk.size())
      throw InvalidMessage("the sender's offer does not match its descriptor");
    std::vector<DeviceCopy> copies;
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      const auto [index, address] = places[i];
      if (index >= allocations.size() || !allocations[index].holds(address, chunk[i].size))
        throw InvalidMessage("the sender offers memory outside its allocation");
      copies.push_back({chunk[i].data, mappings[index] + (address - allocations[index].base), chunk[i].size});
    }
    return copies;
  }

  std::vector<Exported> allocations;
  std::vector<Place> places;
};

}  // namespace tensorway::cuda
