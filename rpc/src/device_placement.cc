#include "device_placement.h"

#include <fmt/format.h>

#include <set>

namespace tensorway::rpc::detail {
namespace {

void check_device(Device device) {
  if (device.type > DeviceType::kCuda || (device.is_cpu() && device.index != 0))
    throw InvalidArgument("a device is of an unknown type, or is a CPU with an index");
}

[[noreturn]] void throw_unmapped(Device device, const WorkerInfo& to, const std::string& own_name,
                                 DevicePlacement::Direction direction) {
  if (direction == DevicePlacement::Direction::kRequest) {
    throw InvalidArgument(fmt::format(
        "cannot send a tensor on {0} to worker \"{1}\": no device map says where it goes. Map {0} "
        "in device_maps[\"{1}\"] (set_device_map in Python), or move the tensor to the CPU",
        to_string(device), to.name));
  }
  throw InvalidArgument(
      fmt::format("it has a tensor on {0}, and worker \"{1}\" maps none of its devices to that one. Map one "
                  "to {0} in its device_maps[\"{2}\"] (set_device_map in Python), or move the tensor to a "
                  "mapped device or the CPU",
                  to_string(device), to.name, own_name));
}

}  // namespace

void check_map(const std::string& worker, const DeviceMap& map) {
  DeviceMap inverse;
  for (const auto& [source, target] : map) {
    check_device(source);
    check_device(target);
    if (const auto [other, fresh] = inverse.emplace(target, source); !fresh) {
      throw InvalidArgument(
          fmt::format("the device map for worker \"{}\" must be 1-to-1, since responses take it backwards, "
                      "but it maps both {} and {} to {}",
                      worker, to_string(other->second), to_string(source), to_string(target)));
    }
  }
}

DevicePlacement::DevicePlacement(const std::string& own_name, const Registry& registry,
                                 const AgentOptions& options)
    : own_name_(own_name), options_(options) {
  std::set<Device> devices(options.devices.begin(), options.devices.end());
  for (const Device device : devices) check_device(device);
  for (const auto& [worker, map] : options.device_maps) {
    check_map(worker, map);
    for (const auto& [source, target] : map) {
      devices.insert(source);
      if (worker == own_name) devices.insert(target);
    }
  }
  devices.erase(Device());
  options_.devices.assign(devices.begin(), devices.end());
  streams_ =
      std::make_shared<Streams>(options_.devices, [given = options.runtime, registry]() -> DeviceRuntime& {
        return given != nullptr ? *given : registry.driver(DeviceType::kCuda);
      });
}

const DeviceMap& DevicePlacement::map_to(const WorkerInfo& worker) const {
  const auto found = options_.device_maps.find(worker.name);
  return found == options_.device_maps.end() ? no_map_ : found->second;
}

std::shared_ptr<StreamEvents> DevicePlacement::assign_targets(std::span<Buffer> tensors, const DeviceMap& map,
                                                              const WorkerInfo& to,
                                                              Direction direction) const {
  for (Buffer& tensor : tensors) {
    const auto found = map.find(tensor.device);
    tensor.target = found == map.end() ? Device() : found->second;
    if (tensor.device.is_cpu()) continue;
    if (found == map.end()) throw_unmapped(tensor.device, to, own_name_, direction);
    require_own(tensor.device);
  }
  return record_events(tensors);
}

Buffer DevicePlacement::allocate(Device device, std::size_t size) const {
  require_own(device);
  return streams_->allocate(device, size);
}

std::shared_ptr<StreamEvents> DevicePlacement::record_events(std::span<const Buffer> tensors) const {
  if (streams_->empty()) return nullptr;
  return StreamEvents::record(tensors,
                              [this](DeviceType /*type*/) -> DeviceRuntime& { return streams_->runtime_(); });
}

std::shared_ptr<const ReceiveTargets> DevicePlacement::receive_targets(const Delivery& delivery) const {
  for (const Buffer& target : delivery.targets) {
    if (!target.device.is_cpu()) require_own(target.device);
  }
  return std::make_shared<ReceiveTargets>(
      ReceiveTargets{delivery.targets, record_events(delivery.targets), delivery.on_written});
}

void DevicePlacement::use_on_current_streams(std::span<Buffer> tensors) const {
  if (streams_->empty()) return;
  streams_->use(tensors);
  for (Buffer& tensor : tensors) {
    if (!tensor.device.is_cpu()) tensor.stream = streams_->runtime_().current_stream(tensor.device);
  }
}

void DevicePlacement::require_own(Device device) const {
  if (streams_->devices_.contains(device)) return;
  throw InvalidArgument(
      fmt::format("{} is not one of the devices of worker \"{}\"; add it to that worker's devices, or change "
                  "the caller's device map",
                  to_string(device), own_name_));
}

}  // namespace tensorway::rpc::detail
