#include "tensorway/backend/offload.h"

namespace tensorway {
namespace {

Task with_report(Engine& engine, Task work, Completion done) {
  return [&engine, work = std::move(work), done = std::move(done)] {
    const Failure failure = attempt(ErrorKind::kInvalidArgument, work);
    const Engine::Lock lock(engine);
    done(failure);
  };
}

}  // namespace

void run_step(Engine& engine, Task work, Completion done) {
  engine.post_step(with_report(engine, std::move(work), std::move(done)));
}

void run_blocking(Engine& engine, Task work, Completion done) {
  engine.post(Engine::Queue::kBlocking, with_report(engine, std::move(work), std::move(done)));
}

std::function<bool()> start_copies(DeviceDriver& driver, Device device, std::span<const DeviceCopy> copies,
                                   Device source) {
  const Stream stream = driver.copy_stream(device);
  const Failure refused = attempt(ErrorKind::kInvalidArgument, [&] {
    if (source.is_cpu() || source == device) return driver.copy_all(copies, device, stream);
    for (const DeviceCopy& copy : copies)
      driver.copy_from(source, copy.target, copy.source, copy.size, device, stream);
  });
  return [&driver, device, stream, refused, end = std::optional<std::shared_ptr<Event>>()]() mutable {
    try {
      if (!end) end = driver.record(device, stream);
    } catch (const Overloaded&) {
      // No room for an event, but the stream will run dry. Any other error means that the device has failed,
      // and copies nothing any more.
      return false;
    }
    if (*end && !(*end)->done()) return false;
    if (refused) refused->raise();
    return true;
  };
}

}  // namespace tensorway
