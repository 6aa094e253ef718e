#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// Sends and receives one worker's tensors for `to_mesh`. Any thread may use it.
///
/// The receiver requests its tensor by RPC, so a dead source fails it as it fails any call. The source stages
/// a copy and goes on; it waits only while its stream has too many bytes staged.
class Transfers {
 public:
  Transfers(rpc::Agent agent, std::uint32_t rank) : agent_(std::move(agent)), rank_(rank) {}

  /// `tensor` is undefined if it is poisoned.
  void send(const Command& command, const at::Tensor& tensor, StreamId stream);
  /// Drops the copies staged for that rank, and stages no more for it.
  void on_rank_lost(std::uint32_t rank);
  /// Returns the tensor on `device`, or nothing if this rank has no source.
  std::optional<at::Tensor> receive(const Command& command, c10::Device device);
  /// A request for a tensor on a GPU has to name the source's.
  void set_gpu_of(std::uint32_t rank, std::uint8_t gpu);
  /// The handler of `MESH_TAKE`.
  void serve(const rpc::Message& request, rpc::Responder& responder);

 private:
  struct StagedCopy {
    at::Tensor tensor;
    rpc::Streams::Handover handover;
    StreamId stream = 0;
    std::size_t bytes = 0;
  };
  /// The number of the `kSend`, and the receiving rank.
  using Key = std::pair<std::uint64_t, std::uint32_t>;

  static void respond_with(const StagedCopy& staged, rpc::Responder& responder);

  rpc::Agent agent_;
  const std::uint32_t rank_;
  std::mutex mutex_;
  /// A copy waits here for its request, or a request for its copy.
  std::map<Key, StagedCopy> staged_;
  std::map<Key, rpc::Responder> early_requests_;
  std::set<std::uint32_t> lost_;
  std::map<std::uint32_t, std::uint8_t> gpu_of_rank_;
  /// The size of the copies in `staged_`.
  std::map<StreamId, std::size_t> staged_bytes_;
  std::condition_variable room_freed_;
};

}  // namespace tensorway::mesh
