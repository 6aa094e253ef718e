#pragma once

#include "tensorway/backend/wire.h"
#include "tensorway/weights/array.h"

// Who holds which box of which tensor. It stays the same for a whole run of the trainer.

namespace tensorway::weights {

/// A box that a rank holds, in row-major order, from byte `position` of each of its snapshots.
struct Shard {
  std::uint32_t rank = 0;
  std::int64_t position = 0;
  Box box;

  auto operator<=>(const Shard&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
  static auto fields(auto& self) { return std::tie(self.rank, self.position, self.box); }
};

struct Tensor {
  TensorSpec spec;
  /// None is empty. Replicas of one box are next to each other.
  std::vector<Shard> shards;

  bool operator==(const Tensor&) const = default;
  static auto fields(auto& self) { return std::tie(self.spec, self.shards); }
};

struct Rank {
  /// Random, so that another process at the same URL is not taken for this one.
  std::uint64_t id = 0;
  std::string url;
  /// Equal for processes on one host.
  std::string host;
  std::int64_t snapshot_bytes = 0;

  static auto fields(auto& self) { return std::tie(self.id, self.url, self.host, self.snapshot_bytes); }
};

struct Catalog {
  std::vector<Rank> ranks;
  std::vector<Tensor> tensors;

  static auto fields(auto& self) { return std::tie(self.ranks, self.tensors); }
};

/// The catalog of one rank alone, with a tensor for each source, in their order. Sources that are the same
/// view share their place in the snapshot. The caller fills in the rank's identity.
Catalog catalog_of(std::span<const Array> sources);

/// Joins the ranks' own catalogs. Throws `InvalidArgument` if they disagree on a tensor's type or shape.
Catalog merge_catalogs(std::span<const Catalog> by_rank);

/// Throws `InvalidMessage` unless every shard fits its tensor and its rank's snapshot.
Catalog parse_catalog(Bytes bytes);

}  // namespace tensorway::weights
