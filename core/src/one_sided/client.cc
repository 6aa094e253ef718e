// The end that gets and puts.

#include <fmt/format.h>

#include <charconv>

#include "one_sided/protocol.h"
#include "tensorway/detail/handle.h"

namespace tensorway::detail {

/// A context's pipe to one owner of exposures, and its open requests. Owned by the progress lock.
class TransferClient final : public PipeEnd::Sink, public std::enable_shared_from_this<TransferClient> {
 public:
  using Op = one_sided::Op;

  /// Must not be dropped under the lock.
  struct Request {
    one_sided::Header header;
    /// What follows the header in the metadata.
    std::string rest;
    /// What is sent, and where the buffers of the `kDone` go. `done` keeps the former alive.
    std::span<const Buffer> buffers;
    std::shared_ptr<const ReceiveTargets> targets;
    /// Called once, when nothing writes the targets any more.
    Completion done;

    Engine::TimerId deadline{};
    /// The latest send.
    Operation<void> sent;
    /// The `kDone`, while it is being received.
    std::shared_ptr<Incoming> answer;
    /// Of a put: how long after it is sent it may start to write, and when that ends.
    Clock::duration validity = std::chrono::milliseconds(500);
    Clock::time_point valid_until;
  };

  static std::shared_ptr<TransferClient> of(ContextCore& context, const std::string& url) {
    if (const auto found = context.transfer_clients.find(url); found != context.transfer_clients.end())
      return found->second;
    auto client = std::make_shared<TransferClient>(context.shared_from_this(), url);
    client->pipe_ = context.connect(url, "", client);
    return context.transfer_clients[url] = client;
  }

  TransferClient(std::shared_ptr<ContextCore> owner, std::string url)
      : context(std::move(owner)), url_(std::move(url)) {}

  /// Numbers and sends the request, or gives `PipeEnd::room` if there is none. `stream_events` are its
  /// buffers'.
  Future<void> try_submit(const std::shared_ptr<Request>& request, Timeout timeout,
                          const std::shared_ptr<StreamEvents>& stream_events = {}) {
    if (Future<void> room = pipe_->room(timeout); room.valid()) return room;
    const std::uint64_t id = request->header.request = ++last_id_;
    open_.emplace(id, request);
    send(*request, timeout, stream_events);
    if (!timeout || !open_.contains(id)) return {};
    request->deadline = engine.start_timer(*timeout, [this, id, &request = *request] {
      const TimedOut late("timed out waiting for " + pipe_->peer_label());
      request.answer ? pipe_->stop_receiving(request.answer, late) : fail(id, late);
    });
    return {};
  }

  /// Sends a message that gets no answer.
  void tell(const one_sided::Header& header) {
    pipe_->send({bytes_of(header), {}, kNoLane, Traffic::kReply}, {}, {});
  }

  const std::shared_ptr<ContextCore> context;
  Engine& engine = context->engine();

 private:
  void send(Request& request, Timeout timeout, const std::shared_ptr<StreamEvents>& stream_events) {
    if (request.header.op == Op::kPut && !closed_) {
      const Clock::duration left = std::min<Clock::duration>(timeout.value_or(kForEver), kForEver);
      const Clock::time_point now = Clock::now();
      request.valid_until = now + std::min(request.validity, left);
      request.header.time = least_owner_time(request.valid_until);
      if (timeout) request.header.deadline = least_owner_time(now + left);
    }
    WireWriter metadata;
    metadata.put(request.header).append(std::as_bytes(std::span(request.rest)));
    const auto on_failure = [self = shared_from_this(), id = request.header.request](const Error& error) {
      self->fail(id, self->closed_.value_or(error));
    };
    request.sent = pipe_->send(
        {metadata.bytes(), request.buffers, kNoLane, Traffic::kOrdinary, stream_events}, timeout, on_failure);
  }

  /// A lower bound for what the owner's clock will show at that time, if the clocks drift by at most 0.1%.
  [[nodiscard]] one_sided::OwnerTime least_owner_time(Clock::time_point then) const {
    const Clock::duration since = then - heard_at_;
    return heard_time_ + since - since / 1000;
  }

  /// Sends a put again that the owner has dropped, once `earlier` is done and there is room.
  void resend_after(const Future<void>& earlier, const std::shared_ptr<Request>& request) {
    one_sided::when_done(engine, earlier, [this, self = shared_from_this(), request] {
      if (!open_.contains(request->header.request)) return;
      if (const Future<void> room = pipe_->room_later(); room.valid()) return resend_after(room, request);
      const Engine::TimerId& deadline = request->deadline;
      send(*request, deadline.serial != 0 ? Timeout(deadline.when - Clock::now()) : Timeout(), {});
    });
  }

