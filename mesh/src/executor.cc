#include "tensorway/mesh/executor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "loans.h"
#include "spoiled.h"
#include "tensorway/mesh/random.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/devices.h"
#include "tensorway/torch/tensors.h"
#include "transfers.h"

namespace tensorway::mesh {
namespace {

using Tensors = std::vector<at::Tensor>;

/// What a worker's streams share.
struct Common {
  const std::uint32_t rank;
  const std::optional<c10::Device> gpu;
  const FunctionRunner run_function;
  const std::size_t max_nesting;
  Transfers transfers;
  Loans loans{};
  Spoiled spoiled{};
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

bool laid_out_as(const at::Tensor& tensor, const Shape& shape) {
  if (tensor.is_conj() != shape.conj || tensor.is_neg() != shape.neg) return false;
  for (std::size_t dim = 0; dim < shape.sizes.size(); ++dim) {
    if (shape.sizes[dim] > 1 && tensor.strides()[dim] != shape.strides[dim]) return tensor.numel() == 0;
  }
  return tensor.storage_offset() == shape.offset;
}

/// One stream of one worker. Owned by the handler of its lane.
class StreamExecutor {
 public:
  StreamExecutor(Common& common, StreamId id) : common_(common), id_(id) {
    if (common.gpu) stream_ = rpc::detail::new_stream(*common.gpu);
  }

  /// Gives the response's payload.
  std::string run(WireReader batch, const Tensors& constants) {
    // MKL reads its number of threads from a setting of the calling thread.
    at::internal::lazy_init_num_threads();
    const c10::OptionalStreamGuard on_stream(stream_);
    WireWriter faults;
    for (std::optional<std::int64_t> position; !batch.rest().empty();) {
      const auto [kind, body] = Command::next(batch);
      if (!position && kind != Kind::kSelect) continue;
      const Command command = Command::read(kind, body);
      if (kind == Kind::kSelect) {
        position = read_slice(WireReader(command.argument)).index(common_.rank);
      } else if (kind >= Kind::kDrop) {
        keep_books(command);
      } else if (const std::optional<std::string> fault = compute(command, constants, *position)) {
        faults.put(command.number).put_text(*fault);
      }
    }
    return std::string(chars_of(faults.bytes()));
  }

 private:
  struct Entry {
    /// Undefined for poison.
    at::Tensor tensor{};
    /// Of a borrow that has not been used.
    std::uint64_t loan = 0;
  };

  at::Tensor look_up(TensorId id) {
    Entry& entry = table_.at(id);
    if (entry.loan != 0) entry.tensor = common_.loans.borrow(std::exchange(entry.loan, 0), stream_);
    return entry.tensor;
  }

  void keep_books(const Command& command) {
    WireReader argument(command.argument);
    if (command.kind == Kind::kDrop) {
      for (const TensorId id : command.inputs) table_.erase(id);
    } else if (command.kind == Kind::kLend) {
      const at::Tensor lent = look_up(command.inputs.front());
      common_.loans.lend(command.number, lent.defined() ? lent.alias() : lent, stream_);
    } else if (command.kind == Kind::kBorrow) {
      table_[command.first_output].loan = command.number;
    } else if (command.kind == Kind::kMark) {
      common_.loans.mark(argument.get<std::uint64_t>(), command.number, stream_);
    } else {
      const auto loan = argument.get<std::uint64_t>();
      common_.loans.reclaim(loan, argument.get<std::uint64_t>(), stream_);
    }
  }

  /// Gives the text of its own failure. One that it only inherits has been reported already.
  std::optional<std::string> compute(const Command& command, const Tensors& constants,
                                     std::int64_t position) {
    std::optional<std::string> fault;
    Tensors inputs;
    inputs.reserve(command.inputs.size());
    for (const TensorId id : command.inputs) {
      inputs.push_back((id & kConstant) != 0 ? constants.at(id ^ kConstant) : look_up(id));
      if (std::optional<std::string> cause = common_.spoiled.find(inputs.back())) {
        inputs.back().reset();
        if (!cause->empty()) fault = std::move(cause);
      }
    }
    const bool sound = std::ranges::all_of(inputs, [](const at::Tensor& input) { return input.defined(); });
    if (!sound && !fault && command.kind == Kind::kOffer) fault.emplace();

    std::optional<Tensors> outputs;
    try {
      std::optional<CommandGenerators> generators;
      if (command.seed != 0) generators.emplace(command.seed, position, common_.gpu);
      if (sound || command.kind == Kind::kCollective || command.kind == Kind::kOffer)
        outputs = execute(command, inputs);
      if (!sound) outputs.reset();
      if (outputs) fit(command, inputs, *outputs);
    } catch (const c10::Error& error) {
      fault = error.what_without_backtrace();
    } catch (const std::exception& error) {
      fault = error.what();
    }
    const bool good = outputs && !fault;
    TensorId id = command.first_output;
    for (std::size_t index = 0; index < command.effects.outputs.size(); ++index) {
      if (command.effects.outputs[index].base > Effects::kIgnored)
        table_[id++].tensor = good ? std::move((*outputs)[index]) : at::Tensor();
    }
    for (const std::uint32_t input : command.effects.mutated) {
      if (!good && inputs.at(input).defined()) common_.spoiled.add(inputs[input]);
    }
    return fault;
  }

