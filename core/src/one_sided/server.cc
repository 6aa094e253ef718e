// The end that has exposed its memory.

#include <fmt/format.h>

#include "one_sided/region.h"

namespace tensorway::detail {
namespace one_sided {
namespace {

/// Serves the gets and puts of one client's pipe. Owned by the progress lock.
class TransferServer final : public PipeEnd::Sink, public std::enable_shared_from_this<TransferServer> {
 public:
  TransferServer(std::shared_ptr<ContextCore> context, std::shared_ptr<PipeEnd> pipe)
      : context_(std::move(context)), engine_(context_->engine()), pipe_(std::move(pipe)) {}

 private:
  /// A transfer that the client may post. Its targets have no owners: the region keeps those for as long as a
  /// post is under way. Must not be dropped under the lock.
  struct Prepared : ReceiveTargets {
    std::shared_ptr<Region> region;
    Op op{};
    /// The indices of the region's buffers that it reads or writes.
    std::set<std::size_t> touched;

    /// Not after a revocation has ended.
    [[nodiscard]] Failure check_storages() const {
      const auto moved = [this](std::size_t index) {
        return storage_has_moved(region->buffers[index].owner);
      };
      return std::ranges::any_of(touched, moved) ? Failure(storage_moved()) : std::nullopt;
    }
  };

  static constexpr std::size_t kMaxPreparedPieces = std::size_t{1} << 22;

  void on_closed(PipeEnd& /*pipe*/, const Error& /*reason*/) override {
    while (!prepared_.empty()) forget(prepared_.begin()->first);
    while (!unconfirmed_.empty()) confirm(unconfirmed_.begin()->first, false);
  }

  void on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) override {
    WireReader in(incoming->metadata);
    const auto header = in.get<Header>();
    if (header.op == Op::kPrepare) return prepare(incoming, header, in);
    if (header.op == Op::kForget || header.op == Op::kDone || header.op == Op::kFailed) {
      drop(incoming);
      return header.op == Op::kForget ? forget(header.transfer)
                                      : confirm(header.request, header.op == Op::kDone);
    }
    const auto found = prepared_.find(header.transfer);
    if (found == prepared_.end() || unconfirmed_.contains(header.request) || header.op != found->second->op ||
        in.rest().size() > kMaxNoticeBytes ||
        target_mismatch(incoming->buffers,
                        header.op == Op::kPut ? found->second->targets : std::span<const Buffer>())) {
      throw InvalidMessage("it posts a transfer that it has not prepared");
    }
    engine_.dispose(found->second);
    post(incoming, header, std::shared_ptr(found->second), std::string(chars_of(in.rest())));
  }

  void drop(const std::shared_ptr<Incoming>& incoming) {
    pipe_->discard(incoming);
    pipe_->return_credit(*incoming);
  }

  void refuse(const std::shared_ptr<Incoming>& incoming, const Header& asked, const Error& reason) {
    drop(incoming);
    answer(asked, reason);
  }

  /// Gives the release of `buffers`.
  Future<void> answer(const Header& asked, const Failure& failure, std::span<const Buffer> buffers = {}) {
    WireWriter out;
    out.put(Header{failure ? Op::kFailed : Op::kDone, asked.request, 0, owner_time()});
    if (failure)
      out.put(failure->kind()).put_text(std::string_view(failure->what()).substr(0, kMaxNoticeBytes));
    const Operation<void> sent = pipe_->send({out.bytes(), buffers, kNoLane, Traffic::kReply}, {}, {});
    // An answer that fails at once is over a limit, and the client would wait for it in vain.
    if (sent.result.done() && sent.result.failure()) pipe_->close(*sent.result.failure());
    return sent.released;
  }

  void prepare(const std::shared_ptr<Incoming>& incoming, const Header& header, WireReader& in) {
    const auto token = in.get<Nonce>();
    const auto direction = in.get<Direction>();
    if (direction > Direction::kPut) throw InvalidMessage("a transfer has an unknown direction");
    const std::shared_ptr<Region> region = context_->regions->find(token);
    if (!region) return refuse(incoming, header, Closed(kUnknownHandle));
    const std::size_t count = incoming->buffers.empty() ? 0 : incoming->buffers[0].size / sizeof(PieceEntry);
    if (const std::size_t most = context_->config().max_buffers; count > most)
      return refuse(incoming, header,
                    InvalidMessage(fmt::format("a transfer may have {} pieces (max_buffers)", most)));
    const auto list =
        std::make_shared<ReceiveTargets>(ReceiveTargets{{buffer_of(std::vector<PieceEntry>(count))}});
    if (target_mismatch(incoming->buffers, list->targets))
      throw InvalidMessage("a transfer's list of pieces is malformed");

    receive_into(engine_, pipe_, incoming, list, [=, this, self = shared_from_this()](const Failure& lost) {
      when_done(engine_, region->ready, [=, this, kept = self] {
        pipe_->return_credit(*incoming);
        const auto add = [&] {
          add_prepared(header, region, direction, items_of<PieceEntry>(list->targets[0]));
        };
        Failure failure = lost ? lost : region->ready.failure();
        if (!failure) failure = attempt(ErrorKind::kInvalidArgument, add);
        if (failure) answer(header, failure);
      });
    });
  }

