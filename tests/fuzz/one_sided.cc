// Gets and puts against a peer that says anything. If the peer dials, it is a client of this end's exposure;
// otherwise it is the owner that this end gets from and puts to.

#include <algorithm>

#include "fuzz/fake_peer.h"
#include "tensorway/context.h"

namespace tensorway::fuzz {
namespace {

constexpr std::uint8_t kReadOnly = kFirstFreeMode;
constexpr std::chrono::seconds kHangLimit{20};
/// Stands in a script for the exposure's token, which is random.
constexpr std::string_view kTokenPlaceholder = "<the real token>";

bool all_zero(const Buffer& buffer) {
  return std::ranges::all_of(buffer.bytes(), [](std::byte byte) { return byte == std::byte{}; });
}

std::string token_in(const std::string& handle) {
  std::string token;
  for (std::size_t digit = handle.rfind('#') + 1; digit < handle.size(); digit += 2)
    token += static_cast<char>(std::stoi(handle.substr(digit, 2), nullptr, 16));
  return token;
}

/// The user's only action is to revoke. Returns whether a transfer's notice arrived.
bool run_as_owner(FakePeer& peer, Context& context, std::uint8_t mode, std::string_view script) {
  const bool read_only = (mode & kReadOnly) != 0;
  const std::vector buffers{heap_buffer(8), heap_buffer(kMaxInlineBytes + 1)};
  Exposure exposure = context.expose(buffers, read_only ? Access::kReadOnly : Access::kReadWrite);
  const std::string token = token_in(exposure.handle());
  peer.begin(mode);
  peer.play(
      script, [&](std::uint8_t /*action*/, std::string_view /*body*/) { exposure.revoke(); },
      [&](std::uint8_t /*type*/, std::string& body) {
        if (const std::size_t place = body.find(kTokenPlaceholder); place != std::string::npos)
          body.replace(place, token.size(), token);
      });
  peer.vanish();
  check(exposure.revoke().wait_for(kHangLimit), "a revocation ends once its peers have gone");
  check(!read_only || std::ranges::all_of(buffers, all_zero), "nobody writes a read-only exposure");
  const Future<Notice> notice = exposure.next_notice();
  check(notice.done(), "a revoked exposure gives its notices, and then an error");
  return !notice.failure();
}

enum ClientAction : std::uint8_t { kPrepare, kPost, kDropTransfer, kAwaitPost, kClientActions };
/// The first byte of an action's body.
enum ClientFlags : std::uint8_t { kPuts = 1, kLargePiece = 2, kWithNotice = 4, kTimesOut = 8 };

/// Prepares and posts transfers as the script says.
class TransferUser {
 public:
  explicit TransferUser(Context& context) : context_(context) {}

  void act(std::uint8_t action, std::uint8_t flags) {
    if (action == kPrepare) return prepare(flags);
    if (action == kDropTransfer) return static_cast<void>(transfer_ = {});
    if (action == kAwaitPost)
      return check(!timed_.valid() || timed_.wait_for(kHangLimit), "a post ends at its time-out");
    if (!transfer_.valid() || !transfer_.done() || transfer_.failure()) return;
    SendOptions options;
    // Without a time-out, a put that gets no answer reports its failure only after half a second.
    if (puts_ || (flags & kTimesOut) != 0) options.timeout = std::chrono::milliseconds(5);
    posts_.push_back(transfer_.get().post((flags & kWithNotice) != 0 ? "notice" : "", options));
    if (options.timeout) timed_ = posts_.back().result;
  }

  /// Once the peer has gone. Returns whether a post succeeded.
  bool finish() {
    check(!transfer_.valid() || transfer_.wait_for(kHangLimit), "preparing ends with the owner");
    for (const Operation<void>& post : posts_) {
      check(post.result.wait_for(kHangLimit), "every post has a result");
      check(post.released.wait_for(kHangLimit), "every post releases its buffers");
    }
    check(std::ranges::all_of(sources_, all_zero), "nobody writes the source of a put");
    return std::ranges::any_of(posts_, [](const Operation<void>& post) { return !post.result.failure(); });
  }

 private:
  void prepare(std::uint8_t flags) {
    puts_ = (flags & kPuts) != 0;
    const std::vector<Piece> pieces{
        {0, 0, heap_buffer(3)}, {1, 0, heap_buffer((flags & kLargePiece) != 0 ? kMaxInlineBytes + 1 : 2)}};
    if (puts_) sources_.insert(sources_.end(), {pieces[0].local, pieces[1].local});
    transfer_ = context_.prepare("fake://peer#" + std::string(32, 'a'),
                                 puts_ ? Direction::kPut : Direction::kGet, pieces);
  }

