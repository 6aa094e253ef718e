#include "striped/io_thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <set>

#include "tensorway/error.h"

namespace tensorway::channels {

IoThread::IoThread()
    : epoll_(Fd::open([] { return epoll_create1(EPOLL_CLOEXEC); })),
      stop_signal_(Fd::open([] { return eventfd(0, EFD_CLOEXEC); })) {
  epoll_event stop{.events = EPOLLIN, .data = {.fd = stop_signal_.get()}};
  if (!epoll_ || !stop_signal_ || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_signal_.get(), &stop) != 0)
    throw Overloaded(describe_errno(errno));
  thread_ = std::thread(&IoThread::run, this);
}

IoThread::~IoThread() {
  eventfd_write(stop_signal_.get(), 1);
  thread_.join();
}

bool IoThread::control(int operation, int socket) {
  epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.fd = socket}};
  return epoll_ctl(epoll_.get(), operation, socket, &event) == 0;
}

void IoThread::add(int socket, Handler handler) {
  const std::lock_guard lock(mutex_);
  if (!control(EPOLL_CTL_ADD, socket)) throw Overloaded(describe_errno(errno));
  handlers_[socket] = std::make_shared<Handler>(std::move(handler));
}

// Modifying an edge-triggered entry makes epoll report the socket's present state again.
void IoThread::wake(int socket) { control(EPOLL_CTL_MOD, socket); }

void IoThread::remove(int socket) {
  const std::lock_guard lock(mutex_);
  control(EPOLL_CTL_DEL, socket);
  handlers_.erase(socket);
}

void IoThread::run() {
  // Whichever thread was polling has started this one, and may be a user's that is pinned to one core. Take
  // the main thread's cores, which `usable_cores` counts, and its priority if the kernel permits.
  cpu_set_t cores;
  if (sched_getaffinity(getpid(), sizeof cores, &cores) == 0) sched_setaffinity(0, sizeof cores, &cores);
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, static_cast<id_t>(getpid())));
  pthread_setname_np(pthread_self(), "tensorway-io");
  std::array<epoll_event, 64> events{};
  std::set<std::shared_ptr<Handler>> runnable;
  for (;;) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), runnable.empty() ? -1 : 0);
    for (int i = 0; i < count; ++i) {
      const int socket = events[i].data.fd;
      if (socket == stop_signal_.get()) return;
      const std::lock_guard lock(mutex_);
      if (const auto found = handlers_.find(socket); found != handlers_.end()) runnable.insert(found->second);
    }
    std::erase_if(runnable, [](const std::shared_ptr<Handler>& handler) { return !(*handler)(); });
  }
}

}  // namespace tensorway::channels
