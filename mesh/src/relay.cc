#include "relay.h"

#include <algorithm>
#include <mutex>

#include "tensorway/backend/attempt.h"
#include "tensorway/detail/promise.h"
#include "tensorway/mesh/batch_message.h"

namespace tensorway::mesh {
namespace {

/// Merges the targets' answers to one batch. Any thread may use it.
class AnswerCollector {
 public:
  AnswerCollector(rpc::Agent agent, const BatchHeader& header, rpc::Responder responder)
      : agent_(std::move(agent)),
        meshes_(header.meshes),
        controller_(responder.caller().id),
        responder_(std::move(responder)),
        pending_(header.targets.mask),
        merged_{header.batch, {header.targets.host}} {}

  void add(const Future<rpc::Message>& response) {
    Answer answer;
    const Failure failure = attempt(ErrorKind::kRemote, [&] { answer = read_answer(response.get()); });
    std::unique_lock lock(mutex_);
    if (!responder_) return;
    merged_.merge(answer);
    pending_ &= ~answer.ranks.mask;
    if (failure || pending_ == 0) {
      // After an error the controller asks each rank itself, and finds out which of them is lost.
      rpc::Responder responder = *std::exchange(responder_, std::nullopt);
      lock.unlock();
      responder.respond(failure ? rpc::Message::exception(*failure)
                                : rpc::Message{rpc::MessageType::MESH_RET, merged_.write()});
    } else if (completes_a_mesh(answer.ranks.mask)) {
      rpc::Message progress{rpc::MessageType::MESH_PROGRESS, merged_.write()};
      lock.unlock();
      // If this fails, the controller is gone.
      attempt(ErrorKind::kPeerLost, [&] { agent_.post(controller_, std::move(progress)); });
    }
  }

 private:
  [[nodiscard]] bool completes_a_mesh(RankMask answered) const {
    return std::ranges::any_of(
        meshes_, [&](RankMask mesh) { return (mesh & answered) != 0 && (mesh & pending_) == 0; });
  }

  rpc::Agent agent_;
  const std::vector<RankMask> meshes_;
  const rpc::WorkerId controller_;
  std::mutex mutex_;
  /// Empty once it has responded. The other members do not change after that.
  std::optional<rpc::Responder> responder_;
  RankMask pending_;
  Answer merged_;
};

}  // namespace

void relay_batch(rpc::Agent& agent, const rpc::Message& request, rpc::Responder& responder) {
  const auto [header, contents] = read_batch(request);
  const auto collector = std::make_shared<AnswerCollector>(agent.borrow(), header, std::move(responder));
  std::vector<std::uint32_t> ranks = header.targets.ranks();
  // This rank comes last, so that its own work does not take the CPU from the sending.
  std::ranges::reverse(ranks);
  for (const std::uint32_t rank : ranks) {
    detail::FutureAccess::continue_with(
        send_batch(agent, header.for_rank(rank), contents),
        [collector](const Future<rpc::Message>& response) { collector->add(response); });
  }
}

}  // namespace tensorway::mesh
