#include "tensorway/context.h"

#include <set>

#include "pipe/pipe_impl.h"
#include "tensorway/detail/handle.h"

namespace tensorway {

/// What a `Listener` is a handle to: the pipes that wait to be accepted. Owned by the progress lock.
class detail::Backlog final : public ListenerEnd::Sink, public std::enable_shared_from_this<Backlog> {
 public:
  explicit Backlog(std::shared_ptr<ContextCore> context) : context_(std::move(context)), waiting_(engine()) {}

  [[nodiscard]] Engine& engine() const { return context_->engine(); }

  Future<Pipe> accept(Timeout timeout) {
    const Engine::Lock lock(engine());
    if (closed_) return Promise<Pipe>::failed(engine(), *closed_);
    Future<Pipe> pipe =
        waiting_.join(timeout, [this] { return "timed out waiting for a peer on " + end->url(); });
    hand_out();
    return pipe;
  }

  /// Set before the listener is handed to its user.
  std::shared_ptr<ListenerEnd> end;

 private:
  static constexpr std::size_t kMaxWaitingPipes = 1024;

  [[nodiscard]] bool full() const override { return setting_up_.size() + ready_.size() >= kMaxWaitingPipes; }

  std::shared_ptr<PipeEnd::Sink> on_pipe(std::shared_ptr<PipeEnd> pipe) override {
    // A pipe that is being set up is closed with the listener, so this outlives the call.
    auto impl = std::make_shared<PipeImpl>(context_, [this](PipeImpl& which, bool open) {
      setting_up_.erase(which.shared_from_this());
      if (open) ready_.push_back(which.shared_from_this());
      hand_out();
    });
    impl->attach(std::move(pipe));
    return *setting_up_.insert(std::move(impl)).first;
  }

  void on_listener_closed() override {
    closed_ = Closed("the listener was closed");
    waiting_.fail_all(*closed_);
    for (const auto& impl : std::exchange(setting_up_, {})) impl->close_locked();
    for (const auto& impl : std::exchange(ready_, {})) impl->close_locked();
  }

  void hand_out() {
    for (; !ready_.empty() && !waiting_.empty(); ready_.pop_front())
      waiting_.take_first().succeed(ready_.front()->handle());
  }

  const std::shared_ptr<ContextCore> context_;
  WaiterQueue<Pipe> waiting_;
  std::set<std::shared_ptr<PipeImpl>> setting_up_;
  Deque<std::shared_ptr<PipeImpl>> ready_;
  Failure closed_;
};

using detail::alive;

Listener& Listener::operator=(Listener&& other) noexcept {
  Listener taken(std::move(other));
  std::swap(backlog_, taken.backlog_);
  return *this;
}

Listener::~Listener() {
  if (backlog_ && !backlog_->engine().inherited()) close();
}

const std::string& Listener::url() const { return alive(backlog_).end->url(); }

Future<Pipe> Listener::accept(Timeout timeout) { return alive(backlog_).accept(timeout); }

void Listener::close() {
  if (!backlog_) return;
  const Engine::Lock lock(backlog_->engine());
  backlog_->end->close();
}

Context::Context(Registry registry, Config config)
    : core_(detail::ContextCore::create("", std::move(registry), std::move(config))) {}

Context& Context::operator=(Context&& other) noexcept {
  Context taken(std::move(other));
  std::swap(core_, taken.core_);
  std::swap(borrowed_, taken.borrowed_);
  return *this;
}

Context::~Context() {
  if (core_ && !core_->engine().inherited()) close();
}

Listener Context::listen(std::string_view url) {
  auto backlog = std::make_shared<detail::Backlog>(alive(core_).shared_from_this());
  backlog->end = core_->listen(url, backlog);
  return Listener(std::move(backlog));
}

Pipe Context::connect(std::string_view url) {
  std::shared_ptr<detail::PipeImpl> impl;
  {
    const Engine::Lock lock(alive(core_).engine());
    impl = std::make_shared<detail::PipeImpl>(core_);
    impl->attach(core_->connect(url, "", impl));
  }
  return impl->handle();
}

Buffer Context::allocate(std::size_t size) { return alive(core_).allocate(size); }

void Context::empty_cache() { alive(core_).empty_cache(); }

std::vector<PeerMetrics> Context::metrics() const { return alive(core_).metrics(); }

const Config& Context::config() const { return alive(core_).config(); }
const Registry& Context::registry() const { return alive(core_).registry(); }

void Context::close() {
  if (core_ && !borrowed_) std::shared_ptr(core_)->close();
}

}  // namespace tensorway
