#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

namespace tensorway {

/// What went wrong, classed by what the caller should do about it. The values travel on the wire.
enum class ErrorKind : std::uint8_t {
  kTimedOut = 1,         ///< The deadline passed. The operation may still take effect.
  kPeerLost = 2,         ///< The peer died, left or cannot be reached. Reconnect or give up.
  kOverloaded = 3,       ///< A queue or memory is full, and nothing ran. Try again later.
  kInvalidMessage = 4,   ///< A message is malformed or over a limit. Sending it again will not help.
  kClosed = 5,           ///< The pipe, listener, context or agent was closed.
  kInvalidArgument = 6,  ///< Fix the call or the configuration.
  kRemote = 7,           ///< The peer's handler failed.
  kCancelled = 8,        ///< The call was cancelled before it started, and never will.
};

/// Base of everything that tensorway throws, and the value that a failed future holds.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message)
      : std::runtime_error(""), kind_(kind), message_(std::make_shared<const std::string>(message)) {}
  // No moves: they would leave an error without a text.
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;
  ~Error() override = default;

  [[nodiscard]] const char* what() const noexcept override { return message_->c_str(); }

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

  /// Throws the subclass that belongs to `kind()`.
  [[noreturn]] void raise() const;

 private:
  ErrorKind kind_;
  /// Not the base's text, whose sharing between threads ThreadSanitizer cannot see and reports as a race.
  std::shared_ptr<const std::string> message_;
};

template <ErrorKind Kind>
class ErrorOf final : public Error {
 public:
  explicit ErrorOf(const std::string& message) : Error(Kind, message) {}
};

using TimedOut = ErrorOf<ErrorKind::kTimedOut>;
using PeerLost = ErrorOf<ErrorKind::kPeerLost>;
using Overloaded = ErrorOf<ErrorKind::kOverloaded>;
using InvalidMessage = ErrorOf<ErrorKind::kInvalidMessage>;
using Closed = ErrorOf<ErrorKind::kClosed>;
using InvalidArgument = ErrorOf<ErrorKind::kInvalidArgument>;
using RemoteError = ErrorOf<ErrorKind::kRemote>;
using Cancelled = ErrorOf<ErrorKind::kCancelled>;

/// How an operation ended: empty means success.
using Failure = std::optional<Error>;

}  // namespace tensorway