  /// Empty if another rank's failure has reached it.
  std::optional<Tensors> execute(const Command& command, const Tensors& inputs) {
    Tensors outputs;
    if (command.kind == Kind::kOperator) {
      const c10::AutoGradMode no_grad(false);
      const std::string_view call(chars_of(command.argument));
      const c10::IValue result = rpc::detail::run_operator(
          rpc::detail::read_call({rpc::MessageType::SCRIPT_CALL, call, inputs, {}}, common_.max_nesting));
      flatten(result, outputs);
    } else if (command.kind == Kind::kOffer) {
      common_.transfers.offer(command, inputs.at(0), id_);
    } else if (command.kind == Kind::kTake) {
      const Shape& shape = command.effects.outputs.at(0).shape;
      const std::optional<at::Tensor> taken = common_.transfers.take(command, device_for(shape));
      if (taken && !taken->defined()) return std::nullopt;
      outputs.push_back(taken ? *taken : allocate(shape).zero_());
    } else {
      return common_.run_function(command.argument, inputs, id_);
    }
    return outputs;
  }

  [[nodiscard]] c10::Device device_for(const Shape& shape) const {
    if (shape.device == at::kCPU || shape.device == at::kMeta) return shape.device;
    if (!common_.gpu) throw InvalidArgument("this worker has no GPU");
    return *common_.gpu;
  }

  [[nodiscard]] at::Tensor allocate(const Shape& shape) const {
    const auto bytes = static_cast<std::int64_t>(shape.storage_bytes());
    return shape.view(at::empty({bytes}, at::TensorOptions(device_for(shape)).dtype(at::kByte)).storage());
  }

  /// Makes the outputs what the controller takes them for, or throws.
  void fit(const Command& command, const Tensors& inputs, Tensors& outputs) const {
    const std::vector<Effects::Output>& promised = command.effects.outputs;
    if (outputs.size() != promised.size())
      throw InvalidArgument(
          c10::str("it gave ", outputs.size(), " results, but ", promised.size(), " were promised"));
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      const auto& [shape, base] = promised[index];
      at::Tensor& output = outputs[index];
      if (base < Effects::kIgnored && command.kind == Kind::kFunction &&
          !(output.defined() && output.is_set_to(inputs.at(Effects::returned(base))))) {
        throw InvalidArgument(c10::str("result ", index,
                                       " was promised to be an argument itself, but is another tensor; ",
                                       "have the stand-in return torch.empty_like of it"));
      }
      if (base <= Effects::kIgnored) continue;
      // Kernels may leave out a result that their caller has not asked for.
      if (!output.defined() && command.kind == Kind::kOperator) output = allocate(shape);
      if (!output.defined())
        throw InvalidArgument(c10::str("result ", index, " is no tensor, but one was promised"));
      if (output.sizes() != c10::IntArrayRef(shape.sizes) || output.scalar_type() != shape.dtype ||
          output.device().type() != shape.device || output.layout() != at::kStrided) {
        throw InvalidArgument(c10::str("result ", index, " has ",
                                       describe(output.sizes(), output.scalar_type(), output.device().type()),
                                       ", but the controller expects a dense one with ",
                                       describe(shape.sizes, shape.dtype, shape.device)));
      }
      const auto aliases = [&](const at::Tensor& other) {
        return other.defined() && output.is_alias_of(other);
      };
      if (base != Effects::kFresh) {
        const auto which = static_cast<std::size_t>(base);
        if (!aliases(which < inputs.size() ? inputs[which] : outputs.at(which - inputs.size())))
          throw InvalidArgument(c10::str("result ", index,
                                         " was promised as a view, but is none; for a new tensor, have the "
                                         "stand-in return torch.empty_like"));
      } else if (!laid_out_as(output, shape) || std::ranges::any_of(inputs, aliases) ||
                 std::ranges::any_of(std::span(outputs).first(index), aliases)) {
        output = allocate(shape).copy_(output);
      }
    }
  }

  Common& common_;
  const StreamId id_;
  std::optional<c10::Stream> stream_;
  std::unordered_map<TensorId, Entry> table_;
};

struct Executor {
  StreamExecutor& stream(StreamId id) {
    const std::lock_guard lock(mutex);
    return streams.try_emplace(id, common, id).first->second;
  }

  Common common;
  std::mutex mutex{};
  std::map<StreamId, StreamExecutor> streams{};
};

}  // namespace

ExecutorControls serve_commands(rpc::Agent& agent, std::uint32_t rank, std::optional<c10::Device> gpu,
                                FunctionRunner run_function) {
  const std::shared_ptr<Executor> executor(new Executor{
      {rank, gpu, std::move(run_function), agent.config().max_nesting, Transfers(agent.borrow(), rank)}});
  agent.handle(rpc::MessageType::MESH_COMMANDS, [executor](const rpc::Message& request,
                                                           const rpc::WorkerInfo& /*caller*/) {
    if (request.tensors.empty()) throw InvalidMessage("a batch has no commands");
    const std::span<const Buffer> constants(request.tensors.data(), request.tensors.size() - 1);
    WireReader batch(request.tensors.back().bytes());
    StreamExecutor& stream = executor->stream(batch.get<StreamId>());
    return rpc::Message{rpc::MessageType::MESH_RET,
                        stream.run(batch, rpc::read_contents(request.payload, constants).tensors)};
  });
  agent.handle_async(rpc::MessageType::MESH_TAKE,
                     [executor](const rpc::Message& request, rpc::Responder& responder) {
                       executor->common.transfers.serve(request, responder);
                     });
  return {[executor](std::uint32_t lost) { executor->common.transfers.lose(lost); },
          [executor](const at::Tensor& tensor, std::string cause) {
            executor->common.spoiled.add(tensor, std::move(cause));
          }};
}

}  // namespace tensorway::mesh
