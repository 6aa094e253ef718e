// Gets and puts. Only the serving end is sure to be reachable, so it is the owner.

#include <algorithm>

#include "cases.h"
#include "tensorway/backend/wire.h"

namespace tensorway::conformance {
namespace {

constexpr auto kStallTime = std::chrono::milliseconds(100);

/// Small enough for a control frame, and not.
Plan exposed() { return {0, {1, 0, 5 * kMiB + 3, 40 * kKiB, 300 * kKiB + 1}}; }

Exposure share(Side& side, const Transfer& memory, Access access) {
  const std::span<const Buffer> buffers = memory.payload.buffers();
  Exposure exposure = side.context().expose({buffers.begin(), buffers.end()}, access);
  side.value(side.pipe().send(std::as_bytes(std::span(exposure.handle()))).result, "sending the handle");
  return exposure;
}

std::string receive_handle(Side& side) {
  const Descriptor descriptor = side.next();
  return std::string(chars_of(descriptor.metadata()));
}

/// All of the payload, cut at random and listed backwards.
std::vector<Piece> pieces_of(const Side& side, const Payload& payload) {
  Random random = side.random();
  std::vector<Piece> pieces;
  for (std::size_t index = 0; index < payload.buffers().size(); ++index) {
    const Buffer& whole = payload.buffers()[index];
    std::size_t offset = 0;
    do {
      Piece& piece = pieces.emplace_back(Piece{index, offset, whole});
      piece.local.data = whole.bytes().data() + offset;
      piece.local.size = std::min<std::size_t>(whole.size - offset, 1 + random.below(200 * kKiB));
      offset += piece.local.size;
    } while (offset < whole.size);
  }
  std::ranges::reverse(pieces);
  return pieces;
}

void require_contents(const Transfer& memory, std::uint64_t key, const std::string& what) {
  const std::string differences = memory.payload.differences(key);
  require(differences.empty(), what + ": " + differences);
}

void expose_for_gets_and_puts(Side& side) {
  const Transfer memory = side.prepare_receive(exposed());
  Stall stalled = memory.payload.stall();
  memory.payload.fill(0);
  Exposure exposure = share(side, memory, Access::kReadWrite);
  if (stalled)
    require(exposure.next_notice(kStallTime).failure().has_value(), "a get overtook the owner's stream");
  stalled.reset();
  for (std::uint64_t round = 1; round <= 2; ++round) {
    for (const std::string text : {"got", "put"})
      require(side.value(exposure.next_notice(), "a notice").text == text, "a notice has the wrong text");
    require_contents(memory, round, "after a put");
    side.barrier();
  }
  side.value(exposure.revoke(), "revoking");
}

void get_and_put(Side& side) {
  const Transfer memory = side.prepare_receive(exposed());
  const std::string handle = receive_handle(side);
  std::vector<Piece> pieces = pieces_of(side, memory.payload);
  const auto get = side.value(side.context().prepare(handle, Direction::kGet, pieces), "preparing a get");
  const auto put = side.value(side.context().prepare(handle, Direction::kPut, pieces), "preparing a put");
  ++pieces.front().offset;
  require(!side.succeeded(side.context().prepare(handle, Direction::kPut, pieces), "a put",
                          {ErrorKind::kInvalidArgument}),
          "a piece that is out of bounds was accepted");
  for (std::uint64_t round = 1; round <= 2; ++round) {
    memory.payload.scribble();
    side.value(get.post("got").result, "a get");
    require_contents(memory, round - 1, "after a get");
    Stall stalled = memory.payload.stall();
    memory.payload.fill(round);
    const Operation<void> posted = put.post("put");
    require(!stalled || !posted.result.wait_for(kStallTime), "a put overtook its stream");
    stalled.reset();
    side.value(posted.result, "a put");
    side.value(posted.released, "a put's release");
    side.barrier();
  }
}

void revoke_in_flight(Side& side) {
  const Transfer memory = side.prepare_receive(exposed());
  memory.payload.fill(1);
  Exposure exposure = share(side, memory, Access::kReadWrite);
  side.value(exposure.next_notice(), "a notice");
  side.value(exposure.revoke(), "revoking");
  memory.payload.fill(2);
  side.barrier();
  require_contents(memory, 2, "after revoking");
}

void post_until_revoked(Side& side) {
  const Transfer target = side.prepare_receive(exposed());
  const Transfer source = side.prepare_receive(exposed());
  source.payload.fill(1);
  target.payload.fill(1);
  const std::string handle = receive_handle(side);
  // Nothing orders a get with a put, so each has its own half of every buffer.
  const auto prepare = [&](Direction direction, const Transfer& memory) {
    std::vector<Piece> pieces = pieces_of(side, memory.payload);
    std::erase_if(pieces, [&](const Piece& piece) {
      const std::size_t half = memory.payload.buffers()[piece.buffer].size / 2;
      return direction == Direction::kGet ? piece.offset + piece.local.size > half : piece.offset < half;
    });
    return side.value(side.context().prepare(handle, direction, pieces), "preparing");
  };
  const auto get = prepare(Direction::kGet, target);
  const auto put = prepare(Direction::kPut, source);
  for (bool open = true; open;) {
    const Operation<void> putting = put.post("put");
    open = side.succeeded(get.post().result, "a get", {ErrorKind::kClosed});
    if (open) require_contents(target, 1, "in a get that raced with revoking");
    side.succeeded(putting.result, "a put", {ErrorKind::kClosed});
    side.value(putting.released, "a put's release");
  }
  side.barrier();
}

template <void (*Owner)(Side&), void (*Peer)(Side&)>
void by_role(Side& side) {
  side.drives() ? Peer(side) : Owner(side);
}

}  // namespace

std::vector<Case> one_sided_cases() {
  constexpr auto kBoth = by_role<expose_for_gets_and_puts, get_and_put>;
  constexpr auto kRevoking = by_role<revoke_in_flight, post_until_revoked>;
  return {{"get_and_put", kBoth, kBoth}, {"revoke_in_flight", kRevoking, kRevoking}};
}

}  // namespace tensorway::conformance
