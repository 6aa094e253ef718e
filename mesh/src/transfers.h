#pragma once

#include <map>
#include <mutex>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// One worker's ends of `to_mesh`. Any thread may use it.
///
/// The receiver calls for its tensor, so it learns of a dead source as any caller does. The source keeps a
/// copy and goes on, so it never waits for a receiver.
class Transfers {
 public:
  Transfers(rpc::Agent agent, std::uint32_t rank) : agent_(std::move(agent)), rank_(rank) {}

  /// An undefined tensor is poison.
  void offer(const Command& command, const at::Tensor& tensor);
  /// Empty if this rank has no hop. `device` is where the tensor is to be.
  std::optional<at::Tensor> take(const Command& command, c10::Device device);
  /// The handler of `MESH_TAKE`.
  void serve(const rpc::Message& request, rpc::Responder& responder);

 private:
  struct Offer {
    at::Tensor copy;
    rpc::Streams::Handover handover;
  };
  /// The offer's command, and the rank that takes it.
  using Key = std::pair<std::uint64_t, std::uint32_t>;

  static void hand_out(const Offer& offer, rpc::Responder& responder);

  rpc::Agent agent_;
  const std::uint32_t rank_;
  std::mutex mutex_;
  /// Whichever comes first waits here.
  std::map<Key, Offer> offers_;
  std::map<Key, rpc::Responder> takers_;
};

}  // namespace tensorway::mesh
