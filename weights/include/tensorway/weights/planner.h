#pragma once

#include "tensorway/weights/catalog.h"
#include "tensorway/weights/chunk.h"

// Works out which bytes go where. It does no I/O and touches no array's memory.

namespace tensorway::weights {

/// A replicated box of up to this size is always read from its lowest rank. Statistics such as BatchNorm's
/// differ between data-parallel ranks, and all subscribers must get the same ones.
inline constexpr std::int64_t kMaxLowestRankBytes = std::int64_t{256} << 10;

/// For each rank, what a subscriber on `host` takes from it, so that each element of `targets` is written
/// once. Of larger replicas it takes one on `host` if there is one, and else the one that has least to send
/// so far. The result depends on no address, so subscribers that want the same get equal selections.
///
/// Throws `InvalidArgument`, naming the tensor, for a missing name, another shape, a type that cannot be
/// cast, a box that nobody holds, and targets that are tied while their sources are not.
std::vector<Selection> plan_fetch(const Catalog& catalog, std::span<const Array> targets,
                                  std::string_view host);

/// The copies that fill a snapshot from `sources`. `own` is their `catalog_of`.
Selection plan_snapshot(const Catalog& own, std::span<const Array> sources);

}  // namespace tensorway::weights
