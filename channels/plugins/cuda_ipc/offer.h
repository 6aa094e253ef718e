#pragma once

#include <vector>

#include "common/chunks.h"
#include "sharing.h"

namespace tensorway::cuda {

/// Where the pieces of one chunk lie in the sender's memory.
struct Offer {
  struct Place {
    std::uint64_t allocation;
    std::uint64_t address;
  };

  /// Adds the next piece, which lies in `allocation`.
  void add(const Exported& allocation, const void* piece) {
    const auto same = [&](const Exported& other) {
      return other.lease == allocation.lease && other.base == allocation.base;
    };
    const auto index =
        static_cast<std::size_t>(std::ranges::find_if(allocations, same) - allocations.begin());
    if (index == allocations.size()) allocations.push_back(allocation);
    places.push_back({index, address_of(piece)});
  }

  WireWriter& write(WireWriter& message) const {
    message.put(chunk).put(chunk_bytes).put(allocations.size()).append(std::as_bytes(std::span(allocations)));
    return message.append(std::as_bytes(std::span(places)));
  }

  /// Takes the rest of the message.
  static Offer read(WireReader& message) {
    Offer offer{message.get<std::size_t>(), message.get<std::size_t>()};
    for (auto count = message.get<std::size_t>(); count > 0; --count)
      offer.allocations.push_back(message.get<Exported>());
    while (!message.rest().empty()) offer.places.push_back(message.get<Place>());
    return offer;
  }

  // These three are the receiver's, and throw `InvalidMessage`. Only `map` blocks.

  [[nodiscard]] bool mapped(Device device) const {
    for (std::size_t i = 0; i < imports.size(); ++i) {
      if (imports[i]->find(device, allocations[i]) == nullptr) return false;
    }
    return true;
  }

  void map(DeviceDriver& driver, Device device) const {
    for (std::size_t i = 0; i < imports.size(); ++i) imports[i]->open(driver, device, allocations[i]);
  }

  [[nodiscard]] std::vector<DeviceCopy> copies_into(const channels::Chunk& pieces, Device device) const {
    if (places.size() != pieces.size())
      throw InvalidMessage("the sender's offer does not match its descriptor");
    std::vector<DeviceCopy> copies;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const auto [index, address] = places[i];
      if (index >= allocations.size() || !allocations[index].holds(address, pieces[i].iov_len))
        throw InvalidMessage("the sender offers memory outside its allocation");
      const std::byte* mapping = imports[index]->find(device, allocations[index]);
      copies.push_back(
          {pieces[i].iov_base, mapping + (address - allocations[index].base), pieces[i].iov_len});
    }
    return copies;
  }

  /// The chunk's index, and the size that the transfer was cut to.
  std::size_t chunk = 0;
  std::size_t chunk_bytes = 0;
  std::vector<Exported> allocations{};
  std::vector<Place> places{};
  /// At the receiver, one for each allocation. They keep the mappings open.
  std::vector<std::shared_ptr<Import>> imports{};
};

}  // namespace tensorway::cuda
