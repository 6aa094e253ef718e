// Whatever the shape of a message, the same bytes arrive, and no others are touched.

#include <climits>

#include "cases.h"

namespace tensorway::conformance {
namespace {

std::vector<Plan> one_buffer_each(const std::vector<std::size_t>& sizes) {
  std::vector<Plan> plans;
  plans.reserve(sizes.size());
  for (const std::size_t size : sizes) plans.push_back({plans.size(), {size}});
  return plans;
}

std::vector<Plan> small_sizes(const Side& /*side*/) {
  std::vector<std::size_t> sizes;
  for (std::size_t size = 0; size <= 130; ++size) sizes.push_back(size);
  for (std::size_t edge = 256; edge <= 64 * kKiB; edge *= 2)
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  return one_buffer_each(sizes);
}

/// Where a buffer leaves the control frame, and where rings, copy steps and huge pages end.
std::vector<Plan> boundary_sizes(const Side& /*side*/) {
  std::vector<std::size_t> sizes;
  for (const std::size_t edge :
       {kMaxInlineBytes, 128 * kKiB, 256 * kKiB, 512 * kKiB, kMiB, 2 * kMiB, 4 * kMiB}) {
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  }
  return one_buffer_each(sizes);
}

std::vector<Plan> large_sizes(const Side& side) {
  const std::size_t most = side.options().max_bytes;
  return one_buffer_each({most / 3 | 1, most});
}

/// Enough odd lengths in a row to wrap every ring at many different offsets.
std::vector<Plan> odd_lengths(const Side& side) {
  Random random = side.random();
  std::vector<std::size_t> sizes(120);
  for (std::size_t& size : sizes) size = random.below(3 * kMaxInlineBytes) | 1;
  return one_buffer_each(sizes);
}

/// The inline limit is for a whole message, so it can fall between any two buffers.
std::vector<Plan> split_messages(const Side& /*side*/) {
  constexpr std::size_t kHalf = kMaxInlineBytes / 2;
  return {{0, {kHalf, kHalf}},
          {1, {kHalf, kHalf + 1}},
          {2, {kHalf, kHalf, 1}},
          {3, {1, kMaxInlineBytes}},
          {4, {kMiB + 1, 3}},
          {5, {3, kMiB + 1, 5, 300 * kKiB, 7}},
          {6, {3, kMiB + 1, 5, 300 * kKiB, 7}, kNoLane, Layout::kPacked}};
}

std::vector<Plan> many_buffers(const Side& side) {
  Random random = side.random();
  std::vector<std::size_t> mixed(5000);
  for (std::size_t& size : mixed) size = random.size(13);
  std::vector<Plan> plans{{0, mixed}, {1, mixed, kNoLane, Layout::kPacked}};
  for (const std::size_t count : {IOV_MAX - 1, IOV_MAX, IOV_MAX + 1, 3 * IOV_MAX}) {
    std::vector<std::size_t> sizes(count, 7);
    plans.push_back({plans.size(), sizes});
    // Behind a buffer that fills the frame, the same count has to go through the channel.
    sizes.insert(sizes.begin(), kMaxInlineBytes);
    plans.push_back({plans.size(), sizes});
  }
  return plans;
}

std::vector<Plan> empty_buffers(const Side& /*side*/) {
  std::vector<std::size_t> long_gap(2 * std::size_t{IOV_MAX}, 0);
  long_gap.front() = long_gap.back() = 200 * kKiB;
  return {{.id = 0, .metadata_bytes = 0},
          {1, {}},
          {2, {0}},
          {3, {0, 0, 0}},
          {4, {0, 9, 0}},
          {5, {0, kMiB, 0, 0, kMiB, 0}},
          {6, {kMaxInlineBytes, 0}},
          {7, long_gap}};
}

std::vector<Plan> largest_metadata(const Side& /*side*/) {
  std::vector<Plan> plans;
  for (const std::size_t bytes : {std::size_t{1}, kMaxMetadataBytes - 1, kMaxMetadataBytes}) {
    plans.push_back({.id = plans.size(), .metadata_bytes = bytes});
    plans.push_back({.id = plans.size(), .sizes = {kMaxInlineBytes, kMiB}, .metadata_bytes = bytes});
  }
  return plans;
}

/// Its descriptor alone is larger than a control connection's ring.
std::vector<Plan> most_buffers(const Side& side) {
  // A device takes microseconds for each.
  const std::size_t count = side.only_cpus() ? kMaxBuffers : kMaxBuffers / 32;
  return {{0, std::vector<std::size_t>(count, 1), kNoLane, Layout::kPacked, kMaxMetadataBytes}};
}

template <bool Sends>
void route(Side& side) {
  const auto cross = [&](const Plan& plan) { Sends ? side.send(plan) : side.receive(plan); };
  const auto carried = [&](std::string_view only) {
    std::uint64_t bytes = 0;
    for (const ChannelUse& use : side.pipe().info().channels) {
      if (only.empty() || use.name == only) bytes += Sends ? use.bytes_sent : use.bytes_received;
    }
    return bytes;
  };

  if (side.only_cpus()) {
    cross({0, {kMaxInlineBytes}});
    require(carried("") == 0, "a buffer that fits into the control frame went through a channel");
    side.barrier();
  }

  constexpr std::size_t kSize = 3 * kMiB + 1;
  cross({1, {kSize}});
  const std::string& channel = side.options().channel;
  // One for devices may pass the bytes on to another.
  require((channel.empty() ? carried("") >= kSize : carried(channel) == kSize) &&
              carried("") <= (side.only_cpus() ? 1 : 2) * kSize,
          "of " + std::to_string(kSize) + " bytes, channel \"" + channel + "\" carried " +
              std::to_string(carried(channel)) + " and all channels together " + std::to_string(carried("")));
}

}  // namespace

std::vector<Case> content_cases() {
  return {{"route", route<true>, route<false>},         one_by_one<small_sizes>("small_sizes"),
          one_by_one<boundary_sizes>("boundary_sizes"), one_by_one<large_sizes>("large_sizes"),
          one_by_one<odd_lengths>("odd_lengths"),       one_by_one<split_messages>("split_messages"),
          one_by_one<many_buffers>("many_buffers"),     one_by_one<most_buffers>("most_buffers"),
          one_by_one<empty_buffers>("empty_buffers"),   one_by_one<largest_metadata>("largest_metadata")};
}

}  // namespace tensorway::conformance
