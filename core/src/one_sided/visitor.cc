// The end that gets and puts.

#include <fmt/format.h>

#include <charconv>

#include "one_sided/protocol.h"
#include "tensorway/context.h"
#include "tensorway/detail/handle.h"

namespace tensorway::detail {

/// A context's pipe to one owner, and its open requests. Owned by the progress lock.
class Visitor final : public PipeEnd::Sink, public std::enable_shared_from_this<Visitor> {
 public:
  /// Must not be dropped under the lock.
  struct Request {
    /// Takes the `kDone`, and is to call `done` once.
    Callback<void(std::shared_ptr<Incoming> answer, Completion done)> take;
    Completion done;
    bool confirms = false;
    Engine::TimerId deadline{};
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

  /// Gives the release of the envelope's buffers.
  Future<void> ask(std::uint64_t id, const Envelope& envelope, Timeout timeout,
                   const std::shared_ptr<Request>& request) {
    open_.emplace(id, request);
    const auto on_failure = [weak = weak_from_this(), id](const Error& error) {
      if (const auto self = weak.lock()) {
        self->engine.dispose(self);
        self->fail(id, self->closed_.value_or(error));
      }
    };
    Future<void> released = pipe->send(envelope, timeout, on_failure).released;
    // After the send's timer, so that a put's buffers are taken back first.
    if (timeout && open_.contains(id)) {
      request->deadline = engine.start_timer(*timeout, [this, id] {
        fail(id, TimedOut(fmt::format("timed out waiting for {}; a put may still take effect",
                                      pipe->peer_label())));
      });
    }
    return released;
  }

  void tell(const one_sided::Note& note) {
    pipe->send({bytes_of(note), {}, kNoLane, Traffic::kReply}, {}, {});
  }

  const std::shared_ptr<ContextCore> context;
  Engine& engine;
  std::shared_ptr<PipeEnd> pipe;

 private:
  std::shared_ptr<Request> take(std::uint64_t id) {
    const auto node = open_.extract(id);
    if (node.empty()) return nullptr;
    engine.cancel_timer(node.mapped()->deadline);
    engine.dispose(node.mapped());
    return node.mapped();
  }

  void fail(std::uint64_t id, const Error& error) {
    if (const std::shared_ptr<Request> request = take(id)) request->done(error);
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
    if (note.verb == one_sided::Verb::kFailed) {
      const auto kind = std::clamp(in.get<ErrorKind>(), ErrorKind::kTimedOut, ErrorKind::kRemote);
      fail(note.request, Error(kind, fmt::format("on {}: {}", pipe->peer_label(), in.get_text())));
    } else if (note.verb != one_sided::Verb::kDone) {
      throw InvalidMessage("it is no owner of exposures");
    }
    const auto found = open_.find(note.request);
    if (found == open_.end()) {
      pipe->discard(incoming);
      if (note.verb == one_sided::Verb::kDone) tell({one_sided::Verb::kFailed, 0, note.request});
      return;
    }
    // Until this has returned, what it throws must still fail the request.
    const std::shared_ptr<Request> request = found->second;
    request->take(std::move(incoming), [self = shared_from_this(), request, note](const Failure& failure) {
      if (request->confirms)
        self->tell({failure ? one_sided::Verb::kFailed : one_sided::Verb::kDone, 0, note.request});
      request->done(failure ? Failure(self->translate(*failure)) : failure);
    });
    take(note.request);
  }

  const std::string url_;
  Failure closed_;
  std::uint64_t last_id_ = 0;
  Map<std::uint64_t, std::shared_ptr<Request>> open_;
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
  const Buffer list = wire::buffer_of(std::move(stretches));

  const auto promise = std::make_shared<detail::Promise<Transfer>>(core.engine());
  Future<Transfer> future = promise->future();
  const auto request = std::make_shared<detail::Visitor::Request>();
  request->done = [promise, prepared](const Failure& failure) {
    failure ? promise->fail(*failure) : promise->succeed(detail::PreparedTransfer::handle(prepared));
  };
  request->take = [prepared](std::shared_ptr<detail::Incoming> answer, Completion done) {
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
    WireWriter note;
    note.put(wire::Note{wire::Verb::kPrepare, 0, prepared->id}).put(place.second).put(direction);
    visitor->ask(prepared->id, {note.bytes(), {&list, 1}}, options.timeout, request);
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
  Operation<void> operation{promise.future(), visitor.context->ready()};
  const auto request = std::make_shared<detail::Visitor::Request>();
  request->confirms = gets && !notice.empty();
  detail::Promise<void> unwritten(visitor.engine);
  if (gets) operation.released = unwritten.future();
  request->done = [promise = std::move(promise),
                   unwritten = std::move(unwritten)](const Failure& failure) mutable {
    unwritten.succeed();
    promise.settle(failure);
  };
  request->take = [kept = prepared_, landing](std::shared_ptr<detail::Incoming> answer, Completion done) {
    if (detail::misfit(answer->buffers, landing->targets))
      throw InvalidMessage("its answer does not fit the transfer");
    detail::land(kept->visitor->engine, kept->visitor->pipe, std::move(answer), landing, std::move(done));
  };
  const Failure refused = detail::with_room(visitor.engine, options, [&] {
    if (Future<void> room = visitor.pipe->room(options.timeout); room.valid()) return room;
    const std::uint64_t id = visitor.next_id();
    WireWriter note;
    note.put(wire::Note{gets ? wire::Verb::kGet : wire::Verb::kPut, 0, id, prepared.id})
        .append(std::as_bytes(std::span(notice)));
    if (gets) {
      visitor.ask(id, {note.bytes(), {}}, options.timeout, request);
    } else {
      operation.released =
          visitor.ask(id, {note.bytes(), prepared.buffers, kNoLane, detail::Traffic::kOrdinary, marks},
                      options.timeout, request);
    }
    return Future<void>();
  });
  if (refused) {
    const Engine::Lock lock(visitor.engine);
    request->done(refused);
  }
  return operation;
}

}  // namespace tensorway
