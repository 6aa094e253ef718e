// The end that gets and puts.

#include <fmt/format.h>

#include <charconv>
#include <thread>

#include "one_sided/protocol.h"
#include "tensorway/backend/offload.h"
#include "tensorway/context.h"
#include "tensorway/detail/handle.h"

namespace tensorway::detail {

/// A context's pipe to one owner, and its open requests. Owned by the progress lock.
class Visitor final : public PipeEnd::Sink, public std::enable_shared_from_this<Visitor> {
 public:
  /// Must not be dropped under the lock.
  struct Request {
    one_sided::Note note;
    /// What follows the note in the metadata.
    std::string rest;
    /// What is sent, which `take` keeps alive.
    std::span<const Buffer> buffers;
    /// Takes the `kDone`, and is to call `done` once.
    Callback<void(std::shared_ptr<Incoming> answer, Completion done)> take;
    Completion done;
    bool confirms = false;
    Engine::TimerId deadline{};
    /// The latest send.
    Operation<void> sent;
    /// The `kDone`, while it is being received.
    std::shared_ptr<Incoming> answer;
    /// Of a put: how long after it is sent it may start to land, and when that ends.
    Clock::duration validity = std::chrono::milliseconds(500);
    Clock::time_point valid_until;
  };

  static std::shared_ptr<Visitor> of(ContextCore& context, const std::string& url) {
    if (const auto found = context.visitors.find(url); found != context.visitors.end()) return found->second;
    auto visitor = std::make_shared<Visitor>(context.shared_from_this(), url);
    visitor->pipe = context.connect(url, "", visitor);
    return context.visitors[url] = visitor;
  }

  Visitor(std::shared_ptr<ContextCore> owner, std::string url)
      : context(std::move(owner)), engine(context->engine()), url_(std::move(url)) {}

  std::uint64_t next_id() { return ++last_id_; }

  /// `marks` are those of the request's buffers.
  void ask(const std::shared_ptr<Request>& request, Timeout timeout,
           const std::shared_ptr<Marks>& marks = {}) {
    const std::uint64_t id = request->note.request;
    open_.emplace(id, request);
    send(*request, timeout, marks);
    // After the send's timer, so that a put's buffers are taken back first.
    if (!timeout || !open_.contains(id)) return;
    request->deadline = engine.start_timer(*timeout, [this, id, &request = *request] {
      const TimedOut late("timed out waiting for " + pipe->peer_label());
      if (request.answer) return pipe->stop_receiving(request.answer, late);
      fail(id, late);
    });
  }

  void tell(const one_sided::Note& note) {
    pipe->send({bytes_of(note), {}, kNoLane, Traffic::kReply}, {}, {});
  }

  const std::shared_ptr<ContextCore> context;
  Engine& engine;
  std::shared_ptr<PipeEnd> pipe;

 private:
  void send(Request& request, Timeout timeout, const std::shared_ptr<Marks>& marks) {
    if (request.note.verb == one_sided::Verb::kPut && !closed_) {
      // Longer ones would overflow the clock.
      const Clock::duration left = std::min<Clock::duration>(timeout.value_or(kForEver), kForEver);
      const Clock::time_point now = Clock::now();
      request.valid_until = now + std::min(request.validity, left);
      request.note.time = least_owner_time(request.valid_until);
      if (timeout) request.note.deadline = least_owner_time(now + left);
    }
    WireWriter metadata;
    metadata.put(request.note).append(std::as_bytes(std::span(request.rest)));
    const auto on_failure = [weak = weak_from_this(), id = request.note.request](const Error& error) {
      if (const auto self = weak.lock()) {
        self->engine.dispose(self);
        self->fail(id, self->closed_.value_or(error));
      }
    };
    request.sent = pipe->send({metadata.bytes(), request.buffers, kNoLane, Traffic::kOrdinary, marks},
                              timeout, on_failure);
  }

