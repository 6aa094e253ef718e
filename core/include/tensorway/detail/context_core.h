#pragma once

#include <set>

#include "tensorway/backend/process.h"
#include "tensorway/context.h"
#include "tensorway/detail/engine_core.h"
#include "tensorway/detail/pipe_end.h"

namespace tensorway::detail {

class BufferCache;
class AuthListener;
class PipeCore;
class Regions;
class TransferClient;

/// Accepts pipes at one address. Owned by the progress lock, and by its context until `close`.
class ListenerEnd : public std::enable_shared_from_this<ListenerEnd> {
 public:
  class Sink {
   public:
    virtual ~Sink() = default;
    /// Gives the sink of a pipe that has got through the handshake and begins its set-up.
    virtual std::shared_ptr<PipeEnd::Sink> on_pipe(std::shared_ptr<PipeEnd> pipe) = 0;
    virtual void on_listener_closed() = 0;
    /// While this is true, new pipes are refused.
    [[nodiscard]] virtual bool full() const { return false; }
  };

  /// Repeatable.
  void close();
  /// Constant.
  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  friend class ContextCore;

  std::shared_ptr<ContextCore> context_;
  /// At the URL, and at its local alias if it has one.
  std::vector<std::shared_ptr<AuthListener>> addresses_;
  std::shared_ptr<Sink> sink_;
  std::string url_;
};

/// What a `Context` is a handle to. Owned by the progress lock; it keeps itself alive until `close`.
class ContextCore : public std::enable_shared_from_this<ContextCore> {
 public:
  /// Peers see `name` as `PipeEnd::peer_name`.
  static std::shared_ptr<ContextCore> create(std::string name, Registry registry, Config config);
  ContextCore(std::string name, Registry registry, Config config);

  // Constant, or safe without the lock.

  [[nodiscard]] EngineCore& engine() const { return *engine_; }
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Registry& registry() const { return registry_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  /// Equal for processes that share a kernel.
  [[nodiscard]] const std::string& host_id() const { return host_id_; }
  /// A future that has succeeded.
  [[nodiscard]] const Future<void>& ready() const { return ready_; }

  // Without the lock.

  Buffer allocate(std::size_t size);
  void empty_cache();
  /// Records an event on each stream of `buffers`, which must be the device drivers' own handles.
  [[nodiscard]] std::shared_ptr<StreamEvents> record_stream_events(std::span<const Buffer> buffers) const;
  std::shared_ptr<ListenerEnd> listen(std::string_view url, std::shared_ptr<ListenerEnd::Sink> sink);
  /// The first listener's URL with port 0. Empty if there has been none, or its URL has no port.
  std::string url_beside_first_listener();
  /// `url`, with an address that peers can dial if it has a wildcard.
  std::string without_wildcard(std::string url);
  [[nodiscard]] Context borrow() { return Context(shared_from_this()); }
  std::vector<PeerMetrics> metrics();
  void close();

  // Under the lock.

  /// Unless `peer` is empty, the context at `url` must have that name. `sink` is not called before this
  /// returns.
  std::shared_ptr<PipeEnd> connect(std::string_view url, std::string peer,
                                   std::shared_ptr<PipeEnd::Sink> sink);

  [[nodiscard]] bool closed() const { return drained_.valid(); }
  /// Where this context takes side connections over `transport`.
  std::shared_ptr<AuthListener> side_listener(const Transport& transport);
  /// As `ChannelHost::job_interface`, for a peer at `distance`.
  [[nodiscard]] std::string job_interface(Reach distance) const;
  /// Logs `text` unless it has logged something under `key` before.
  void log_once(LogLevel level, std::string key, std::string text);
  /// Remembers the address of a peer that has dialled in, for `without_wildcard`.
  void note_remote_peer(std::string_view url);
  void forget(PipeCore& pipe);
  /// Tells `sink`, whose pipe has ended while it still had work, when the context closes.
  void notify_at_close(std::weak_ptr<PipeEnd::Sink> sink);

  /// The two ends of gets and puts. Clients go by their owners' URLs.
  std::shared_ptr<Regions> regions;
  std::map<std::string, std::shared_ptr<TransferClient>> transfer_clients;

 private:
  friend class ListenerEnd;

  void refuse_if_closed() const;
  void schedule_cache_trim();
  void schedule_heap_trim();

  const std::string name_;
  const Registry registry_;
  const Config config_;
  const std::string host_id_;
  const std::shared_ptr<EngineCore> engine_;
  const std::shared_ptr<BufferCache> cache_;
  std::atomic<bool> device_memory_returned_ = false;
  Future<void> ready_;

  std::map<const PipeCore*, std::shared_ptr<PipeCore>> pipes_;
  std::set<std::shared_ptr<ListenerEnd>> listeners_;
  std::map<const Transport*, std::shared_ptr<AuthListener>> side_listeners_;
  std::vector<std::weak_ptr<PipeEnd::Sink>> close_observers_;
  std::set<std::string> logged_;
  std::string first_url_;
  /// The address of the last peer that dialled in from another host.
  std::string last_remote_peer_;
  /// By peer name: the totals of the pipes that have ended.
  std::map<std::string, PeerMetrics> past_metrics_;
  Engine::TimerId trim_timer_;
  Engine::TimerId heap_timer_;

  /// Valid from `close` on; done when the last pipe has ended.
  Future<void> drained_;
  Promise<void> drained_promise_;
};

}  // namespace tensorway::detail
