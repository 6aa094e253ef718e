#include "tensorway/mesh/executor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "batch_queue.h"
#include "borrow_table.h"
#include "failed_storages.h"
#include "relay.h"
#include "tensorway/mesh/batch_message.h"
#include "tensorway/mesh/random.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/devices.h"
#include "tensorway/torch/tensors.h"
#include "transfers.h"

namespace tensorway::mesh {
namespace {

using Tensors = std::vector<at::Tensor>;

/// What a worker's streams share.
struct SharedState {
  const std::uint32_t rank;
  const std::optional<c10::Device> gpu;
  const FunctionRunner run_function;
  const std::size_t max_nesting;
  Transfers transfers;
  BorrowTable borrows{};
  FailedStorages failed_storages{};
};

// NOLINTNEXTLINE(misc-no-recursion): as deep as an operator's results
void flatten(const c10::IValue& value, Tensors& leaves) {
  if (!value.isList() && !value.isTuple())
    return leaves.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  for (const c10::IValue& item : rpc::detail::items_of(value)) flatten(item, leaves);
}

std::string describe(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::DeviceType device) {
  return c10::str("sizes ", sizes, " and type ", dtype, " on ", device);
}

bool laid_out_as(const at::Tensor& tensor, const TensorMeta& meta) {
  if (tensor.is_conj() != meta.conj || tensor.is_neg() != meta.neg) return false;
  for (std::size_t dim = 0; dim < meta.sizes.size(); ++dim) {
    if (meta.sizes[dim] > 1 && tensor.strides()[dim] != meta.strides[dim]) return tensor.numel() == 0;
  }
  return tensor.storage_offset() == meta.offset;
}

/// One stream of one worker. Owned by whichever thread the stream's `BatchQueue` runs a batch on.
class StreamExecutor {
 public:
  StreamExecutor(SharedState& shared, StreamId id) : shared_(shared), id_(id) {
    if (shared.gpu) stream_ = rpc::detail::new_stream(*shared.gpu);
  }

  std::vector<Report> run(const BatchContents& contents) {
    // MKL reads its number of threads from a setting of the calling thread.
    at::internal::lazy_init_num_threads();
    const c10::OptionalStreamGuard on_stream(stream_);
    WireReader batch(contents.commands.bytes());
    std::vector<Report> reports;
    for (std::optional<std::int64_t> position; !batch.rest().empty();) {
      const auto [kind, body] = Command::next(batch);
      if (!position && kind != CommandKind::kSelect) continue;
      const Command command = Command::read(kind, body);
      if (kind == CommandKind::kSelect) {
        WireReader ranks(command.argument);
        position = read_slice(ranks).index(shared_.rank);
      } else if (kind >= CommandKind::kDrop) {
        update_table(command);
      } else if (std::optional<Report> report = run_command(command, contents.constants, *position)) {
        reports.push_back(std::move(*report));
      }
    }
    return reports;
  }

 private:
  struct Entry {
    /// Undefined if it is poisoned.
    at::Tensor tensor{};
    /// Set for a borrow until its first use, which waits for the owner.
    std::uint64_t borrow_id = 0;
  };

  at::Tensor look_up(TensorId id) {
    Entry& entry = table_.at(id);
    if (entry.borrow_id != 0)
      entry.tensor = shared_.borrows.wait_for_tensor(std::exchange(entry.borrow_id, 0), stream_);
    return entry.tensor;
  }

  void update_table(const Command& command) {
    WireReader argument(command.argument);
    if (command.kind == CommandKind::kDrop) {
      for (const TensorId id : command.inputs) table_.erase(id);
    } else if (command.kind == CommandKind::kStartBorrow) {
      const at::Tensor source = look_up(command.inputs.front());
      shared_.borrows.start(command.number, source.defined() ? source.alias() : source, stream_);
    } else if (command.kind == CommandKind::kBindBorrow) {
      table_[command.first_output].borrow_id = command.number;
    } else if (command.kind == CommandKind::kRecordBorrowUse) {
      shared_.borrows.record_use(argument.get<std::uint64_t>(), command.number, stream_);
    } else {
      const auto borrow_id = argument.get<std::uint64_t>();
      shared_.borrows.end(borrow_id, argument.get<std::uint64_t>(), stream_);
    }
  }

