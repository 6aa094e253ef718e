#include "tensorway/detail/context_core.h"

#include <fmt/format.h>
#include <malloc.h>
#include <sys/utsname.h>

#include <algorithm>
#include <fstream>

#include "buffer_cache.h"
#include "link/url_transport.h"
#include "pipe/pipe_core.h"
#include "tensorway/backend/background.h"
#include "tensorway/backend/offload.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/detail/metrics.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/network.h"

namespace tensorway::detail {
namespace {

constexpr std::chrono::seconds kMaxWaitForDevices{1};
constexpr Clock::duration kTrimInterval = std::chrono::seconds(2);
/// After a peer has left: long enough for the values that it owned here to be freed.
constexpr Clock::duration kHeapTrimDelay = std::chrono::milliseconds(250);

std::string host_id_of(const Config& config) {
  std::string id = config.host_id;
  if (id.empty()) std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

}  // namespace

void ListenerEnd::close() {
  if (!sink_) return;
  const std::shared_ptr<Sink> sink = std::move(sink_);
  for (const auto& address : addresses_) {
    address->on_pipe = {};
    address->remove_user();
  }
  context_->engine().dispose(context_->listeners_.extract(shared_from_this()).value());
  context_->engine().dispose(sink);
  sink->on_listener_closed();
}

std::shared_ptr<ContextCore> ContextCore::create(std::string name, Registry registry, Config config) {
  config.validate(registry);
  if (config.secret.empty()) config.secret = load_user_key().text;
  load_plugins(config, registry);
  registry.configure(config);
  std::erase_if(config.channels,
                [&](const std::string& name) { return !registry.channel(name).worthwhile(); });
  auto self = std::make_shared<ContextCore>(std::move(name), std::move(registry), std::move(config));
  self->engine().start();
  const Engine::Lock lock(self->engine());
  Promise<void> ready(self->engine());
  self->ready_ = ready.future();
  ready.succeed();
  self->schedule_cache_trim();
  return self;
}

ContextCore::ContextCore(std::string name, Registry registry, Config config)
    : name_(std::move(name)),
      registry_(std::move(registry)),
      config_(std::move(config)),
      host_id_(host_id_of(config_)),
      engine_(std::make_shared<EngineCore>(config_)),
      cache_(std::make_shared<BufferCache>(config_.buffer_cache)) {}

void ContextCore::schedule_cache_trim() {
  trim_timer_ = engine_->start_timer(kTrimInterval, [self = shared_from_this()] {
    self->engine_->defer([cache = self->cache_] { cache->trim(); });
    self->schedule_cache_trim();
  });
}

// Returns the heap's free pages to the system. A departed worker's tensors leave holes between small records
// that stay. glibc cannot reuse those holes for aligned blocks of the same size, and keeps them resident.
void ContextCore::schedule_heap_trim() {
  if (heap_timer_.serial != 0 || closed()) return;
  heap_timer_ = engine_->start_timer(kHeapTrimDelay, [this] {
    heap_timer_ = {};
    run_blocking(
        *engine_, [] { malloc_trim(0); }, [](const Failure& /*none*/) {});
  });
}

Buffer ContextCore::allocate(std::size_t size) {
  engine_->refuse_if_inherited();
  return cache_->allocate(size);
}

std::shared_ptr<StreamEvents> ContextCore::record_stream_events(std::span<const Buffer> buffers) const {
  if (std::ranges::all_of(buffers, &Device::is_cpu, &Buffer::device)) return nullptr;
  return StreamEvents::record(buffers, [this](DeviceType type) -> DeviceRuntime& {
    // No driver survives a fork.
    engine_->refuse_if_inherited();
    return registry_.driver(type);
  });
}

void ContextCore::refuse_if_closed() const {
  if (closed()) throw Closed("the context is closed");
}

std::shared_ptr<ListenerEnd> ContextCore::listen(std::string_view url,
                                                 std::shared_ptr<ListenerEnd::Sink> sink) {
  engine_->refuse_if_inherited();
  const std::string chosen(url.empty() ? listen_url(config_, default_host(config_)) : url);
  const Transport& transport = transport_for(*this, chosen);
  const Url asked = Url::parse(chosen);
  std::unique_ptr<Acceptor> acceptor = transport.listen(asked.address, config_);
  const auto listener = std::make_shared<ListenerEnd>();
  listener->url_ = asked.scheme + "://" + acceptor->address();
  LocalAlias alias = listen_on_alias(*this, Url::parse(listener->url_));

  const Engine::Lock lock(*engine_);
  refuse_if_closed();
  listener->context_ = shared_from_this();
  listener->sink_ = std::move(sink);
  const auto accept_on = [&](const Transport& by, std::unique_ptr<Acceptor> socket) {
    const auto address = std::make_shared<AuthListener>(*engine_, config_, by, std::move(socket));
    address->backlog_full = [&sink = *listener->sink_] { return sink.full(); };
    address->on_pipe = [this, &address = *address,
                        &sink = *listener->sink_](std::shared_ptr<HandshakeIo> io) {
      auto pipe = std::make_shared<PipeCore>(shared_from_this(), "");
      pipes_.emplace(pipe.get(), pipe);
      pipe->accept(address.shared_from_this(), std::move(io), sink.on_pipe(pipe));
    };
    return listener->addresses_.emplace_back(address);
  };
  const std::shared_ptr<AuthListener> port = accept_on(transport, std::move(acceptor));
  if (alias.acceptor) {
    accept_on(*alias.transport, std::move(alias.acceptor))->port_listener = port;
    port->add_user();
  }
  if (first_url_.empty()) first_url_ = listener->url();
  return *listeners_.insert(listener).first;
}

std::string ContextCore::url_beside_first_listener() {
  const Engine::Lock lock(*engine_);
  const Url first = Url::parse(first_url_);
  return first.host.empty() ? "" : Url::of(first.scheme, first.host).text();
}

void ContextCore::note_remote_peer(std::string_view url) {
  const std::vector<SocketAddress> addresses = parse_address(Url::parse(url).host, 0);
  if (!addresses.empty() && !addresses[0].is_loopback()) last_remote_peer_ = addresses[0].host();
}

std::string ContextCore::without_wildcard(std::string url) {
  const Url parts = Url::parse(url);
  if (parts.host != "0.0.0.0" && parts.host != "::") return url;
  std::string peer;
  if (const Engine::Lock lock(*engine_); config_.interface.empty()) peer = last_remote_peer_;
  std::string address = peer.empty() ? default_host(config_) : address_towards(peer);
  // The address stays loopback if this machine's name does not resolve.
  if (utsname machine{}; config_.interface.empty() && peer.empty() && uname(&machine) == 0)
    attempt(ErrorKind::kInvalidArgument, [&] { address = resolve_now(machine.nodename, 0).at(0).host(); });
  return Url::of(parts.scheme, address, parts.port).text();
}

std::vector<PeerMetrics> ContextCore::metrics() {
  if (!config_.metrics) return {};
  const Engine::Lock lock(*engine_);
  std::map<std::string, PeerMetrics> totals = past_metrics_;
  for (const auto& [key, pipe] : pipes_)
    add_metrics(totals[pipe->peer_label()], pipe->metrics(), /*ended=*/false);
  std::vector<PeerMetrics> peers;
  peers.reserve(totals.size());
  for (auto& [label, total] : totals) peers.push_back(std::move(total));
  return peers;
}

std::shared_ptr<PipeEnd> ContextCore::connect(std::string_view url, std::string peer,
                                              std::shared_ptr<PipeEnd::Sink> sink) {
  refuse_if_closed();
  const Transport& transport = transport_for(*this, url);
  auto pipe = std::make_shared<PipeCore>(
      shared_from_this(), peer.empty() ? std::string(url) : fmt::format("worker \"{}\" at {}", peer, url));
  const Url parts = Url::parse(url);
  LocalAlias alias = dial_alias(*this, parts);
  if (alias.connection) {
    pipe->dial(*alias.transport, alias.address, std::move(peer), std::move(sink),
               std::move(alias.connection));
    pipe->fall_back_to(url);
  } else {
    pipe->dial(transport, parts.address, std::move(peer), std::move(sink));
  }
  pipes_.emplace(pipe.get(), pipe);
  return pipe;
}

std::shared_ptr<AuthListener> ContextCore::side_listener(const Transport& transport) {
  refuse_if_closed();
  if (!side_listeners_.contains(&transport))
    side_listeners_[&transport] =
        std::make_shared<AuthListener>(*engine_, config_, transport, transport.listen({}, config_));
  return side_listeners_[&transport];
}

std::string ContextCore::job_interface(Reach distance) const {
  if (!config_.interface.empty()) return config_.interface;
  const std::vector<SocketAddress> own = parse_address(Url::parse(first_url_).host, 0);
  if (own.empty() || (own[0].is_loopback() && distance == Reach::kNetwork)) return {};
  return interface_with(own[0].host());
}

void ContextCore::log_once(LogLevel level, std::string key, std::string text) {
  if (logged_.insert(std::move(key)).second) engine_->log(level, std::move(text));
}

void ContextCore::forget(PipeCore& pipe) {
  if (!pipe.peer_name().empty()) {
    add_metrics(past_metrics_[pipe.peer_name()], pipe.metrics(), /*ended=*/true);
    schedule_heap_trim();
  }
  engine_->dispose(std::move(pipes_.extract(&pipe).mapped()));
  if (pipes_.empty()) drained_promise_.succeed();
}

void ContextCore::notify_at_close(std::weak_ptr<PipeEnd::Sink> sink) {
  std::erase_if(close_observers_, [](const auto& earlier) { return earlier.expired(); });
  close_observers_.push_back(std::move(sink));
}

void ContextCore::close() {
  {
    const Engine::Lock lock(*engine_);
    if (!closed()) {
      drained_promise_ = Promise<void>(*engine_);
      drained_ = drained_promise_.future();
      engine_->cancel_timer(trim_timer_);
      engine_->cancel_timer(heap_timer_);
      // Each of these takes itself off its list, so walk copies.
      for (const auto& listener : std::set(listeners_)) listener->close();
      const Closed reason("the context was closed");
      for (const auto& [key, pipe] : std::map(pipes_)) pipe->close(reason);
      for (const auto& observer : std::exchange(close_observers_, {})) {
        std::shared_ptr<PipeEnd::Sink> sink = observer.lock();
        if (sink) sink->on_context_closed(reason);
        engine_->dispose(std::move(sink));
      }
      for (const auto& [transport, listener] : std::exchange(side_listeners_, {})) listener->remove_user();
      if (pipes_.empty()) drained_promise_.succeed();
    }
  }
  drained_.wait();
  engine_->stop();
  cache_->close();
  if (device_memory_returned_.exchange(true)) return;
  // The pipes' device memory returns to the cache only once their peers have unmapped it. The wait is
  // limited, because a peer may be frozen, and a device's work may never end.
  const Clock::time_point end = Clock::now() + kMaxWaitForDevices;
  await_background(kMaxWaitForDevices);
  registry_.empty_device_caches(end - Clock::now());
}

void ContextCore::empty_cache() {
  engine_->refuse_if_inherited();
  cache_->empty();
  registry_.empty_device_caches({});
}

}  // namespace tensorway::detail
