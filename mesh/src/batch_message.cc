#include "tensorway/mesh/batch_message.h"

#include <ATen/EmptyTensor.h>

#include "tensorway/backend/attempt.h"
#include "tensorway/rpc/detail/locking_promise.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::mesh {

Future<rpc::Message> send_batch(rpc::Agent& agent, const BatchHeader& header, const BatchContents& contents) {
  Future<rpc::Message> answer;
  const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] {
    std::vector<at::Tensor> constants = contents.constants;
    for (std::size_t index = 0; index < constants.size(); ++index) {
      if ((header.constants.at(index) & header.targets.mask) == 0)
        constants[index] = at::detail::empty_cpu({0}, constants[index].scalar_type());
    }
    rpc::Message message{
        header.needs_relay() ? rpc::MessageType::MESH_RELAY : rpc::MessageType::MESH_COMMANDS,
        header.write()};
    rpc::attach_tensors(message, constants);
    message.tensors.push_back(contents.commands);
    // A lane's handlers run one at a time. So relaying has a lane of its own, where it never waits for the
    // relay's own commands.
    const Lane lane = 2 * header.stream + (header.needs_relay() ? 2 : 1);
    answer = agent.call(header.targets.lowest(), std::move(message), {.lane = lane}).result;
  });
  if (!failure) return answer;
  rpc::detail::LockingPromise<rpc::Message> unsent(agent);
  unsent.fail(*failure);
  return unsent.future();
}

std::pair<BatchHeader, BatchContents> read_batch(const rpc::Message& request) {
  if (request.tensors.empty()) throw InvalidMessage("a batch has no commands");
  const Buffer& commands = request.tensors.back();
  auto [payload, constants] =
      rpc::read_contents(request.payload, std::span(request.tensors).first(request.tensors.size() - 1));
  return {BatchHeader::read(std::as_bytes(std::span(payload))),
          {{commands.data, commands.size, commands.owner}, std::move(constants)}};
}

}  // namespace tensorway::mesh
