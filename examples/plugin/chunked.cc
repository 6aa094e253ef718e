// A complete channel, as a plugin: it carries payloads in chunks on the pipe's control connection.

#include <tensorway/backend/channel.h>
#include <tensorway/backend/plugin.h>

#include <algorithm>
#include <cstring>
#include <map>

namespace {

using namespace tensorway;

/// Small enough to copy under the progress lock, and for other messages to get in between.
constexpr std::size_t kChunkBytes = std::size_t{128} << 10;

struct Transfer {
  Ranges rest;
  Completion done;
  /// Into the first of `rest`.
  std::size_t offset = 0;

  /// Calls `visit` with each piece of the next `bytes`, and returns how many of them found no place.
  template <typename Visit>
  std::size_t advance(std::size_t bytes, Visit visit) {
    while (bytes > 0 && !rest.empty()) {
      const std::size_t size = std::min(bytes, rest.front().size - offset);
      visit(std::span(rest.front().data + offset, size));
      bytes -= size;
      offset += size;
      if (offset < rest.front().size) continue;
      rest = rest.subspan(1);
      offset = 0;
    }
    return bytes;
  }
};

/// The receiver asks for one chunk at a time, so nothing is on its way that has no memory waiting for it. All
/// of it runs under the progress lock, so no copy is ever under way when a transfer has to end.
///
///     receiver: kNext    sender: kChunk, or kRevoked    ...    receiver: kDone
class Chunked final : public Channel {
 public:
  explicit Chunked(ChannelHost& host) : host_(host) {}

  void open() override { host_.opened(std::nullopt); }

  void send(TransferId id, Ranges source, Completion done) override {
    sends_.emplace(id, Transfer{source, std::move(done)});
  }

  void revoke(TransferId id) override { complete(sends_, id, revoked()); }

  void recv(TransferId id, Ranges target, Completion done) override {
    receives_.emplace(id, Transfer{target, std::move(done)});
    tell(id, Word::kNext);
  }

  void discard(TransferId id) override { tell(id, Word::kDone); }

  void on_control(Bytes message) override {
    WireReader reader(message);
    const auto id = reader.get<TransferId>();
    switch (reader.get<Word>()) {
      case Word::kNext:
        return send_chunk(id);
      case Word::kChunk:
        return take_chunk(id, reader);
      case Word::kRevoked:
        return complete(receives_, id, revoked());
      case Word::kDone:
        return complete(sends_, id, std::nullopt);
    }
    throw InvalidMessage("it says a word that the chunked channel does not know");
  }

  void abort(const Error& reason) override {
    for (Transfers* transfers : {&sends_, &receives_}) {
      while (!transfers->empty()) complete(*transfers, transfers->begin()->first, reason);
    }
  }

 private:
  enum class Word : std::uint8_t { kNext = 1, kChunk = 2, kRevoked = 3, kDone = 4 };
  using Transfers = std::map<TransferId, Transfer>;

  /// Sending may end the pipe, and so abort this channel, before it returns.
  void tell(TransferId id, Word word) { host_.send_control(WireWriter().put(id).put(word).bytes()); }

  /// Takes the transfer off its list first, so that it completes once, whatever the completion sets off.
  static void complete(Transfers& transfers, TransferId id, const Failure& failure) {
    if (const auto node = transfers.extract(id); !node.empty()) node.mapped().done(failure);
  }

  void send_chunk(TransferId id) {
    const auto found = sends_.find(id);
    if (found == sends_.end()) return tell(id, Word::kRevoked);
    WireWriter chunk;
    chunk.put(id).put(Word::kChunk);
    found->second.advance(kChunkBytes, [&](Bytes piece) { chunk.append(piece); });
    host_.send_control(chunk.bytes());
  }

  /// Trusts nothing that the peer says: a chunk lands only in memory that was given for it.
  void take_chunk(TransferId id, WireReader& chunk) {
    const auto found = receives_.find(id);
    if (found == receives_.end()) throw InvalidMessage("it sends a chunk that was not asked for");
    const std::size_t size = chunk.rest().size();
    const std::size_t excess = found->second.advance(size, [&](std::span<std::byte> piece) {
      std::memcpy(piece.data(), chunk.take(piece.size()).data(), piece.size());
    });
    if (size == 0 || excess > 0) throw InvalidMessage("it sends a chunk that does not fit its transfer");
    if (!found->second.rest.empty()) return tell(id, Word::kNext);
    tell(id, Word::kDone);
    complete(receives_, id, std::nullopt);
  }

  ChannelHost& host_;
  Transfers sends_;
  Transfers receives_;
};

class ChunkedFactory final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "chunked"; }
  /// It works wherever the pipe does.
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<Chunked>(host);
  }
};

}  // namespace

const tensorway::Plugin* tensorway_plugin() {
  static const Plugin plugin{
      .add_to = [](Registry& registry) { registry.add(std::make_shared<ChunkedFactory>()); }};
  return &plugin;
}
