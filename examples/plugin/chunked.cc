// A complete channel, as a plugin: it carries payloads in chunks on the pipe's control connection.

#include <tensorway/backend/plugin.h>
#include <tensorway/backend/transfer_table.h>

#include <algorithm>
#include <cstring>

namespace {

using namespace tensorway;

/// Small enough to copy under the progress lock, and for other messages to get in between.
constexpr std::size_t kChunkBytes = std::size_t{128} << 10;

/// How far a transfer has got.
struct Progress : TransferState {
  Ranges rest;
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
/// of it runs under the progress lock, so no copy is ever under way when a transfer has to end. A channel
/// that copies outside the lock calls `begin_copy` and `end_copy`, and the table holds the completion back.
///
///     receiver: kNext    sender: kChunk, or kRevoked    ...    receiver: kDone
class Chunked final : public Channel {
 public:
  explicit Chunked(ChannelHost& host) : host_(host) {}

  void open() override { host_.opened(std::nullopt); }

  void send(TransferId id, Ranges source, Completion done) override {
    sends_.add(id, source, std::move(done))->rest = source;
  }

  void revoke(TransferId id) override { sends_.remove(id, revoked()); }

  void recv(TransferId id, Ranges target, Completion done) override {
    receives_.add(id, target, std::move(done))->rest = target;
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
        return receives_.remove(id, revoked());
      case Word::kDone:
        return sends_.remove(id);
    }
    throw InvalidMessage("it says a word that the chunked channel does not know");
  }

  void abort(const Error& reason) override {
    sends_.abort(reason);
    receives_.abort(reason);
  }

 private:
  enum class Word : std::uint8_t { kNext = 1, kChunk = 2, kRevoked = 3, kDone = 4 };

  void tell(TransferId id, Word word) { host_.send_control(WireWriter().put(id).put(word).bytes()); }

  void send_chunk(TransferId id) {
    const std::shared_ptr<Progress> transfer = sends_.find(id);
    if (!transfer) return tell(id, Word::kRevoked);
    WireWriter chunk;
    chunk.put(id).put(Word::kChunk);
    transfer->advance(kChunkBytes, [&](Bytes piece) { chunk.append(piece); });
    host_.send_control(chunk.bytes());
  }

  /// Trusts nothing that the peer says: a chunk lands only in memory that was given for it.
  void take_chunk(TransferId id, WireReader& chunk) {
    const std::shared_ptr<Progress> transfer = receives_.at(id);
    const std::size_t size = chunk.rest().size();
    const std::size_t excess = transfer->advance(size, [&](std::span<std::byte> piece) {
      std::memcpy(piece.data(), chunk.take(piece.size()).data(), piece.size());
    });
    if (size == 0 || excess > 0) throw InvalidMessage("it sends a chunk that does not fit its transfer");
    if (!transfer->rest.empty()) return tell(id, Word::kNext);
    tell(id, Word::kDone);
    receives_.remove(id);
  }

  ChannelHost& host_;
  TransferTable<Progress> sends_;
  TransferTable<Progress> receives_;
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
