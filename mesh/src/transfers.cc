#include "transfers.h"

#include "tensorway/torch/devices.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::mesh {

constexpr std::size_t kMaxStagedBytes = std::size_t{256} << 20;

void Transfers::respond_with(const StagedCopy& staged, rpc::Responder& responder) {
  staged.handover.take();
  rpc::Message response{rpc::MessageType::MESH_RET};
  rpc::attach_tensors(response, {&staged.tensor, 1});
  responder.respond(std::move(response));
}

void Transfers::send(const Command& command, const at::Tensor& tensor, StreamId stream) {
  const TransferRoute route = TransferRoute::read(command.argument);
  const std::int64_t first = route.sources.index(rank_).value() * route.fan_out();
  std::vector<Key> keys;
  for (std::int64_t index = first; index < first + route.fan_out(); ++index)
    keys.emplace_back(command.number, static_cast<std::uint32_t>(route.receivers.at(index)));
  {
    // This cannot deadlock: the receivers of the staged copies wait only for earlier commands.
    std::unique_lock lock(mutex_);
    room_freed_.wait(lock, [&] { return staged_bytes_[stream] < kMaxStagedBytes; });
  }
  StagedCopy staged{{}, {}, stream, tensor.defined() ? tensor.nbytes() : 0};
  std::exception_ptr problem;
  try {
    if (tensor.defined()) staged.tensor = tensor.clone(at::MemoryFormat::Contiguous);
    if (!agent_.streams()->empty())
      staged.handover = {agent_.streams(), rpc::device_memory_of({&staged.tensor, 1})};
  } catch (const std::exception&) {
    // The receivers must still get an answer.
    problem = std::current_exception();
    staged = {};
  }
  std::vector<rpc::Responder> waiting;
  {
    const std::lock_guard lock(mutex_);
    for (const Key& key : keys) {
      if (auto request = early_requests_.extract(key)) {
        waiting.push_back(std::move(request.mapped()));
      } else if (!lost_.contains(key.second)) {
        staged_.emplace(key, staged);
        staged_bytes_[staged.stream] += staged.bytes;
      }
    }
  }
  for (rpc::Responder& responder : waiting) respond_with(staged, responder);
  if (problem) std::rethrow_exception(problem);
}

void Transfers::on_rank_lost(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  lost_.insert(rank);
  std::erase_if(staged_, [&](const auto& entry) {
    if (entry.first.second == rank) staged_bytes_[entry.second.stream] -= entry.second.bytes;
    return entry.first.second == rank;
  });
  room_freed_.notify_all();
}

void Transfers::serve(const rpc::Message& request, rpc::Responder& responder) {
  const Key key{WireReader(std::as_bytes(std::span(request.payload))).get<std::uint64_t>(),
                responder.caller().id};
  std::unique_lock lock(mutex_);
  const auto staged = staged_.extract(key);
  if (!staged) return void(early_requests_.emplace(key, std::move(responder)));
  staged_bytes_[staged.mapped().stream] -= staged.mapped().bytes;
  lock.unlock();
  room_freed_.notify_all();
  respond_with(staged.mapped(), responder);
}

std::optional<at::Tensor> Transfers::receive(const Command& command, c10::Device device) {
  const TransferRoute route = TransferRoute::read(command.argument);
  const std::optional<std::int64_t> index = route.receivers.index(rank_);
  if (!index) return std::nullopt;
  const auto source = static_cast<std::uint32_t>(route.sources.at(*index / route.fan_out()));
  rpc::Delivery delivery{rpc::DeviceMap()};
  if (!device.is_cpu()) {
    const std::lock_guard lock(mutex_);
    delivery.device_map->emplace(rpc::device_of(device), Device{DeviceType::kCuda, gpu_of_rank_[source]});
  }
  const std::uint64_t send_command = command.number - 1;
  rpc::Message request{rpc::MessageType::MESH_TAKE, std::string(chars_of(bytes_of(send_command)))};
  return rpc::read_contents(agent_.call(source, std::move(request), {}, delivery).result.get()).tensors.at(0);
}

void Transfers::set_gpu_of(std::uint32_t rank, std::uint8_t gpu) {
  const std::lock_guard lock(mutex_);
  gpu_of_rank_[rank] = gpu;
}

}  // namespace tensorway::mesh
