#include "on_demand.h"
#include "tensorway/channels.h"
#include "tensorway/tensorway.h"
#include "tensorway/transports.h"

namespace tensorway {
namespace {

bool between_gpus(DeviceType source, DeviceType target) {
  return source == DeviceType::kCuda && target == DeviceType::kCuda;
}

bool with_a_gpu(DeviceType source, DeviceType target) {
  return source == DeviceType::kCuda || target == DeviceType::kCuda;
}

bool anything(DeviceType /*source*/, DeviceType /*target*/) { return true; }

}  // namespace

Registry builtin_registry() {
  Registry registry;
  const std::shared_ptr<const Transport> shm = transports::shm();
  registry.add(shm);
  registry.add(transports::tcp());
  registry.add(transports::tls());
  registry.add(channels::local());
  registry.add(channels::cma(shm));
  registry.add(channels::shm(shm));
  registry.add(channels::striped());
  registry.add(channels::basic());
  registry.add(builtin::on_demand({"ucx", Reach::kNetwork, anything, "UCX"}));
  registry.add(builtin::on_demand({"cuda_ipc", Reach::kHost, between_gpus, "the CUDA toolkit"}));
  registry.add(
      builtin::on_demand({"cuda_staged", Reach::kNetwork, with_a_gpu, "the target tensorway_plugins"}));
  registry.add(builtin::on_demand({"nccl", Reach::kNetwork, between_gpus, "NCCL"}));
  registry.add(DeviceType::kCuda, builtin::cuda_driver, builtin::cuda_driver_is_loaded);
  return registry;
}

}  // namespace tensorway
