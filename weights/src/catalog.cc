#include "tensorway/weights/catalog.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "tensorway/weights/codec.h"

namespace tensorway::weights {

Catalog catalog_of(std::span<const Array> sources) {
  constexpr std::int64_t kCacheLine = 64;
  Catalog own{{Rank{}}, {}};
  std::int64_t& end = own.ranks[0].snapshot_bytes;
  std::map<ViewKey, std::int64_t> positions;
  for (const Array& source : sources) {
    Tensor& tensor = own.tensors.emplace_back(Tensor{source.tensor, {}});
    if (source.box.empty()) continue;
    const std::int64_t bytes = element_count(source.box.shape) * source.tensor.type.width;
    // Large shards start on a cache line, and small ones leave no gaps.
    const std::int64_t start =
        bytes >= 16 * kCacheLine ? (end + kCacheLine - 1) / kCacheLine * kCacheLine : end;
    const auto [place, is_new] = positions.emplace(view_key(source), start);
    if (is_new) end = start + bytes;
    if (end > kMaxBytes) throw InvalidArgument("one rank may publish at most 64 TiB");
    tensor.shards.push_back({0, place->second, source.box});
  }
  return own;
}

Catalog merge_catalogs(std::span<const Catalog> by_rank) {
  Catalog merged;
  // By name: the index of the tensor, and the first rank that has it.
  std::unordered_map<std::string_view, std::pair<std::size_t, std::uint32_t>> known;
  for (std::uint32_t rank = 0; rank < by_rank.size(); ++rank) {
    merged.ranks.push_back(by_rank[rank].ranks.at(0));
    for (const Tensor& tensor : by_rank[rank].tensors) {
      const auto [place, is_new] = known.try_emplace(tensor.spec.name, merged.tensors.size(), rank);
      if (is_new) merged.tensors.push_back({tensor.spec, {}});
      Tensor& whole = merged.tensors[place->second.first];
      if (whole.spec != tensor.spec) {
        throw InvalidArgument("the trainer's ranks disagree on " + label(tensor.spec) + ": it is " +
                              describe(whole.spec) + " on rank " + std::to_string(place->second.second) +
                              ", and " + describe(tensor.spec) + " on rank " + std::to_string(rank));
      }
      for (const Shard& shard : tensor.shards) whole.shards.push_back({rank, shard.position, shard.box});
    }
  }
  for (Tensor& tensor : merged.tensors)
    std::ranges::sort(tensor.shards, {}, [](const Shard& shard) { return std::tie(shard.box, shard.rank); });
  return merged;
}

Catalog parse_catalog(Bytes bytes) {
  auto catalog = decode<Catalog>(bytes);
  for (const Rank& rank : catalog.ranks) {
    if (rank.snapshot_bytes < 0 || rank.snapshot_bytes > kMaxBytes)
      throw InvalidMessage("a catalog has a snapshot of an impossible size");
  }
  for (const Tensor& tensor : catalog.tensors) {
    const auto fits = [&](const Shard& shard) {
      return shard.rank < catalog.ranks.size() && shard.box.fits(tensor.spec.shape) && !shard.box.empty() &&
             shard.position >= 0 &&
             shard.position <= catalog.ranks[shard.rank].snapshot_bytes -
                                   element_count(shard.box.shape) * tensor.spec.type.width;
    };
    if (!tensor.spec.valid() || !std::ranges::all_of(tensor.shards, fits))
      throw InvalidMessage("a catalog describes " + label(tensor.spec) + " in an impossible way");
  }
  return catalog;
}

}  // namespace tensorway::weights