  /// A failure that the command only inherits from an input has been reported already, so it gives no error.
  std::optional<Report> run_command(const Command& command, const Tensors& constants, std::int64_t position) {
    std::optional<std::string> fault;
    Tensors inputs;
    inputs.reserve(command.inputs.size());
    for (const TensorId id : command.inputs) {
      inputs.push_back((id & kConstant) != 0 ? constants.at(id ^ kConstant) : look_up(id));
      if (std::optional<std::string> cause = shared_.failed_storages.find(inputs.back())) {
        inputs.back().reset();
        if (!cause->empty()) fault = std::move(cause);
      }
    }
    const bool inputs_valid =
        std::ranges::all_of(inputs, [](const at::Tensor& input) { return input.defined(); });

    std::optional<CommandResult> result;
    try {
      std::optional<CommandGenerators> generators;
      if (command.seed != 0) generators.emplace(command.seed, position, shared_.gpu);
      if (inputs_valid || command.kind == CommandKind::kCollective || command.kind == CommandKind::kSend)
        result = execute(command, inputs);
      if (!inputs_valid) result.reset();
      if (result) match_outputs(command, inputs, result->outputs);
    } catch (const c10::Error& error) {
      fault = error.what_without_backtrace();
    } catch (const std::exception& error) {
      fault = error.what();
    }
    const bool succeeded = result && !fault;
    TensorId id = command.first_output;
    for (std::size_t index = 0; index < command.effects.outputs.size(); ++index) {
      if (command.effects.outputs[index].base > Effects::kIgnored)
        table_[id++].tensor = succeeded ? std::move(result->outputs[index]) : at::Tensor();
    }
    for (const std::uint32_t input : command.effects.mutated) {
      if (!succeeded && inputs.at(input).defined()) shared_.failed_storages.add(inputs[input]);
    }
    if (fault) return Report{command.number, Report::Kind::kError, std::move(*fault)};
    if (!inputs_valid && command.kind == CommandKind::kSend)
      return Report{command.number, Report::Kind::kPoisonedInput};
    if (!result || result->value.empty()) return std::nullopt;
    return Report{command.number, Report::Kind::kValue, std::move(result->value)};
  }

  /// Returns nothing if the command failed because of another rank.
  std::optional<CommandResult> execute(const Command& command, const Tensors& inputs) {
    Tensors outputs;
    if (command.kind == CommandKind::kOperator) {
      const c10::AutoGradMode no_grad(false);
      const std::string_view call(chars_of(command.argument));
      const c10::IValue result = rpc::detail::run_operator(
          rpc::detail::read_call({rpc::MessageType::SCRIPT_CALL, call, inputs, {}}, shared_.max_nesting));
      flatten(result, outputs);
    } else if (command.kind == CommandKind::kSend) {
      shared_.transfers.send(command, inputs.at(0), id_);
    } else if (command.kind == CommandKind::kReceive) {
      const TensorMeta& meta = command.effects.outputs.at(0).meta;
      const std::optional<at::Tensor> received = shared_.transfers.receive(command, device_for(meta));
      if (received && !received->defined()) return std::nullopt;
      outputs.push_back(received ? *received : allocate(meta).zero_());
    } else {
      return shared_.run_function(command.argument, inputs, id_);
    }
    return CommandResult{std::move(outputs)};
  }

  [[nodiscard]] c10::Device device_for(const TensorMeta& meta) const {
    if (meta.device == at::kCPU || meta.device == at::kMeta) return meta.device;
    if (!shared_.gpu) throw InvalidArgument("this worker has no GPU");
    return *shared_.gpu;
  }

  [[nodiscard]] at::Tensor allocate(const TensorMeta& meta) const {
    const auto bytes = static_cast<std::int64_t>(meta.storage_bytes());
    return meta.view(at::empty({bytes}, at::TensorOptions(device_for(meta)).dtype(at::kByte)).storage());
  }

