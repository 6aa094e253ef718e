#pragma once

#include <optional>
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

  /// Without the lock. Gives nothing if a piece cannot be exported.
  static std::optional<Offer> of(DeviceDriver& driver, const channels::Chunk& chunk) {
    Offer offer;
    for (const Range& piece : chunk) {
      const std::uint64_t address = address_of(piece.data);
      const auto holds_piece = [&](const Exported& allocation) {
        return allocation.holds(address, piece.size);
      };
      const auto index = static_cast<std::size_t>(std::ranges::find_if(offer.allocations, holds_piece) -
                                                  offer.allocations.begin());
      if (index == offer.allocations.size()) {
        const std::optional<Exported> exported = export_around(driver, piece.device, piece.data);
        if (!exported || !holds_piece(*exported)) return std::nullopt;
        offer.allocations.push_back(*exported);
      }
      offer.places.push_back({index, address});
    }
    return offer;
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

  /// `mappings` are those of `allocations`. Throws `InvalidMessage`.
  [[nodiscard]] std::vector<DeviceCopy> copies_into(const channels::Chunk& chunk,
                                                    const std::vector<Mapping>& mappings) const {
    if (places.size() != chunk.size())
      throw InvalidMessage("the sender's offer does not match its descriptor");
    std::vector<DeviceCopy> copies;
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      const auto [index, address] = places[i];
      if (index >= allocations.size() || !allocations[index].holds(address, chunk[i].size))
        throw InvalidMessage("the sender offers memory outside its allocation");
      copies.push_back(
          {chunk[i].data, mappings[index].get() + (address - allocations[index].base), chunk[i].size});
    }
    return copies;
  }

  std::vector<Exported> allocations;
  std::vector<Place> places;
};

}  // namespace tensorway::cuda