  void fail(std::uint64_t id, const Error& error) {
    const auto node = open_.extract(id);
    if (node.empty()) return;
    const std::shared_ptr<Request>& request = node.mapped();
    engine.cancel_timer(request->deadline);
    engine.dispose(request);
    // A put's buffers are taken back before its caller hears of the failure.
    if (request->sent.result.valid()) pipe_->expire(request->sent.result);
    if (Clock::now() >= request->valid_until) return request->done(error);
    // The put could still start to write. A context that closes waits for its watches, but not for its
    // timers.
    engine.watch([until = request->valid_until] { return Clock::now() >= until; },
                 [request, error](const Failure& /*none*/) { request->done(error); });
  }

  /// To a user, an owner that has closed its end is a lost peer.
  [[nodiscard]] Error translate(const Error& error) const {
    if (error.kind() != ErrorKind::kClosed || context->closed()) return error;
    return PeerLost(std::string("peer lost: ") + error.what());
  }

  void on_closed(PipeEnd& /*pipe*/, const Error& reason) override {
    closed_ = translate(reason);
    context->transfer_clients.erase(url_);
    while (!open_.empty()) fail(open_.begin()->first, *closed_);
  }

  // What this throws ends the pipe, which fails the requests that are still open.
  void on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) override {
    WireReader in(incoming->metadata);
    const auto header = in.get<one_sided::Header>();
    pipe_->return_credit(*incoming);
    if (header.op < Op::kDone || header.op > Op::kLate || header.time.count() < 0 || header.time > kForEver)
      throw InvalidMessage("it is no owner of exposures");
    heard_time_ = header.time;
    heard_at_ = Clock::now();
    const auto found = open_.find(header.request);
    if (header.op != Op::kDone || found == open_.end()) pipe_->discard(incoming);
    if (found == open_.end()) return header.op == Op::kDone ? tell({Op::kFailed, header.request}) : void();
    const std::shared_ptr<Request> request = found->second;
    engine.dispose(request);
    request->valid_until = {};
    if (header.op == Op::kLate) {
      request->validity = std::min<Clock::duration>(2 * request->validity, context->config().peer_timeout);
      // By the release, the streams have done their work.
      return resend_after(request->sent.released, request);
    }
    if (header.op == Op::kFailed) {
      const auto kind = std::clamp(in.get<ErrorKind>(), ErrorKind::kTimedOut, ErrorKind::kRemote);
      return fail(header.request, Error(kind, fmt::format("on {}: {}", pipe_->peer_label(), in.get_text())));
    }
    if (target_mismatch(incoming->buffers, request->targets->targets))
      throw InvalidMessage("its answer does not fit the transfer");
    open_.erase(found);
    request->answer = incoming;
    receive_into(engine, pipe_, incoming, request->targets,
                 [this, self = shared_from_this(), request](const Failure& failure) {
                   engine.cancel_timer(request->deadline);
                   if (request->header.op == Op::kGet && !request->rest.empty())
                     tell({failure ? Op::kFailed : Op::kDone, request->header.request});
                   request->done(failure ? Failure(translate(*failure)) : failure);
                 });
  }

  /// Longer times would overflow the clock.
  static constexpr std::chrono::years kForEver{100};

  const std::string url_;
  std::shared_ptr<PipeEnd> pipe_;
  Failure closed_;
  std::uint64_t last_id_ = 0;
  Map<std::uint64_t, std::shared_ptr<Request>> open_;
  /// The owner's clock in its latest answer, and when that came.
  one_sided::OwnerTime heard_time_{};
  Clock::time_point heard_at_;
};

/// What a `Transfer` is a handle to. Constant once the owner has answered. Must not be dropped under the
/// lock.
struct PreparedTransfer {
  static Transfer handle(std::shared_ptr<PreparedTransfer> prepared) { return Transfer(std::move(prepared)); }

  ~PreparedTransfer() {
    if (id == 0 || client->engine.inherited()) return;
    const Engine::Lock lock(client->engine);
    client->tell({one_sided::Op::kForget, 0, id});
  }

  std::shared_ptr<TransferClient> client;
  std::uint64_t id = 0;
  Direction direction = Direction::kGet;
  std::vector<Buffer> buffers;
};

