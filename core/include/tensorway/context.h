#pragma once

#include "tensorway/config.h"
#include "tensorway/metrics.h"
#include "tensorway/one_sided.h"
#include "tensorway/pipe.h"
#include "tensorway/registry.h"

namespace tensorway {

namespace detail {
class Backlog;
class ContextCore;
}  // namespace detail

/// Accepts the pipes of peers that have proved the secret; up to 1,024 can wait for that. Any thread may use
/// it.
class Listener {
 public:
  Listener(Listener&& other) noexcept = default;
  Listener& operator=(Listener&& other) noexcept;
  /// Closes the listener.
  ~Listener();

  /// What peers pass to `Context::connect`, with the real port.
  [[nodiscard]] const std::string& url() const;

  [[nodiscard]] Future<Pipe> accept(Timeout timeout = {});

  /// Refuses new pipes. Accepted ones live on, and keep the port bound for their side connections.
  void close();

 private:
  friend class Context;
  explicit Listener(std::shared_ptr<detail::Backlog> backlog) : backlog_(std::move(backlog)) {}

  std::shared_ptr<detail::Backlog> backlog_;
};

/// Owns the threads, backends and buffer cache that its listeners and pipes share. Any thread may use it.
///
/// In a forked child, every call on an inherited context, listener, pipe or unfinished future throws
/// `Closed`, and their destructors do nothing. The child may make a context of its own.
class Context {
 public:
  /// Throws `InvalidArgument` if `config` does not suit `registry`.
  explicit Context(Registry registry, Config config = Config::load());
  Context(Context&& other) noexcept = default;
  Context& operator=(Context&& other) noexcept;
  /// Closes the context.
  ~Context();

  /// Listens on `url`, such as "tcp://127.0.0.1:0", "tcp://[::1]:9000" or "tcp://node3:9000". Without one:
  /// the `listen_url` of the configured interface, or of loopback. Throws `InvalidArgument` if that cannot be
  /// bound.
  [[nodiscard]] Listener listen(std::string_view url = {});

  /// Returns at once. Throws `InvalidArgument` for a malformed URL; a peer that cannot be reached fails
  /// `Pipe::connected()` and every operation with `PeerLost`; one with another secret or protocol version,
  /// or a certificate that is refused, with `InvalidArgument`; and one whose backlog is full with
  /// `Overloaded`.
  [[nodiscard]] Pipe connect(std::string_view url);

  /// Uninitialised CPU memory, aligned to 64 bytes, that is quick to receive into: large buffers use huge
  /// pages and return to a cache when their last owner goes. It may outlive the context. Throws `Overloaded`
  /// when memory runs out.
  [[nodiscard]] Buffer allocate(std::size_t size);

  /// Frees the idle memory of `allocate`'s cache, and of the process's caches of GPU and pinned memory. It
  /// waits for all work on the GPUs that have any, and works on a closed context too.
  void empty_cache();

  /// Lets peers get, and perhaps put, ranges of `buffers`, once their streams have done the work that they
  /// have now. The progress engine serves that, on a free port at the address of the context's first
  /// listener, or else as `listen()` would. The owners are kept until the revocation has ended.
  ///
  /// It also declares GPU buffers that have an owner long-lived: whichever pipe of the process sends from
  /// them, a peer on this host may map them and copy once. Their owners are then kept until it has let go or
  /// died.
  [[nodiscard]] Exposure expose(std::vector<Buffer> buffers, Access access = Access::kReadOnly);

  /// Has the owner of an exposure check and keep the pieces. Fails with `InvalidArgument` for one that is out
  /// of bounds or a put that is not allowed, and with `Closed` for a handle that is unknown or revoked.
  [[nodiscard]] Future<Transfer> prepare(std::string_view handle, Direction direction,
                                         std::span<const Piece> pieces, SendOptions options = {});

  /// One entry for each peer.
  [[nodiscard]] std::vector<PeerMetrics> metrics() const;

  [[nodiscard]] const Config& config() const;
  [[nodiscard]] const Registry& registry() const;

  /// Closes every listener and pipe, then waits for running callbacks and ends the threads. Repeatable.
  void close();

 private:
  friend class detail::ContextCore;
  explicit Context(std::shared_ptr<detail::ContextCore> core) : core_(std::move(core)), borrowed_(true) {}

  std::shared_ptr<detail::ContextCore> core_;
  /// Whether the core belongs to an agent. Only the agent then closes it.
  bool borrowed_ = false;
};

}  // namespace tensorway
