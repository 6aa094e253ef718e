#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "tensorway/backend/process.h"

namespace tensorway::channels {

/// A thread that serves sockets in turn, and sleeps in epoll while none can move bytes. It never takes the
/// progress lock, so it never runs deferred work such as a deleter. Any thread may call its methods.
class IoThread {
 public:
  /// Moves a bounded number of bytes. Returns false only once the socket would block, or has no work.
  using Handler = std::function<bool()>;

  /// Throws if the process is out of descriptors or threads.
  IoThread();
  /// Waits for the handler under way.
  ~IoThread();

  void add(int socket, Handler handler);
  /// Has the handler called as soon as the socket has room for output.
  void wake(int socket);
  /// The handler may still be called until it next returns false.
  void remove(int socket);

 private:
  bool control(int operation, int socket);
  void run();

  const Fd epoll_;
  const Fd stop_signal_;
  std::mutex mutex_;
  /// By socket. Owned by `mutex_`.
  std::map<int, std::shared_ptr<Handler>> handlers_;
  std::thread thread_;
};

}  // namespace tensorway::channels