  void add_prepared(const Header& header, const std::shared_ptr<Region>& region, Direction direction,
                    std::span<const PieceEntry> pieces) {
    if (region->revoked()) throw Closed(kUnknownHandle);
    if (direction == Direction::kPut && region->access != Access::kReadWrite)
      throw InvalidArgument("the exposure is read-only");
    if (pieces_ + pieces.size() + prepared_.size() >= kMaxPreparedPieces)
      throw Overloaded(
          fmt::format("one peer's prepared transfers may have {} pieces in all", kMaxPreparedPieces));
    const auto prepared = std::make_shared<Prepared>();
    prepared->region = region;
    prepared->op = direction == Direction::kGet ? Op::kGet : Op::kPut;
    prepared->on_written = [&self = *prepared] {
      for (const std::size_t index : self.touched) note_write(self.region->buffers[index].owner);
    };
    std::vector<Device> devices;
    for (const PieceEntry& piece : pieces) {
      if (piece.buffer >= region->buffers.size()) {
        throw InvalidArgument(fmt::format("piece {} is in buffer {}, but {} are exposed", devices.size(),
                                          piece.buffer, region->buffers.size()));
      }
      const Buffer& whole = region->buffers[piece.buffer];
      if (piece.offset > whole.size || piece.size > whole.size - piece.offset) {
        throw InvalidArgument(
            fmt::format("piece {} is out of bounds: it has {} bytes from offset {}, and buffer {} has {}",
                        devices.size(), piece.size, piece.offset, piece.buffer, whole.size));
      }
      prepared->targets.push_back(
          {whole.bytes().data() + piece.offset, piece.size, {}, whole.device, {}, piece.device});
      prepared->touched.insert(piece.buffer);
      devices.push_back(whole.device);
    }
    const std::array<std::byte, sizeof(Header) + kMaxNoticeBytes> longest_metadata{};
    Envelope{longest_metadata, prepared->targets}.check_limits(context_->config());
    if (const Failure moved = prepared->check_storages()) moved->raise();
    if (prepared_.emplace(header.request, prepared).second) pieces_ += pieces.size();
    answer(header, std::nullopt, std::array{buffer_of(std::move(devices))});
  }

  void forget(std::uint64_t transfer) {
    const auto node = prepared_.extract(transfer);
    if (node.empty()) return;
    pieces_ -= node.mapped()->targets.size();
    engine_.dispose(std::move(node.mapped()));
  }

  /// The request's credit goes back only at the end, which bounds a client's transfers under way.
  void post(const std::shared_ptr<Incoming>& incoming, const Header& header,
            const std::shared_ptr<Prepared>& prepared, const std::string& notice) {
    Region& region = *prepared->region;
    if (region.revoked()) return refuse(incoming, header, Closed(Region::kRevoked));
    if (const Failure moved = prepared->check_storages()) return refuse(incoming, header, *moved);
    if (header.op == Op::kPut && owner_time() >= header.time) {
      drop(incoming);
      const Header late{Op::kLate, header.request, 0, owner_time()};
      return void(pipe_->send({bytes_of(late), {}, kNoLane, Traffic::kReply}, {}, {}));
    }
    if (!notice.empty()) {
      if (const Failure full = region.expect_notice(pipe_)) return refuse(incoming, header, *full);
      unconfirmed_.emplace(header.request, std::pair(prepared->region, notice));
    }
    region.begin_use(pipe_);
    const auto end = [self = shared_from_this(), incoming, prepared] {
      self->pipe_->return_credit(*incoming);
      prepared->region->end_use(self->pipe_);
    };
    if (header.op == Op::kGet)
      return when_done(engine_, answer(header, std::nullopt, prepared->targets), end);

    prepared->on_written();
    Engine::TimerId deadline;
    if (header.deadline != OwnerTime::max()) {
      // The completion below keeps the server alive until it cancels this.
      deadline = engine_.start_timer(std::max(header.deadline, header.time) - owner_time(), [this, incoming] {
        pipe_->stop_receiving(incoming, TimedOut("the put's time-out has passed"));
      });
    }
    receive_into(engine_, pipe_, incoming, prepared,
                 [this, header, prepared, deadline, end](const Failure& lost) mutable {
                   engine_.cancel_timer(deadline);
                   const Failure failure = lost ? lost : prepared->check_storages();
                   confirm(header.request, !failure);
                   end();
                   answer(header, failure);
                 });
  }

  void confirm(std::uint64_t request, bool arrived) {
    const auto node = unconfirmed_.extract(request);
    if (node.empty()) return;
    auto& [region, notice] = node.mapped();
    region->notify(pipe_, arrived ? std::move(notice) : "");
    engine_.dispose(std::move(region));
  }

  static constexpr const char* kUnknownHandle = "the handle is unknown to its owner, or has been revoked";

  const std::shared_ptr<ContextCore> context_;
  Engine& engine_;
  const std::shared_ptr<PipeEnd> pipe_;
  /// By the request that prepared them, and their pieces in all.
  std::map<std::uint64_t, std::shared_ptr<Prepared>> prepared_;
  std::size_t pieces_ = 0;
  /// The notices of transfers whose bytes have yet to arrive, by request.
  std::map<std::uint64_t, std::pair<std::shared_ptr<Region>, std::string>> unconfirmed_;
};

}  // namespace
}  // namespace one_sided

std::shared_ptr<PipeEnd::Sink> Regions::on_pipe(std::shared_ptr<PipeEnd> pipe) {
  return std::make_shared<one_sided::TransferServer>(context_.shared_from_this(), std::move(pipe));
}

}  // namespace tensorway::detail