  /// Checks the outputs against what the controller has inferred, and copies those whose layout or aliasing
  /// differs. Throws if that cannot make them match.
  void match_outputs(const Command& command, const Tensors& inputs, Tensors& outputs) const {
    const std::vector<Effects::Output>& expected = command.effects.outputs;
    if (outputs.size() != expected.size())
      throw InvalidArgument(
          c10::str("it gave ", outputs.size(), " results, but ", expected.size(), " were promised"));
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      const auto& [meta, base] = expected[index];
      at::Tensor& output = outputs[index];
      if (base < Effects::kIgnored && command.kind == CommandKind::kFunction &&
          !(output.defined() && output.is_set_to(inputs.at(Effects::returned(base))))) {
        throw InvalidArgument(c10::str("result ", index,
                                       " was promised to be an argument itself, but is another tensor; ",
                                       "have the stand-in return torch.empty_like of it"));
      }
      if (base <= Effects::kIgnored) continue;
      // Kernels may leave out a result that their caller has not asked for.
      if (!output.defined() && command.kind == CommandKind::kOperator) output = allocate(meta);
      if (!output.defined())
        throw InvalidArgument(c10::str("result ", index, " is no tensor, but one was promised"));
      if (output.sizes() != c10::IntArrayRef(meta.sizes) || output.scalar_type() != meta.dtype ||
          output.device().type() != meta.device || output.layout() != at::kStrided) {
        throw InvalidArgument(c10::str(
            "result ", index, " has ", describe(output.sizes(), output.scalar_type(), output.device().type()),
            ", but the controller expects a dense one with ", describe(meta.sizes, meta.dtype, meta.device)));
      }
      const auto aliases = [&](const at::Tensor& other) {
        return other.defined() && output.is_alias_of(other);
      };
      if (base != Effects::kNewStorage) {
        const auto which = static_cast<std::size_t>(base);
        if (!aliases(which < inputs.size() ? inputs[which] : outputs.at(which - inputs.size())))
          throw InvalidArgument(c10::str("result ", index,
                                         " was promised as a view, but is none; for a new tensor, have the "
                                         "stand-in return torch.empty_like"));
      } else if (!laid_out_as(output, meta) || std::ranges::any_of(inputs, aliases) ||
                 std::ranges::any_of(std::span(outputs).first(index), aliases)) {
        output = allocate(meta).copy_(output);
      }
    }
  }

  SharedState& shared_;
  const StreamId id_;
  std::optional<c10::Stream> stream_;
  std::unordered_map<TensorId, Entry> table_;
};

/// One worker. Any thread may use it.
struct Executor {
  struct Stream {
    Stream(SharedState& state, StreamId id) : executor(state, id) {}

    BatchQueue queue;
    StreamExecutor executor;
  };

  /// The handler of `MESH_COMMANDS`.
  void serve(const rpc::Message& request, rpc::Responder& responder) {
    std::pair<BatchHeader, BatchContents> batch = read_batch(request);
    const BatchHeader& header = batch.first;
    std::unique_lock lock(mutex);
    Stream& stream = streams.try_emplace(header.stream, shared, header.stream).first->second;
    lock.unlock();
    stream.queue.submit(
        header, [&stream, contents = std::move(batch.second)] { return stream.executor.run(contents); },
        [responder = std::move(responder)](const Answer& answer, const Failure& failure) mutable {
          responder.respond(failure ? rpc::Message::exception(*failure)
                                    : rpc::Message{rpc::MessageType::MESH_RET, answer.write()});
        });
  }

  SharedState shared;
  std::mutex mutex{};
  std::map<StreamId, Stream> streams{};
};

}  // namespace

ExecutorControls serve_commands(rpc::Agent& agent, std::uint32_t rank, std::optional<c10::Device> gpu,
                                FunctionRunner run_function) {
  const std::shared_ptr<Executor> executor(new Executor{
      {rank, gpu, std::move(run_function), agent.config().max_nesting, Transfers(agent.borrow(), rank)}});
  agent.handle_async(rpc::MessageType::MESH_COMMANDS,
                     [executor](const rpc::Message& request, rpc::Responder& responder) {
                       executor->serve(request, responder);
                     });
  agent.handle_async(
      rpc::MessageType::MESH_RELAY,
      [own = std::make_shared<rpc::Agent>(agent.borrow())](
          const rpc::Message& request, rpc::Responder& responder) { relay_batch(*own, request, responder); });
  agent.handle_async(rpc::MessageType::MESH_TAKE,
                     [executor](const rpc::Message& request, rpc::Responder& responder) {
                       executor->shared.transfers.serve(request, responder);
                     });
  return {[executor](std::uint32_t lost) { executor->shared.transfers.on_rank_lost(lost); },
          [executor](std::uint32_t peer, std::uint8_t index) {
            executor->shared.transfers.set_gpu_of(peer, index);
          },
          [executor](const at::Tensor& tensor, std::string cause) {
            executor->shared.failed_storages.add(tensor, std::move(cause));
          }};
}

}  // namespace tensorway::mesh
