#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// One worker's ends of `to_mesh`. Any thread may use it.
///
/// The receiver calls for its tensor, so it learns of a dead source as any caller does. The source keeps a
/// copy and goes on, unless its stream has too many of those already.
class Transfers {
 public:
  Transfers(rpc::Agent agent, std::uint32_t rank) : agent_(std::move(agent)), rank_(rank) {}

  /// An undefined tensor is poison.
  void send(const Command& command, const at::Tensor& tensor, StreamId stream);
  /// Drops what waits for that rank, and offers it no more.
  void on_rank_lost(std::uint32_t rank);
  /// Empty if this rank has no hop. `device` is where the tensor is to be.
  std::optional<at::Tensor> receive(const Command& command, c10::Device device);
  /// The handler of `MESH_TAKE`.
  void serve(const rpc::Message& request, rpc::Responder& responder);

 private:
  struct StagedCopy {
    at::Tensor tensor;
    rpc::Streams::Handover handover;
    StreamId stream = 0;
    std::size_t bytes = 0;
  };
  /// The offer's command, and the rank that takes it.
  using Key = std::pair<std::uint64_t, std::uint32_t>;

  static void respond_with(const StagedCopy& staged, rpc::Responder& responder);

  rpc::Agent agent_;
  const std::uint32_t rank_;
  std::mutex mutex_;
  /// Whichever comes first waits here.
  std::map<Key, StagedCopy> staged_;
  std::map<Key, rpc::Responder> early_requests_;
  std::set<std::uint32_t> lost_;
  /// Of `staged_`.
  std::map<StreamId, std::size_t> staged_bytes_;
  std::condition_variable room_freed_;
};

}  // namespace tensorway::mesh
