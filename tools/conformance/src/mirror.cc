#include "mirror.h"

#include <cstring>
#include <future>
#include <thread>

#include "tensorway/backend/attempt.h"
#include "tensorway/conformance/payload.h"

namespace tensorway::conformance {
namespace {

void await(const std::shared_ptr<Event>& event) {
  while (event && !event->done()) std::this_thread::sleep_for(std::chrono::microseconds(20));
}

}  // namespace

Stall stall(DeviceDriver& driver, Device device, Stream stream) {
  auto end = std::make_shared<std::promise<void>>();
  // Dropping the promise ends the wait. The limit turns a wait of the host's for this stream into a failure.
  driver.call(device, stream,
              [ended = end->get_future().share()] { ended.wait_for(std::chrono::seconds(20)); });
  return end;
}

Mirror::Mirror(DeviceDriver& driver, Device device, std::size_t size)
    : driver_(driver),
      on_device_(driver.allocate(device, size, driver.pool_stream(device))),
      on_host_(driver.allocate_pinned(device, size)) {}

Mirror::~Mirror() {
  // A device that has failed copies nothing any more.
  attempt(ErrorKind::kInvalidArgument, [this] {
    await_upload();
    std::memset(on_host(), 0, on_host_.size);
    const Stream stream = driver_.copy_stream(on_device_.device);
    driver_.copy(on_device_.data, on_host(), on_host_.size, on_device_.device, stream);
    await(driver_.record(on_device_.device, stream));
  });
}

void Mirror::upload() {
  driver_.copy(on_device_.data, on_host(), on_host_.size, on_device_.device, on_device_.stream);
  uploaded_ = driver_.record(on_device_.device, on_device_.stream);
}

void Mirror::await_upload() { await(uploaded_); }

void Mirror::download() {
  await_upload();
  const Stream stream = driver_.copy_stream(on_device_.device);
  driver_.copy(on_host(), on_device_.data, on_host_.size, on_device_.device, stream);
  await(driver_.record(on_device_.device, stream));
}

}  // namespace tensorway::conformance