  /// What the owner's clock is sure to show at that time.
  [[nodiscard]] one_sided::OwnerTime least_owner_time(Clock::time_point then) const {
    constexpr int kWorstDrift = 1000;
    const Clock::duration since = then - heard_at_;
    return heard_time_ + since - since / kWorstDrift;
  }

  /// For a put that the owner has dropped. Its streams have done their work by the release.
  void send_again(const std::shared_ptr<Request>& request) {
    request->valid_until = {};
    request->validity = std::min<Clock::duration>(2 * request->validity, context->config().peer_timeout);
    send_after(request->sent.released, request);
  }

  void send_after(const Future<void>& earlier, const std::shared_ptr<Request>& request) {
    engine.defer([self = shared_from_this(), request, earlier] {
      FutureAccess::on_unlock(earlier, [self, request](const Future<void>& /*done*/) {
        const Engine::Lock lock(self->engine);
        if (!self->open_.contains(request->note.request)) return;
        if (const Future<void> room = self->pipe->room_later(); room.valid())
          return self->send_after(room, request);
        const Engine::TimerId& deadline = request->deadline;
        self->send(*request, deadline.serial != 0 ? Timeout(deadline.when - Clock::now()) : Timeout(), {});
      });
    });
  }

  void fail(std::uint64_t id, const Error& error) {
    const auto node = open_.extract(id);
    if (node.empty()) return;
    const std::shared_ptr<Request>& request = node.mapped();
    engine.cancel_timer(request->deadline);
    engine.dispose(request);
    // Also one that was sent again, whose timer may be the later one.
    if (request->sent.result.valid()) pipe->expire(request->sent.result);
    if (Clock::now() >= request->valid_until) return request->done(error);
    failing_.emplace(request->valid_until, std::pair(request, error));
    if (!std::exchange(sleeping_, true)) fail_when_invalid();
  }

  /// A task sleeps for this, because a context that closes waits for its tasks and not for its timers.
  void fail_when_invalid() {
    run_blocking(
        engine, [until = failing_.begin()->first] { std::this_thread::sleep_until(until); },
        [self = shared_from_this()](const Failure& /*none*/) {
          while (!self->failing_.empty() && self->failing_.begin()->first <= Clock::now()) {
            const auto [request, error] = self->failing_.extract(self->failing_.begin()).mapped();
            self->engine.dispose(request);
            request->done(error);
          }
          self->sleeping_ = !self->failing_.empty();
          if (self->sleeping_) self->fail_when_invalid();
        });
  }

  /// The owner's goodbye, as a user should hear it.
  [[nodiscard]] Error translate(const Error& error) const {
    if (error.kind() != ErrorKind::kClosed || context->closed()) return error;
    return PeerLost(std::string("peer lost: ") + error.what());
  }

  void on_open(PipeEnd& /*pipe*/) override {}

  void on_closed(PipeEnd& /*pipe*/, const Error& reason) override {
    closed_ = translate(reason);
    context->visitors.erase(url_);
    while (!open_.empty()) fail(open_.begin()->first, *closed_);
  }

  void on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) override {
    WireReader in(incoming->metadata);
    const auto note = in.get<one_sided::Note>();
    pipe->return_credit(*incoming);
    if (note.verb < one_sided::Verb::kDone || note.verb > one_sided::Verb::kLate || note.time.count() < 0 ||
        note.time > kForEver) {
      throw InvalidMessage("it is no owner of exposures");
    }
    heard_time_ = note.time;
    heard_at_ = Clock::now();
    if (note.verb != one_sided::Verb::kDone || !open_.contains(note.request)) pipe->discard(incoming);
    const auto found = open_.find(note.request);
    if (found == open_.end()) {
      if (note.verb == one_sided::Verb::kDone) tell({one_sided::Verb::kFailed, 0, note.request});
      return;
    }
    const std::shared_ptr<Request> request = found->second;
    engine.dispose(request);
    if (note.verb == one_sided::Verb::kLate) return send_again(request);
    request->valid_until = {};
    if (note.verb == one_sided::Verb::kFailed) {
      const auto kind = std::clamp(in.get<ErrorKind>(), ErrorKind::kTimedOut, ErrorKind::kRemote);
      return fail(note.request, Error(kind, fmt::format("on {}: {}", pipe->peer_label(), in.get_text())));
    }
    // Until this has returned, what it throws must still fail the request.
    request->take(incoming, [self = shared_from_this(), request, note](const Failure& failure) {
      self->engine.cancel_timer(request->deadline);
      if (request->confirms)
        self->tell({failure ? one_sided::Verb::kFailed : one_sided::Verb::kDone, 0, note.request});
      request->done(failure ? Failure(self->translate(*failure)) : failure);
    });
    request->answer = std::move(incoming);
    open_.erase(note.request);
  }