namespace {

/// Gives the owner's URL and the exposure's token.
std::pair<std::string, Nonce> parse_handle(std::string_view handle) {
  Nonce token{};
  const std::size_t mark = handle.rfind('#');
  bool valid = mark != std::string_view::npos && handle.size() - mark == 2 * token.size() + 1;
  for (std::size_t index = 0; valid && index < token.size(); ++index) {
    const char* digits = &handle[mark + 1 + 2 * index];
    valid = std::from_chars(digits, digits + 2, reinterpret_cast<std::uint8_t&>(token[index]), 16).ptr ==
            digits + 2;
  }
  if (!valid) throw InvalidArgument("that is not the handle of an exposure");
  return {std::string(handle.substr(0, mark)), token};
}

}  // namespace
}  // namespace tensorway::detail

namespace tensorway {

Future<Transfer> Context::prepare(std::string_view handle, Direction direction, std::span<const Piece> pieces,
                                  SendOptions options) {
  using namespace detail;
  ContextCore& core = alive(core_);
  const std::pair<std::string, Nonce> place = parse_handle(handle);
  const auto prepared = std::make_shared<PreparedTransfer>();
  prepared->direction = direction;
  std::vector<one_sided::PieceEntry> entries;
  for (const Piece& piece : pieces) {
    entries.push_back({piece.buffer, piece.offset, piece.local.size, piece.local.device});
    prepared->buffers.push_back(piece.local);
  }
  Envelope{{}, prepared->buffers}.check_limits(core.config());

  const auto list = std::make_shared<Buffer>(one_sided::buffer_of(std::move(entries)));
  const Buffer devices = one_sided::buffer_of(std::vector<Device>(pieces.size()));
  Promise<Transfer> promise(core.engine());
  Future<Transfer> future = promise.future();
  const auto request = std::make_shared<TransferClient::Request>();
  request->header.op = one_sided::Op::kPrepare;
  request->rest = chars_of(WireWriter().put(place.second).put(direction).bytes());
  request->buffers = {list.get(), 1};
  request->targets = std::make_shared<ReceiveTargets>(ReceiveTargets{{devices}});
  request->done = [&header = request->header, promise = std::move(promise), prepared, list,
                   devices](const Failure& failure) mutable {
    // Also after a failure, so that the owner forgets what it may have prepared.
    prepared->id = header.request;
    if (failure) return promise.fail(*failure);
    for (std::size_t index = 0; index < prepared->buffers.size(); ++index)
      prepared->buffers[index].target = one_sided::items_of<Device>(devices)[index];
    promise.succeed(PreparedTransfer::handle(prepared));
  };
  const Failure refused = with_room(core.engine(), options, [&] {
    core.engine().dispose(std::exchange(prepared->client, TransferClient::of(core, place.first)));
    return prepared->client->try_submit(request, options.timeout);
  });
  if (refused) {
    const Engine::Lock lock(core.engine());
    request->done(refused);
  }
  return future;
}

Operation<void> Transfer::post(std::string_view notice, SendOptions options) const {
  using namespace detail;
  if (notice.size() > kMaxNoticeBytes)
    throw InvalidMessage(
        fmt::format("a notice of {} bytes is over the limit of {}", notice.size(), kMaxNoticeBytes));
  const PreparedTransfer& prepared = alive(prepared_);
  TransferClient& client = *prepared.client;
  const bool gets = prepared.direction == Direction::kGet;
  const std::shared_ptr<StreamEvents> stream_events = client.context->record_stream_events(prepared.buffers);

  Promise<void> result(client.engine);
  Promise<void> release(client.engine);
  Operation<void> operation{result.future(), release.future()};
  const auto request = std::make_shared<TransferClient::Request>();
  request->header = {gets ? one_sided::Op::kGet : one_sided::Op::kPut, 0, prepared.id};
  request->rest = notice;
  if (!gets) request->buffers = prepared.buffers;
  request->targets = std::make_shared<ReceiveTargets>(gets ? ReceiveTargets{prepared.buffers, stream_events}
                                                           : ReceiveTargets{});
  request->sent.released = client.context->ready();
  request->done = [kept = prepared_, &sent = request->sent, result = std::move(result),
                   release = std::move(release)](const Failure& failure) mutable {
    one_sided::when_done(kept->client->engine, sent.released,
                         [release = std::move(release)]() mutable { release.succeed(); });
    result.settle(failure);
  };
  const auto submit = [&] {
    return client.try_submit(request, options.timeout, gets ? nullptr : stream_events);
  };
  const bool moved = std::ranges::any_of(prepared.buffers, storage_has_moved, &Buffer::owner);
  const Failure refused = moved ? storage_moved() : with_room(client.engine, options, submit);
  if (refused) {
    const Engine::Lock lock(client.engine);
    request->done(refused);
  }
  return operation;
}

}  // namespace tensorway
