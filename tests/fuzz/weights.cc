// What publishers and subscribers parse: messages, catalogs, selections and deltas. Whatever is accepted is
// then used, on memory of exactly the stated size. The only errors are `InvalidMessage` and
// `InvalidArgument`.

#include "fuzz/target.h"
#include "tensorway/weights/delta.h"
#include "tensorway/weights/messages.h"
#include "tensorway/weights/planner.h"
#include "weights/arrays.h"

namespace tensorway::fuzz {
namespace {

using namespace weights;

enum Parser : std::uint8_t { kMessage, kCatalog, kSelection, kDelta, kParsers };

constexpr std::int64_t kSnapshotBytes = 256;

std::vector<Array> some_arrays() {
  std::vector arrays{int_array("a", {4, 6}, {{0, 0}, {4, 6}}), int_array("b", {9}, {{2}, {5}}),
                     int_array("c", {}, {})};
  arrays[1].tensor = {"b", "float32", {Format::kFloat32, 4}, {9}};
  return arrays;
}

template <typename... Messages>
void read_any_of(const Message& message) {
  const auto encodes_back = [&](const auto& value) {
    check(weights::encode(value) == chars_of(message.fields), "a message has one encoding");
    return true;
  };
  if (!((message.kind == Messages::kKind && encodes_back(message.as<Messages>())) || ...))
    throw InvalidMessage("unknown");
}

void pack_all(const Selection& selection, std::int64_t snapshot_bytes, std::span<const Array> targets) {
  const std::vector<std::byte> snapshot(snapshot_bytes);
  for (const Chunk& chunk : selection) {
    std::vector<std::byte> packed(chunk.packed_bytes());
    pack_from_snapshot(chunk, snapshot.data(), packed.data(), {});
    copy_to_arrays(chunk, Form::kPacked, packed.data(), targets, {});
    copy_to_arrays(chunk, Form::kSnapshot, snapshot.data(), targets, {});
  }
}

void use_catalog(const Catalog& catalog) {
  if (catalog.ranks.size() == 1) merge_catalogs(std::vector{catalog, catalog_of(some_arrays())});
  const std::vector<Array> targets = some_arrays();
  const std::vector<Selection> plan = plan_fetch(catalog, targets, "");
  for (std::size_t rank = 0; rank < plan.size(); ++rank) {
    const std::int64_t bytes = catalog.ranks[rank].snapshot_bytes;
    if (bytes <= kMaxChunkBytes) pack_all(plan[rank], bytes, targets);
  }
}

bool run(std::string_view input) {
  const auto parser = take<std::uint8_t>(input) % kParsers;
  const Bytes bytes = std::as_bytes(std::span(input));
  try {
    if (parser == kMessage) {
      read_any_of<Refusal, Join, Report, Status, GetCatalog, CatalogReply, Acquire, Acquired, Gone, Select,
                  Locate, weights::Source, Release, Fetch, weights::Payload, Ping, Pong>(
          Message::parse(bytes));
    } else if (parser == kCatalog) {
      use_catalog(parse_catalog(bytes));
    } else if (parser == kSelection) {
      pack_all(parse_selection(bytes, kSnapshotBytes), kSnapshotBytes, {});
    } else {
      std::vector<std::byte> data(kSnapshotBytes);
      apply_delta(bytes, data);
    }
  } catch (const InvalidMessage&) {
    return false;
  } catch (const InvalidArgument&) {
    return false;
  }
  return true;
}

std::vector<std::string> seeds() {
  const Catalog own = catalog_of(some_arrays());
  const Selection cast{{{{8, {3, 2}, {32, 8}, {Format::kFloat64, 8}, {Format::kFloat8E5M2, 1}}}, {}}};
  return {u8(kMessage) + metadata_of(Status{1, 2, 3, 1, "conflict", "laggard"}),
          u8(kMessage) + metadata_of(Acquired{{1, 2, 3}}),
          u8(kMessage) + metadata_of(Select{{"url", 1}, "host"}),
          u8(kMessage) + metadata_of(Report{1, {2, 3}}),
          u8(kCatalog) + weights::encode(own),
          u8(kCatalog) + weights::encode(merge_catalogs(std::vector{own, own})),
          u8(kSelection) + weights::encode(plan_fetch(own, some_arrays(), "")[0]),
          u8(kSelection) + weights::encode(cast),
          u8(kDelta) + u16(3) + u16(7) + u16(0) + u16(9) + u16(100) + u16(1)};
}

const Registration kRegistration("weights", {seeds, run, 20'000});

}  // namespace
}  // namespace tensorway::fuzz
