// Runs the work of streams: late, and each busy stream on a thread of its own.

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <thread>
#include <utility>

#include "cuda/driver.h"

namespace standin {
namespace {

struct Worker {
  std::thread thread;
  std::condition_variable wake;
  std::shared_ptr<Stream> stream;
  bool dismissed = false;
};

std::vector<Worker*>& idle_workers() {
  static auto* const workers = new std::vector<Worker*>;
  return *workers;
}

void drain(Lock& lock, Stream& stream) {
  auto previous = Work::Kind::kCopy;
  while (!stream.queue.empty()) {
    const Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    driver().progress.wait(lock, [&] {
      return stream.hardware->started >= work.ticket || stream.context.error != CUDA_SUCCESS;
    });
    if (work.kind != Work::Kind::kWait) {
      if (++stream.hardware->started < stream.hardware->tickets) driver().progress.notify_all();
      // The delays of a run of copies overlap, which keeps a pipeline fast. Work that was held up is late
      // anew.
      const bool overlaps = work.kind == Work::Kind::kMarker || previous == Work::Kind::kCopy;
      const auto due = (overlaps ? work.queued : Clock::now()) + stream.dice.delay();
      lock.unlock();
      std::this_thread::sleep_until(due);
      lock.lock();
    }
    if (work.kind != Work::Kind::kMarker) previous = work.kind;
    if (stream.context.error == CUDA_SUCCESS) work.run(lock);
    if (work.kind == Work::Kind::kWait) ++stream.hardware->started;
    ++stream.finished;
    driver().progress.notify_all();
  }
}

void serve(Worker* worker) {
  pthread_setname_np(pthread_self(), "standin-stream");
  Lock lock(driver().mutex);
  while (!worker->dismissed) {
    drain(lock, *worker->stream);
    worker->stream.reset();
    idle_workers().push_back(worker);
    worker->wake.wait(lock, [&] { return worker->stream != nullptr || worker->dismissed; });
  }
}

void start(const std::shared_ptr<Stream>& stream) {
  if (!idle_workers().empty()) {
    Worker* worker = idle_workers().back();
    idle_workers().pop_back();
    worker->stream = stream;
    worker->wake.notify_one();
    return;
  }
  auto* worker = new Worker;
  worker->stream = stream;
  // The program's signals belong to its own threads.
  sigset_t blocked, previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGABRT}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  worker->thread = std::thread(serve, worker);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

/// ThreadSanitizer holds a process back for a second if it ends with threads alive.
const struct Dismissal {
  ~Dismissal() {
    if (on_stream || !usable(__builtin_FUNCTION())) return;
    Lock lock(driver().mutex);
    const auto workers = std::exchange(idle_workers(), {});
    for (Worker* worker : workers) worker->dismissed = true;
    lock.unlock();
    for (Worker* worker : workers) {
      worker->wake.notify_one();
      worker->thread.join();
      delete worker;
    }
  }
} dismissal;

Point append(const std::shared_ptr<Stream>& stream, Work work) {
  static const std::size_t queues =
      std::clamp<std::size_t>(setting("CUDA_DEVICE_MAX_CONNECTIONS", 8), 1, stream->context.queues.size());
  if (stream->hardware == nullptr)
    stream->hardware = &stream->context.queues.at(stream->context.streams_in_use++ % queues);
  work.ticket = stream->hardware->tickets++;
  if (stream->idle()) start(stream);
  stream->queue.push_back(std::move(work));
  return {stream, ++stream->enqueued};
}

Work waiting_for(Context& context, const Point& point) {
  return {Work::Kind::kWait, [&context, point](Lock& lock) { await(lock, context, {point}); }};
}

}  // namespace

std::shared_ptr<Stream> new_stream(Context& context, bool blocking) {
  static std::uint64_t count = 0;
  std::erase_if(context.streams, [](const auto& stream) { return stream.use_count() == 1; });
  return context.streams.emplace_back(std::make_shared<Stream>(context, blocking, count++));
}

std::vector<Point> ends_of(const std::shared_ptr<Stream>& stream) {
  std::vector<Point> points;
  const bool legacy = stream == stream->context.legacy;
  for (const auto& other : stream->context.streams) {
    if (!other->idle() && (other == stream || (legacy && other->blocking))) {
      points.push_back({other, other->enqueued});
    }
  }
  return points;
}

Point enqueue(const std::shared_ptr<Stream>& stream, Work work) {
  Context& context = stream->context;
  if (stream == context.legacy) {
    for (const Point& point : ends_of(stream)) {
      if (point.stream != stream) append(stream, waiting_for(context, point));
    }
  } else if (stream->blocking && !context.legacy->idle()) {
    append(stream, waiting_for(context, {context.legacy, context.legacy->enqueued}));
  }
  return append(stream, std::move(work));
}

void enqueue_wait(const std::shared_ptr<Stream>& stream, const Point& point) {
  if (!point.reached()) enqueue(stream, waiting_for(stream->context, point));
}

void await(Lock& lock, Context& context, const std::vector<Point>& points) {
  for (const Point& point : points) {
    driver().progress.wait(lock, [&] { return point.reached() || context.error != CUDA_SUCCESS; });
  }
}

void await_device(Lock& lock, Context& context) {
  std::vector<Point> points;
  for (const auto& stream : context.streams) points.push_back({stream, stream->enqueued});
  await(lock, context, points);
}

}  // namespace standin
