#include "tensorway/backend/io.h"

#include "addresses.h"
#include "engine/reactor.h"
#include "tensorway/detail/engine_core.h"

namespace tensorway {
namespace {

detail::Reactor& reactor_of(Engine& engine) { return detail::EngineCore::of(engine).reactor(); }

}  // namespace

/// Outlives its `FdWatch` until libuv has let go of it.
struct FdWatch::Handle {
  static void on_poll(uv_poll_t* poll, int status, int events) noexcept {
    Handle& self = *static_cast<Handle*>(poll->data);
    self.reactor.note_event();
    if (status == 0) return self.on_ready({(events & UV_READABLE) != 0, (events & UV_WRITABLE) != 0});
    // libuv has stopped the watch; it has to go on until its owner says otherwise.
    self.apply();
    self.on_ready({true, true});
  }

  void apply() {
    uv_poll_start(&poll, (wanted.read ? UV_READABLE : 0) | (wanted.write ? UV_WRITABLE : 0), on_poll);
  }

  detail::Reactor& reactor;
  int hot;
  Callback<void(Readiness)> on_ready;
  Readiness wanted{};
  uv_poll_t poll{};
};

FdWatch::FdWatch(Engine& engine, int fd, Heat heat, Callback<void(Readiness)> on_ready) {
  auto handle =
      std::make_unique<Handle>(Handle{reactor_of(engine), heat == Heat::kHot ? 1 : 0, std::move(on_ready)});
  if (const int status = uv_poll_init(handle->reactor.loop(), &handle->poll, fd); status != 0) {
    throw Overloaded(std::string("cannot watch a descriptor: ") + uv_strerror(status));
  }
  handle_ = handle.release();
  handle_->poll.data = handle_;
  handle_->reactor.count_hot(handle_->hot);
}

FdWatch::~FdWatch() {
  handle_->reactor.count_hot(-handle_->hot);
  handle_->reactor.note_change();
  uv_close(reinterpret_cast<uv_handle_t*>(&handle_->poll),
           [](uv_handle_t* closed) { delete static_cast<Handle*>(closed->data); });
}

void FdWatch::want(Readiness events) {
  if (std::exchange(handle_->wanted, events) == events) return;
  handle_->apply();
  if (events.read || events.write) handle_->reactor.note_change();
}

void add_pollable(Engine& engine, Pollable& source) { reactor_of(engine).add(source); }
void remove_pollable(Engine& engine, Pollable& source) { reactor_of(engine).remove(source); }
void rearm_pollables(Engine& engine) { reactor_of(engine).mark_unarmed(); }

/// Outlives its `Resolver` until libuv has let go of it.
struct Resolver::Request {
  static void on_resolved(uv_getaddrinfo_t* lookup, int status, addrinfo* found) noexcept {
    const std::unique_ptr<Request> self(static_cast<Request*>(lookup->data));
    std::vector<SocketAddress> addresses = detail::addresses_in(found);
    uv_freeaddrinfo(found);
    if (self->owner == nullptr) return;
    self->owner->request_ = nullptr;
    self->done(std::move(addresses), status == 0 ? "" : uv_strerror(status));
  }

  Resolver* owner;
  Done done;
  uv_getaddrinfo_t lookup{};
};

Resolver::Resolver(Engine& engine, const std::string& host, int port, Done done) {
  auto request = std::make_unique<Request>(Request{this, std::move(done)});
  request->lookup.data = request.get();
  const addrinfo hints = detail::stream_hints(0);
  const int status = uv_getaddrinfo(reactor_of(engine).loop(), &request->lookup, Request::on_resolved,
                                    host.c_str(), std::to_string(port).c_str(), &hints);
  if (status != 0) throw InvalidArgument("cannot resolve \"" + host + "\": " + uv_strerror(status));
  request_ = request.release();
  reactor_of(engine).note_change();
}

Resolver::~Resolver() {
  if (request_ == nullptr) return;
  request_->owner = nullptr;
  uv_cancel(reinterpret_cast<uv_req_t*>(&request_->lookup));
}

}  // namespace tensorway