  static constexpr std::chrono::years kForEver{100};

  const std::string url_;
  Failure closed_;
  std::uint64_t last_id_ = 0;
  Map<std::uint64_t, std::shared_ptr<Request>> open_;
  /// The owner's clock in its latest answer, and when that came.
  one_sided::OwnerTime heard_time_{};
  Clock::time_point heard_at_;
  /// Puts that have failed but could still start to land, by when that ends.
  std::multimap<Clock::time_point, std::pair<std::shared_ptr<Request>, Error>> failing_;
  bool sleeping_ = false;
};

/// Constant once the owner has answered. Must not be dropped under the lock.
struct PreparedTransfer {
  static Transfer handle(std::shared_ptr<PreparedTransfer> prepared) { return Transfer(std::move(prepared)); }

  ~PreparedTransfer() {
    if (!visitor || visitor->engine.inherited()) return;
    const Engine::Lock lock(visitor->engine);
    visitor->tell({one_sided::Verb::kForget, 0, 0, id});
  }

  std::shared_ptr<Visitor> visitor;
  std::uint64_t id = 0;
  Direction direction = Direction::kGet;
  std::vector<Buffer> buffers;
};

namespace {

std::pair<std::string, Nonce> parse_handle(std::string_view handle) {
  Nonce token{};
  const std::size_t mark = handle.rfind('#');
  bool valid = mark != std::string_view::npos && handle.size() - mark == 2 * token.size() + 1;
  for (std::size_t index = 0; valid && index < token.size(); ++index) {
    const char* digits = &handle[mark + 1 + 2 * index];
    std::uint8_t byte = 0;
    valid = std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    token[index] = std::byte{byte};
  }
  if (!valid) throw InvalidArgument("that is not the handle of an exposure");
  return {std::string(handle.substr(0, mark)), token};
}

}  // namespace
}  // namespace tensorway::detail

