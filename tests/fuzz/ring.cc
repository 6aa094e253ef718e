// Shared memory of any size and seals, in which the peer writes anything at any time. Each end must move
// exactly the bytes of its own position, or fail.

#include "shm/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <optional>

#include "fuzz/target.h"
#include "tensorway/backend/attempt.h"

namespace tensorway::fuzz {
namespace {

using transports::RingEnd;
using transports::RingRole;
using transports::Segment;

enum RingAction : std::uint8_t {
  kScribble,
  kAdvanceWritten,
  kAdvanceRead,
  kRead,
  kWrite,
  kSleep,
  kRingActions
};

constexpr std::size_t kControlBytes = 4096;

std::byte pattern(std::uint64_t position) { return static_cast<std::byte>(position % 251); }

/// Moves two pieces, and holds the bytes against the ring's. False after an error, which ends a connection.
template <RingRole Role>
bool move_and_check(RingEnd<Role>& end, std::span<const std::byte> ring, std::uint64_t& position,
                    std::uint64_t numbers) {
  std::vector<std::byte> first(numbers & 0xffffU, pattern(position));
  std::vector<std::byte> second(numbers >> 16U & 0xffU, pattern(position + 1));
  const bool ready = end.ready();
  std::size_t moved = 0;
  if (attempt(ErrorKind::kInvalidArgument, [&] {
        moved = end.move(std::array{iovec{first.data(), first.size()}, iovec{second.data(), second.size()}},
                         [] {});
      }))
    return false;
  check(moved <= first.size() + second.size(), "no more is moved than was asked");
  check(!ready || moved > 0 || first.empty(), "a ring that is ready moves something");
  first.insert(first.end(), second.begin(), second.end());
  // A writer may have lapped itself, if the peer claims to have read ahead.
  for (std::size_t done = moved - std::min(moved, ring.size()); done < moved;) {
    const std::size_t offset = (position + done) % ring.size();
    const std::size_t size = std::min(moved - done, ring.size() - offset);
    check(std::memcmp(&first[done], &ring[offset], size) == 0, "bytes come from, or go to, their own place");
    done += size;
  }
  position += moved;
  return true;
}

bool run_ring(std::string_view input) {
  const auto size = take<std::uint32_t>(input);
  const auto seals = take<std::uint8_t>(input);
  const Fd memory = Fd::open([] { return memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  check(memory && ftruncate(memory.get(), size) == 0, "there is memory to share");
  fcntl(memory.get(), F_ADD_SEALS, seals);
  std::optional<Segment> segment;
  if (attempt(ErrorKind::kInvalidArgument, [&] { segment.emplace(memory); })) return false;
  check(ftruncate(memory.get(), 0) != 0, "memory that was accepted cannot shrink");
  const std::span<std::byte> incoming = segment->bytes(0);
  check(kControlBytes + 2 * incoming.size() == size, "the rings lie inside the memory");
  for (std::size_t i = 0; i < std::min<std::size_t>(incoming.size(), 300); ++i) incoming[i] = pattern(i);

  RingEnd<RingRole::kReader> reader(*segment, 0);
  RingEnd<RingRole::kWriter> writer(*segment, 1);
  std::uint64_t read = 0;
  std::uint64_t written = 0;
  while (!input.empty()) {
    const auto choice = take<std::uint8_t>(input);
    const auto number = take<std::uint64_t>(input);
    const int action = choice % kRingActions;
    if (action == kScribble)
      std::memcpy(reinterpret_cast<char*>(&segment->control(0)) + 128 * (choice / kRingActions % 8), &number,
                  sizeof number);
    if (action == kAdvanceWritten) segment->control(0).written += number;
    if (action == kAdvanceRead) segment->control(1).read += number;
    if (action == kRead && !move_and_check(reader, incoming, read, number)) break;
    if (action == kWrite && !move_and_check(writer, segment->bytes(1), written, number)) break;
    if (action == kSleep) number % 2 == 0 ? reader.announce_sleep() : reader.announce_polling();
  }
  return read > 0 && written > 0;
}

std::vector<std::string> ring_seeds() {
  std::vector<std::string> seeds;
  for (const std::uint32_t ring : {1, 256, 64 << 10}) {
    seeds.push_back(u32(kControlBytes + 2 * ring) + u8(F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) +
                    u8(kAdvanceWritten) + u64(ring) + u8(kRead) + u64(0x07'c000) + u8(kSleep) + u64(0) +
                    u8(kWrite) + u64(0x09'ffff) + u8(kAdvanceRead) + u64(ring) +
                    u8(kScribble + 6 * kRingActions) + u64(1) + u8(kWrite) + u64(200));
  }
  return seeds;
}

const Registration kRing("ring", {ring_seeds, run_ring, 2000});

}  // namespace
}  // namespace tensorway::fuzz
