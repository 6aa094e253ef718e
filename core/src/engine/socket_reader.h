#pragma once

namespace tensorway::detail {

/// The reader of a socket that may be tried before epoll has said that it is ready. Under the progress lock.
class SocketReader {
 public:
  /// Handles what has arrived; returns whether there was anything.
  virtual bool try_read() = 0;

 protected:
  ~SocketReader() = default;
};

}  // namespace tensorway::detail