namespace tensorway {

Future<Transfer> Context::prepare(std::string_view handle, Direction direction, std::span<const Piece> pieces,
                                  SendOptions options) {
  namespace wire = detail::one_sided;
  detail::ContextCore& core = detail::alive(core_);
  const std::pair<std::string, Nonce> place = detail::parse_handle(handle);
  const auto prepared = std::make_shared<detail::PreparedTransfer>();
  prepared->direction = direction;
  std::vector<wire::Stretch> stretches;
  for (const Piece& piece : pieces) {
    stretches.push_back({piece.buffer, piece.offset, piece.local.size, piece.local.device});
    prepared->buffers.push_back(piece.local);
  }
  const detail::Envelope trial{{}, prepared->buffers};
  trial.check();
  trial.check_limits(core.config());
  const auto list = std::make_shared<Buffer>(wire::buffer_of(std::move(stretches)));

  const auto promise = std::make_shared<detail::Promise<Transfer>>(core.engine());
  Future<Transfer> future = promise->future();
  const auto request = std::make_shared<detail::Visitor::Request>();
  request->done = [promise, prepared](const Failure& failure) {
    failure ? promise->fail(*failure) : promise->succeed(detail::PreparedTransfer::handle(prepared));
  };
  request->rest = chars_of(WireWriter().put(place.second).put(direction).bytes());
  request->buffers = {list.get(), 1};
  request->take = [prepared, list](std::shared_ptr<detail::Incoming> answer, Completion done) {
    auto keep = [prepared, done = std::move(done)](std::span<const Device> devices, const Failure& failure) {
      for (std::size_t index = 0; !failure && index < devices.size(); ++index)
        prepared->buffers[index].target = devices[index];
      done(failure);
    };
    wire::land_items<Device>(prepared->visitor->engine, prepared->visitor->pipe, std::move(answer),
                             prepared->buffers.size(), std::move(keep));
  };
  const Failure refused = detail::with_room(core.engine(), options, [&] {
    const std::shared_ptr<detail::Visitor> visitor = detail::Visitor::of(core, place.first);
    if (Future<void> room = visitor->pipe->room(options.timeout); room.valid()) return room;
    prepared->visitor = visitor;
    prepared->id = visitor->next_id();
    request->note = {wire::Verb::kPrepare, 0, prepared->id};
    visitor->ask(request, options.timeout);
    return Future<void>();
  });
  if (refused) {
    const Engine::Lock lock(core.engine());
    promise->fail(*refused);
  }
  return future;
}

Operation<void> Transfer::post(std::string_view notice, SendOptions options) const {
  namespace wire = detail::one_sided;
  if (notice.size() > kMaxNoticeBytes)
    throw InvalidMessage(
        fmt::format("a notice of {} bytes is over the limit of {}", notice.size(), kMaxNoticeBytes));
  const detail::PreparedTransfer& prepared = detail::alive(prepared_);
  detail::Visitor& visitor = *prepared.visitor;
  const bool gets = prepared.direction == Direction::kGet;
  const std::shared_ptr<detail::Marks> marks = visitor.context->mark_streams(prepared.buffers);
  std::shared_ptr<const detail::Landing> landing = std::make_shared<detail::Landing>(
      detail::Landing{gets ? prepared.buffers : std::vector<Buffer>(), gets ? marks : nullptr});

  detail::Promise<void> promise(visitor.engine);
  detail::Promise<void> release(visitor.engine);
  Operation<void> operation{promise.future(), release.future()};
  const auto request = std::make_shared<detail::Visitor::Request>();
  request->rest = notice;
  if (!gets) request->buffers = prepared.buffers;
  request->confirms = gets && !notice.empty();
  request->done = [&engine = visitor.engine, &sent = request->sent, promise = std::move(promise),
                   release = std::move(release)](const Failure& failure) mutable {
    if (!sent.released.valid() || sent.released.done()) {
      release.succeed();
    } else {
      engine.defer([&engine, released = sent.released, release = std::move(release)]() mutable {
        detail::FutureAccess::on_unlock(
            released, [&engine, release = std::move(release)](const Future<void>& /*done*/) mutable {
              const Engine::Lock lock(engine);
              release.succeed();
            });
      });
    }
    promise.settle(failure);
  };
  request->take = [kept = prepared_, landing](std::shared_ptr<detail::Incoming> answer, Completion done) {
    if (detail::misfit(answer->buffers, landing->targets))
      throw InvalidMessage("its answer does not fit the transfer");
    detail::land(kept->visitor->engine, kept->visitor->pipe, std::move(answer), landing, std::move(done));
  };
  const auto ask = [&] {
    if (Future<void> room = visitor.pipe->room(options.timeout); room.valid()) return room;
    request->note = {gets ? wire::Verb::kGet : wire::Verb::kPut, 0, visitor.next_id(), prepared.id};
    visitor.ask(request, options.timeout, gets ? nullptr : marks);
    return Future<void>();
  };
  Failure refused = detail::check_storages(prepared.buffers);
  if (!refused) refused = detail::with_room(visitor.engine, options, ask);
  if (refused) {
    const Engine::Lock lock(visitor.engine);
    request->done(refused);
  }
  return operation;
}

}  // namespace tensorway
