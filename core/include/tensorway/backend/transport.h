#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tensorway/backend/attempt.h"
#include "tensorway/backend/io.h"

namespace tensorway {

/// How far apart two ends may be.
enum class Reach { kProcess, kHost, kNetwork };

/// An ordered, reliable stream of bytes that never blocks.
///
/// Owned by the progress lock, except that one thread at a time may call `read`, and one `write`, without
/// it. They may do so during and after `close`.
class Connection {
 public:
  class Observer {
   public:
    /// Level-triggered: called for as long as the connection is ready for an event given to `want`. A
    /// failure counts as readiness. Never called from inside one of the connection's own methods.
    virtual void on_ready(Readiness ready) = 0;

   protected:
    ~Observer() = default;
  };

  /// Ends the stream, which the peer then sees. Needs no lock, but `close` must have been called.
  virtual ~Connection() = default;

  void observe(Observer& observer) { observer_ = &observer; }
  virtual void want(Readiness events) = 0;

  /// These return the bytes moved, which may be none, and throw `PeerLost` at the end of the stream. After
  /// a failed write, `read` must reach the end of the stream too.
  virtual std::size_t read(std::span<const iovec> into) = 0;
  virtual std::size_t write(std::span<const iovec> from) = 0;

  /// Ends all calls to the observer. Repeatable.
  virtual void close() = 0;

  /// A descriptor that another thread can wait on after `close`, or -1. Whenever `read` or `write` returns 0,
  /// the descriptor must become readable or writable anew before that call can get further.
  [[nodiscard]] virtual int descriptor() const { return -1; }
  /// Bytes that `write` has taken but that would be lost if the connection were destroyed now.
  [[nodiscard]] virtual std::size_t undelivered() const { return 0; }
  /// The peer's address, for errors and the log.
  [[nodiscard]] virtual std::string peer_address() const = 0;
  /// The peer's process id, if the kernel reports one that is valid in this PID namespace.
  [[nodiscard]] virtual std::optional<pid_t> peer_process() const { return std::nullopt; }
  /// The channel binding: bytes that only the two ends of this connection share, valid once it has carried
  /// data. Proofs of the secret cover them, so that nobody in the middle can relay a proof.
  [[nodiscard]] virtual std::string binding() const { return {}; }
  /// The peer's user id, if the kernel vouches for it.
  [[nodiscard]] virtual std::optional<uid_t> peer_user() const { return std::nullopt; }

 protected:
  Observer* observer_ = nullptr;
};

/// A listening address. Owned by the progress lock from `start` on.
class Acceptor {
 public:
  /// Needs no lock, but a started acceptor must have been closed.
  virtual ~Acceptor() = default;

  /// What `Transport::connect` takes.
  [[nodiscard]] virtual std::string address() const = 0;

  /// `on_ready` is called for as long as a connection waits to be accepted, unless paused.
  virtual void start(Engine& engine, Task on_ready) = 0;
  virtual void pause(bool paused) = 0;
  /// Null if no connection waits. Throws `Overloaded` when the process is out of descriptors.
  virtual std::unique_ptr<Connection> accept() = 0;
  virtual void close() = 0;
};

/// Makes the connections that carry control frames, and the side connections of channels. Immutable.
class Transport {
 public:
  /// What a connection will carry; a hint for sizing its buffers.
  enum class Load { kNone, kControl, kBulk };

  virtual ~Transport() = default;

  /// Also the scheme of its URLs.
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual Reach reach() const = 0;
  /// Why it cannot work on this machine, if it cannot.
  [[nodiscard]] virtual Failure diagnose(const Config& config) const = 0;
  /// If this transport depends on settings or files, gives the one that a new context uses in its place.
  /// Runs without the lock, and may block. What it throws comes out of the context's constructor.
  [[nodiscard]] virtual std::shared_ptr<const Transport> configured(const Config& /*config*/) const {
    return nullptr;
  }

  /// `address` is a URL without its scheme, or empty for any free address on this host. With an empty one
  /// the caller holds the lock, so the call must not block. Throws `InvalidArgument`.
  [[nodiscard]] virtual std::unique_ptr<Acceptor> listen(std::string_view address,
                                                         const Config& config) const = 0;

  /// Under the lock. The connection turns writable once it is up. Throws `InvalidArgument` for a malformed
  /// address, and `PeerLost` if it fails at once.
  [[nodiscard]] virtual std::unique_ptr<Connection> connect(Engine& engine, std::string_view address,
                                                            Load load) const = 0;
};

/// Drops the first `bytes` from a list of pieces.
inline void consume(std::span<iovec>& pieces, std::size_t bytes) {
  while (!pieces.empty() && bytes >= pieces.front().iov_len) {
    bytes -= pieces.front().iov_len;
    pieces = pieces.subspan(1);
  }
  if (bytes == 0) return;
  pieces.front().iov_base = static_cast<std::byte*>(pieces.front().iov_base) + bytes;
  pieces.front().iov_len -= bytes;
}

inline iovec piece_of(std::span<const std::byte> bytes) {
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

}  // namespace tensorway
