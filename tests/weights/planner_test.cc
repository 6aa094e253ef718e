// Properties of the planner, over seeded random shardings whose boxes may overlap and leave holes.

#include "tensorway/weights/planner.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "tensorway/weights/codec.h"
#include "weights/arrays.h"

namespace tensorway::weights {
namespace {

/// The index in the whole tensor of each element of a box, in row-major order.
std::vector<std::int32_t> indices_of(const Box& box, const Dims& whole) {
  std::vector<std::int32_t> indices{0};
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    std::vector<std::int32_t> longer;
    for (const std::int32_t outer : indices) {
      for (std::int64_t index = 0; index < box.shape[dim]; ++index)
        longer.push_back(outer * whole[dim] + box.offset[dim] + index);
    }
    indices = std::move(longer);
  }
  return indices;
}

Box random_box(const Dims& whole, std::mt19937& random) {
  Box box{Dims(whole.size()), whole};
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    if (random() % 2 == 0) continue;
    box.offset[dim] = random() % 2 == 0 ? 0 : random() % whole[dim];
    box.shape[dim] =
        random() % 2 == 0 ? whole[dim] - box.offset[dim] : random() % (whole[dim] - box.offset[dim] + 1);
  }
  return box;
}

/// Ranks that each hold one box of the tensor "w", whose elements are their own indices plus 1.
struct Trainer {
  Trainer(const Dims& whole, const std::vector<Box>& boxes) : held(element_count(whole)) {
    std::vector<Catalog> catalogs;
    for (const Box& box : boxes) {
      const std::vector sources{int_array("other", {3}, {{0}, {3}}), int_array("w", whole, box)};
      std::int32_t* element = ints_of(sources[1]).data();
      for (const std::int32_t index : indices_of(box, whole)) {
        *element++ = index + 1;
        held[index] = true;
      }
      Catalog& own = catalogs.emplace_back(catalog_of(sources));
      own.ranks[0].host = "host" + std::to_string(snapshots.size());
      std::byte* snapshot = snapshots.emplace_back(own.ranks[0].snapshot_bytes).data();
      for (const Chunk& chunk : plan_snapshot(own, sources))
        copy_from_arrays(chunk, Form::kSnapshot, snapshot, sources, {});
    }
    catalog = parse_catalog(std::as_bytes(std::span<const char>(encode(merge_catalogs(catalogs)))));
  }

  /// Moves the bytes as a rank and a subscriber would, and returns how many there were.
  std::size_t fill(const std::vector<Array>& targets) const {
    std::size_t bytes = 0;
    const std::vector<Selection> plan = plan_fetch(catalog, targets, "elsewhere");
    for (std::size_t rank = 0; rank < plan.size(); ++rank) {
      const Selection received = parse_selection(std::as_bytes(std::span<const char>(encode(plan[rank]))),
                                                 std::ssize(snapshots[rank]));
      for (std::size_t index = 0; index < received.size(); ++index) {
        std::vector<std::byte> packed(received[index].packed_bytes());
        pack_from_snapshot(received[index], snapshots[rank].data(), packed.data(), {});
        if (received[index].is_packed_in_snapshot()) {
          EXPECT_EQ(
              std::memcmp(packed.data(), &snapshots[rank][received[index].slices[0].position], packed.size()),
              0);
        }
        copy_to_arrays(plan[rank][index], Form::kPacked, packed.data(), targets, {});
        bytes += packed.size();
      }
    }
    return bytes;
  }

  std::vector<bool> held;
  std::vector<std::vector<std::byte>> snapshots;
  Catalog catalog;
};

/// Each element arrives exactly once, or the plan is refused exactly if one is held by nobody.
bool check_fetch(const Trainer& trainer, const Dims& whole, const Box& wanted) {
  const std::vector targets{int_array("w", whole, wanted)};
  std::vector<std::int32_t> expected = indices_of(wanted, whole);
  if (!std::ranges::all_of(expected, [&](std::int32_t index) { return trainer.held[index]; })) {
    EXPECT_THAT([&] { trainer.fill(targets); }, testing::ThrowsMessage<InvalidArgument>(
                                                    testing::HasSubstr("holds the part of tensor \"w\"")));
    return false;
  }
  for (std::int32_t& index : expected) ++index;
  EXPECT_EQ(trainer.fill(targets), 4 * expected.size());
  EXPECT_TRUE(std::ranges::equal(ints_of(targets[0]), expected));
  return true;
}

TEST(WeightsPlanner, FillsEachElementOnceOrNamesTheHole) {
  constexpr int kSeeds = 2000;
  int covered = 0;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Dims whole(random() % 5);
    for (std::int64_t& length : whole) length = 1 + random() % 5;
    std::vector<Box> boxes(1 + random() % 8);
    for (Box& box : boxes) box = random_box(whole, random);
    covered += check_fetch(Trainer(whole, boxes), whole, random_box(whole, random)) ? 1 : 0;
  }
  EXPECT_TRUE(covered > kSeeds / 2 && covered < kSeeds * 19 / 20) << covered;
}

TEST(WeightsPlanner, CutsAnyDimensionIntoChunks) {
  for (const Dims& whole : {Dims{600'001}, Dims{2, 300'007}, Dims{3, 301, 1001}, Dims{2, 2, 270'001}}) {
    Box first{Dims(whole.size()), whole};
    first.shape.back() = 3;
    Box second{Dims(whole.size()), whole};
    second.offset.back() = 3;
    second.shape.back() -= 3;
    Box wanted{Dims(whole.size()), whole};
    --wanted.shape.back();
    EXPECT_TRUE(check_fetch(Trainer(whole, {first, second}), whole, wanted));
  }
}

TEST(WeightsPlanner, GivesEqualSelectionsWhateverTheOrderAndStridesOfTheTargets) {
  const Box all{{0, 0}, {4, 6}};
  const Trainer trainer({4, 6}, {all, all});
  std::vector targets{int_array("w", {4, 6}, all), int_array("other", {3}, {{0}, {3}})};
  const std::string first = encode(plan_fetch(trainer.catalog, targets, "a"));
  targets[0].strides = {4, 16};
  std::swap(targets[0], targets[1]);
  EXPECT_EQ(encode(plan_fetch(trainer.catalog, targets, "b")), first);
}

TEST(WeightsPlanner, PrefersAReplicaOnTheSameHost) {
  const Dims whole{kMaxLowestRankBytes / 4 + 1};
  const Box all{{0}, whole};
  const std::vector targets{int_array("w", whole, all)};
  const std::vector<Selection> plan = plan_fetch(Trainer(whole, {all, all, all}).catalog, targets, "host1");
  EXPECT_TRUE(plan[0].empty() && !plan[1].empty() && plan[2].empty());
}

}  // namespace
}  // namespace tensorway::weights