  Context& context_;
  bool puts_ = false;
  Future<Transfer> transfer_;
  /// The result of the latest post with a time-out.
  Future<void> timed_;
  std::vector<Buffer> sources_;
  std::vector<Operation<void>> posts_;
};

bool run_as_client(FakePeer& peer, Context& context, std::uint8_t mode, std::string_view script) {
  peer.begin(mode);
  TransferUser user(context);
  peer.play(script, [&](std::uint8_t action, std::string_view body) {
    user.act(action % kClientActions, take<std::uint8_t>(body));
  });
  peer.vanish();
  return user.finish();
}

bool run_one_sided(std::string_view input) {
  static FakePeer peer;
  static const Registry registry = peer.registry();
  static Context context(registry, FakePeer::config(registry));
  // Exposures are served beside the first listener, if that has a port.
  static const Listener listener = context.listen("fake://door:1");
  const std::uint8_t mode = take<std::uint8_t>(input) & ~(kOwnHandshake | kOwnGreeting);
  return ((mode & kPeerDials) != 0 ? run_as_owner : run_as_client)(peer, context, mode, input);
}

enum class Op : std::uint64_t { kPrepare = 1, kGet, kPut, kForget, kDone, kFailed, kLate };
constexpr std::uint64_t kNever = INT64_MAX;

std::string transfer_header(Op op, std::uint64_t request, std::uint64_t transfer = 0, std::uint64_t time = 0,
                            std::uint64_t deadline = kNever) {
  return encode(op) + u64(request) + u64(transfer) + u64(time) + u64(deadline);
}

std::vector<std::string> seeds_for_owner() {
  const auto piece = [](std::uint64_t buffer, std::uint64_t offset, std::uint64_t size) {
    return u64(buffer) + u64(offset) + u64(size) + u64(0);
  };
  const auto prepare_header = [](Direction direction) {
    return transfer_header(Op::kPrepare, 1).append(kTokenPlaceholder) + encode(direction);
  };
  const auto prepare = [&](Direction direction, const std::string& pieces) {
    return message(prepare_header(direction), entry(pieces.size(), true), pieces);
  };
  const auto put = [](std::uint64_t request, std::uint64_t start_by, bool is_inline) {
    return message(transfer_header(Op::kPut, request, 1, start_by, kNever - 1) + "put",
                   entry(3, is_inline) + entry(2, is_inline), is_inline ? "abcde" : "");
  };
  const std::string small = piece(0, 5, 3) + piece(1, kMaxInlineBytes - 1, 2);
  const std::string get = message(transfer_header(Op::kGet, 2, 1) + "got");
  const std::string arrived = message(transfer_header(Op::kDone, 2));
  const std::string revoke = step(Step::kUser, 0);
  const std::string dials = u8(kPeerDials);
  return {
      u8(kPeerDials | kReadOnly) + prepare(Direction::kPut, small) + prepare(Direction::kGet, small) + get +
          arrived + get + message(transfer_header(Op::kFailed, 2)) +
          message(transfer_header(Op::kForget, 0, 1)),
      dials + prepare(Direction::kPut, small) + put(2, 0, true) + put(3, kNever, true) + revoke +
          put(4, kNever, true),
      dials + open_channel(kBasic) + message(prepare_header(Direction::kPut), entry(small.size(), false)) +
          frame(2, u64(0)) + segments(1, 0, small) + put(2, kNever, false) + frame(2, u64(1)) + revoke +
          segments(1, 1, "abcde"),
      dials + open_channel(kBasic) + prepare(Direction::kGet, piece(1, 0, kMaxInlineBytes + 1)) + get +
          frame(8, u64(0) + u64(1)) + frame(8, u64(0) + u64(2)) + arrived,
  };
}

std::vector<std::string> seeds_for_client() {
  const auto act = [](ClientAction action, std::uint8_t flags = 0) {
    return step(Step::kUser, action, u8(flags));
  };
  const auto prepared = [&](std::uint8_t flags) {
    return u8(0) + act(kPrepare, flags) +
           message(transfer_header(Op::kDone, 1, 0, 9), entry(4, true), u32(0));
  };
  const auto got = [](std::uint64_t request, bool is_inline) {
    return message(transfer_header(Op::kDone, request), entry(3, is_inline) + entry(2, is_inline),
                   is_inline ? "abcde" : "");
  };
  return {
      prepared(0) + act(kPost, kWithNotice) + got(2, true) + act(kPost) +
          message(transfer_header(Op::kFailed, 3) + u8(5) + text("revoked")) + act(kDropTransfer),
      prepared(0) + open_channel(kBasic) + act(kPost) + got(2, false) + frame(2, u64(0)) +
          segments(1, 0, "abcde") + act(kPost, kTimesOut) + got(3, false) + act(kAwaitPost) + got(3, true),
      prepared(kPuts) + act(kPost, kWithNotice) + message(transfer_header(Op::kLate, 2, 0, 99)) +
          message(transfer_header(Op::kDone, 2)),
      prepared(kPuts | kLargePiece) + open_channel(kBasic) + act(kPost) + frame(8, u64(0) + u64(1)) +
          frame(8, u64(0) + u64(2)) + message(transfer_header(Op::kDone, 2)),
  };
}

std::vector<std::string> one_sided_seeds() {
  std::vector<std::string> seeds = seeds_for_owner();
  std::ranges::move(seeds_for_client(), std::back_inserter(seeds));
  return seeds;
}

const Registration kOneSided("one_sided", {one_sided_seeds, run_one_sided, 600});

}  // namespace
}  // namespace tensorway::fuzz
