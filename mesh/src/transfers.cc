#include "transfers.h"

#include "tensorway/torch/devices.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::mesh {

constexpr std::size_t kMostUntakenBytes = std::size_t{256} << 20;

void Transfers::hand_out(const Offer& offer, rpc::Responder& responder) {
  offer.handover.take();
  rpc::Message response{rpc::MessageType::MESH_RET};
  rpc::attach_tensors(response, {&offer.copy, 1});
  responder.respond(std::move(response));
}

void Transfers::offer(const Command& command, const at::Tensor& tensor, StreamId stream) {
  std::vector<Key> keys;
  for (WireReader hops(command.argument); !hops.rest().empty();) {
    if (const auto hop = hops.get<Hop>(); hop.from == rank_) keys.emplace_back(command.number, hop.to);
  }
  if (keys.empty()) return;
  {
    // Their takers wait only for commands that are earlier still.
    std::unique_lock lock(mutex_);
    taken_.wait(lock, [&] { return untaken_bytes_[stream] < kMostUntakenBytes; });
  }
  Offer offer{{}, {}, stream, tensor.defined() ? tensor.nbytes() : 0};
  std::exception_ptr problem;
  try {
    if (tensor.defined()) offer.copy = tensor.clone(at::MemoryFormat::Contiguous);
    if (!agent_.streams()->empty())
      offer.handover = {agent_.streams(), rpc::device_memory_of({&offer.copy, 1})};
  } catch (const std::exception&) {
    // The takers must still get an answer.
    problem = std::current_exception();
    offer = {};
  }
  std::vector<rpc::Responder> waiting;
  {
    const std::lock_guard lock(mutex_);
    for (const Key& key : keys) {
      if (auto taker = takers_.extract(key)) {
        waiting.push_back(std::move(taker.mapped()));
      } else if (!lost_.contains(key.second)) {
        offers_.emplace(key, offer);
        untaken_bytes_[offer.stream] += offer.bytes;
      }
    }
  }
  for (rpc::Responder& responder : waiting) hand_out(offer, responder);
  if (problem) std::rethrow_exception(problem);
}

void Transfers::lose(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  lost_.insert(rank);
  std::erase_if(offers_, [&](const auto& entry) {
    if (entry.first.second == rank) untaken_bytes_[entry.second.stream] -= entry.second.bytes;
    return entry.first.second == rank;
  });
  taken_.notify_all();
}

void Transfers::serve(const rpc::Message& request, rpc::Responder& responder) {
  const Key key{WireReader(std::as_bytes(std::span(request.payload))).get<std::uint64_t>(),
                responder.caller().id};
  std::unique_lock lock(mutex_);
  const auto offer = offers_.extract(key);
  if (!offer) return void(takers_.emplace(key, std::move(responder)));
  untaken_bytes_[offer.mapped().stream] -= offer.mapped().bytes;
  lock.unlock();
  taken_.notify_all();
  hand_out(offer.mapped(), responder);
}

std::optional<at::Tensor> Transfers::take(const Command& command, c10::Device device) {
  for (WireReader hops(command.argument); !hops.rest().empty();) {
    const auto hop = hops.get<Hop>();
    if (hop.to != rank_) continue;
    rpc::Delivery delivery{rpc::DeviceMap()};
    if (!device.is_cpu())
      delivery.device_map->emplace(rpc::device_of(device),
                                   Device{DeviceType::kCuda, static_cast<std::uint8_t>(hop.device)});
    const std::uint64_t offered_by = command.number - 1;
    rpc::Message request{rpc::MessageType::MESH_TAKE,
                         {reinterpret_cast<const char*>(&offered_by), sizeof offered_by}};
    return rpc::read_contents(agent_.call(hop.from, std::move(request), {}, delivery).result.get())
        .tensors.at(0);
  }
  return std::nullopt;
}

}  // namespace tensorway::mesh
