#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "tensorway/pipe.h"

// Memory that peers read and write with no code of the owner's running: see `Context::expose`.

namespace tensorway {

namespace detail {
class Region;
struct PreparedTransfer;
}  // namespace detail

inline constexpr std::size_t kMaxNoticeBytes = 4096;

enum class Access : std::uint8_t { kReadOnly = 0, kReadWrite = 1 };
enum class Direction : std::uint8_t { kGet = 0, kPut = 1 };

/// A range of one of the exposed buffers, and the memory here that it goes to or comes from.
struct Piece {
  std::size_t buffer = 0;
  std::size_t offset = 0;
  /// Its size is the range's.
  Buffer local;
};

/// The text that a peer has sent with a transfer, once that is complete.
struct Notice {
  /// As in `PeerMetrics`.
  std::string peer;
  std::string text;
};

/// Buffers that whoever has the handle, and the job's secret, can reach. Any thread may use it.
class Exposure {
 public:
  Exposure(Exposure&& other) noexcept;
  Exposure& operator=(Exposure&& other) noexcept;
  /// Calls `revoke`, and does not wait.
  ~Exposure();

  /// An address and 128 random bits, as text.
  [[nodiscard]] const std::string& handle() const;

  /// The next notice, in the order of completion. While `max_queued_messages` are unread, a transfer with
  /// another fails with `Overloaded`. A time-out consumes none. A revoked exposure's last is followed by
  /// `Closed`.
  [[nodiscard]] Future<Notice> next_notice(Timeout timeout = {});

  /// Refuses later transfers with `Closed`. Succeeds once those under way have ended; from then on no peer
  /// changes the memory, or is handed what is written to it. One that takes another `peer_timeout` loses its
  /// pipe. Repeatable.
  Future<void> revoke();

 private:
  friend class Context;
  explicit Exposure(std::shared_ptr<detail::Region> region);

  std::shared_ptr<detail::Region> region_;
};

/// A get or put whose pieces the owner has checked. Copies share it, and any thread may use them. It lasts as
/// long as the pipe to the owner: after `PeerLost`, prepare it again.
class Transfer {
 public:
  /// Moves the bytes, after the work that the local buffers' streams have now. The result is a success once
  /// all have arrived. If `notice` is not empty, the owner then gets it. Posts are not in order with each
  /// other.
  ///
  /// A failure leaves the target undefined. A get reports it only once writes have stopped, so one whose
  /// bytes have begun to arrive outlasts its time-out. Waits for room as `Pipe::send` does; `lane` is not
  /// used.
  Operation<void> post(std::string_view notice = {}, SendOptions options = {}) const;

 private:
  friend struct detail::PreparedTransfer;
  explicit Transfer(std::shared_ptr<detail::PreparedTransfer> prepared) : prepared_(std::move(prepared)) {}

  std::shared_ptr<detail::PreparedTransfer> prepared_;
};

}  // namespace tensorway
