#include "tensorway/conformance/payload.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "mirror.h"
#include "random.h"

namespace tensorway::conformance {
namespace {

constexpr std::size_t kGuardBytes = 64;
constexpr int kBlank = 0xFE;
constexpr int kScribble = 0xFF;

// Contents are a window on a repeating table, so that filling and checking run at the speed of memcpy even
// under a sanitizer. The period is prime: bytes that are misplaced by whole chunks or rings do not match.
constexpr std::size_t kPeriod = 262'139;

using Table = std::vector<std::byte>;

const Table& pattern_table() {
  static const Table table = [] {
    Table bytes(kPeriod);
    Random random(kPeriod);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.below(kBlank));
    return bytes;
  }();
  return table;
}

std::uint64_t buffer_key(std::uint64_t key, std::size_t index) { return key % kPeriod + index * 7919; }

/// Calls `visit(offset, expected)` for consecutive stretches of `size` bytes of the endless `table`.
template <typename Visit>
void walk(const Table& table, std::uint64_t start, std::size_t size, Visit visit) {
  for (std::size_t offset = 0; offset < size;) {
    const std::size_t from = (start % table.size() + offset) % table.size();
    const std::size_t count = std::min(size - offset, table.size() - from);
    visit(offset, std::span(table).subspan(from, count));
    offset += count;
  }
}

/// What the wrong bytes from `at` on suggest, where the endless `table` has `start + at`.
std::string_view symptom(std::span<const std::byte> actual, std::size_t at, const Table& table,
                         std::uint64_t start) {
  constexpr std::size_t kSample = 16;
  const auto sample = actual.subspan(at, std::min(kSample, actual.size() - at));
  const auto all_are = [&](int value) {
    return std::ranges::all_of(sample, [&](std::byte byte) { return std::to_integer<int>(byte) == value; });
  };
  if (all_are(kBlank)) return " (never written)";
  if (all_are(kScribble)) return " (read after its release)";
  if (sample.size() < kSample) return "";
  if (all_are(0)) return " (zeros, as in memory that is read after its release)";
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < kSample; ++i)
    wrong += sample[i] != table[(start % table.size() + at + i) % table.size()] ? 1 : 0;
  if (wrong == 1) return " (a flipped byte)";
  const bool known = std::search(table.begin(), table.end(), sample.begin(), sample.end()) != table.end();
  return known ? " (reordered: these bytes belong elsewhere)" : "";
}

/// Faulting hundreds of MiB in by small pages would take longer than moving them.
void ask_for_huge_pages(std::byte* memory, std::size_t size) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  void* start = memory;
  if (std::align(kHugePage, kHugePage, start, size) != nullptr)
    madvise(start, size / kHugePage * kHugePage, MADV_HUGEPAGE);
}

std::string compare(std::span<const std::byte> actual, const Table& table, std::uint64_t start) {
  std::string result;
  walk(table, start, actual.size(), [&](std::size_t offset, std::span<const std::byte> expected) {
    if (!result.empty() || std::memcmp(&actual[offset], expected.data(), expected.size()) == 0) return;
    const auto [want, got] = std::ranges::mismatch(expected, actual.subspan(offset));
    if (want == expected.end()) {
      result = "bytes changed while they were being checked";
      return;
    }
    const int value = std::to_integer<int>(*got);
    result = "byte " + std::to_string(got - actual.begin()) + " of " + std::to_string(actual.size()) +
             " is " + std::to_string(value) + ", not " + std::to_string(std::to_integer<int>(*want));
    result += symptom(actual, got - actual.begin(), table, start);
  });
  return result;
}

}  // namespace

void write_pattern(std::span<std::byte> target, std::uint64_t key) {
  walk(pattern_table(), key, target.size(), [&](std::size_t offset, std::span<const std::byte> bytes) {
    std::memcpy(&target[offset], bytes.data(), bytes.size());
  });
}

Payload::Payload(const std::vector<std::size_t>& sizes, std::uint64_t placement, Layout layout, Home home) {
  Random random(placement);
  std::vector<std::size_t> offsets;
  for (const std::size_t size : sizes) {
    if (layout == Layout::kScattered || offsets.empty()) arena_size_ += kGuardBytes + random.below(64);
    offsets.push_back(arena_size_);
    arena_size_ += size;
  }
  arena_size_ += kGuardBytes;

  if (home.device.is_cpu()) {
    arena_.reset(new std::byte[arena_size_], [size = arena_size_](std::byte* memory) {
      explicit_bzero(memory, size);
      delete[] memory;
    });
    ask_for_huge_pages(arena_.get(), arena_size_);
  } else {
    mirror_ = std::make_shared<Mirror>(*home.driver, home.device, arena_size_);
    arena_ = {mirror_, mirror_->on_host()};
  }
  std::memset(arena_.get(), kBlank, arena_size_);
  if (mirror_) mirror_->upload();

  std::byte* const start = mirror_ ? mirror_->on_device().bytes().data() : arena_.get();
  const Stream stream = mirror_ ? mirror_->on_device().stream : Stream();
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    views_.emplace_back(arena_.get() + offsets[i], sizes[i]);
    buffers_.push_back({start + offsets[i], sizes[i], arena_, home.device, stream, home.target});
  }
}

Stall Payload::stall() const {
  if (!mirror_) return nullptr;
  mirror_->await_upload();
  return conformance::stall(mirror_->driver(), mirror_->on_device().device, mirror_->on_device().stream);
}

void Payload::fill(std::uint64_t key) const {
  if (mirror_) mirror_->await_upload();
  for (std::size_t i = 0; i < views_.size(); ++i) write_pattern(views_[i], buffer_key(key, i));
  if (mirror_) mirror_->upload();
}

void Payload::scribble() const {
  if (mirror_) mirror_->await_upload();
  for (const std::span<std::byte> view : views_) std::memset(view.data(), kScribble, view.size());
  if (mirror_) mirror_->upload();
}

std::string Payload::differences(std::uint64_t key) const {
  if (mirror_) mirror_->download();
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    const std::string found = compare(views_[i], pattern_table(), buffer_key(key, i));
    if (!found.empty()) return "buffer " + std::to_string(i) + ": " + found;
  }
  return damaged_guard();
}

std::string Payload::differences_from_scribble() const {
  static const Table scribbled(4096, std::byte{kScribble});
  if (mirror_) mirror_->download();
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    const std::string found = compare(views_[i], scribbled, 0);
    if (!found.empty()) return "buffer " + std::to_string(i) + ": " + found;
  }
  return damaged_guard();
}

std::string Payload::damaged_guard() const {
  static const Table blank(2 * kGuardBytes, std::byte{kBlank});
  const std::byte* from = arena_.get();
  for (std::size_t i = 0; i <= buffers_.size(); ++i) {
    const bool last = i == buffers_.size();
    const std::byte* to = last ? arena_.get() + arena_size_ : views_[i].data();
    const std::string found = compare({from, to}, blank, 0);
    if (!found.empty())
      return (last ? "last guard: " : "guard before buffer " + std::to_string(i) + ": ") + found;
    if (!last) from = to + buffers_[i].size;
  }
  return {};
}

}  // namespace tensorway::conformance
