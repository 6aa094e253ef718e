#pragma once

#include <ATen/core/Tensor.h>

#include "tensorway/backend/wire.h"
#include "tensorway/mesh/batch.h"
#include "tensorway/mesh/nd_slice.h"
#include "tensorway/torch/detail/tensor_layout.h"

// The commands of a batch. All ranks get the same bytes, and each runs the commands of its own meshes.
//
// A tensor is poisoned if the command that was to make or write it has failed. Commands with a poisoned input
// do not run, and their outputs are poisoned in turn.

namespace tensorway::mesh {

using TensorId = std::uint64_t;

/// An input id with this bit set is an index into the local tensors that travel with the batch.
inline constexpr TensorId kConstant = TensorId{1} << 63;

/// All that the controller knows of a tensor: its layout, and the type of its device.
struct TensorMeta : rpc::detail::TensorLayout {
  static TensorMeta of(const at::Tensor& tensor) {
    return {TensorLayout::of(tensor), tensor.device().type()};
  }

  c10::DeviceType device = at::kCPU;
};

/// What a command does to tensors, as inferred without data.
struct Effects {
  // Special values of `Output::base`.
  static constexpr std::int32_t kNewStorage = -1;
  /// The result is not a tensor. Results with this base or a lower one get no tensor id.
  static constexpr std::int32_t kIgnored = -2;
  /// The base of a result that is input number `input` itself. Applied to such a base, it gives the input.
  static constexpr std::int32_t returned(std::int32_t input) { return kIgnored - 1 - input; }

  struct Output {
    TensorMeta meta;
    /// If not negative, the tensor that this is a view of: an index into the inputs followed by the outputs.
    std::int32_t base = kNewStorage;
  };

  std::vector<Output> outputs{};
  /// The indices of the inputs that the command writes.
  std::vector<std::uint32_t> mutated{};
};

enum class CommandKind : std::uint8_t {
  kSelect,      ///< The next commands are for the ranks in `argument`.
  kOperator,    ///< `argument` names a torch operator and holds its arguments.
  kFunction,    ///< `argument` goes to the `FunctionRunner`, which runs Python.
  kCollective,  ///< Like `kFunction`, but also runs on poisoned inputs, since other ranks wait for it.
  kSend,        ///< Stages a copy of the input for its receivers. `argument` is a `TransferRoute`.
  kReceive,     ///< Fetches what the preceding `kSend` has staged. A rank without a source gets zeros.
  // These only update tables, and cannot fail.
  kDrop,             ///< Frees the inputs.
  kStartBorrow,      ///< On the owner's stream: offers the input under the borrow id in `number`.
  kBindBorrow,       ///< On the borrower's stream: the output is the tensor of borrow `number`.
  kRecordBorrowUse,  ///< On the borrower's stream: the borrow in `argument` has had `number` uses.
  kEndBorrow,        ///< On the owner's stream: `argument` holds a borrow id and the uses to wait for.
  kCount
};

/// Who sends to whom in a transfer. Each source in turn sends to the next `fan_out()` receivers.
struct TransferRoute {
  static TransferRoute read(Bytes bytes);
  [[nodiscard]] WireWriter write() const;
  [[nodiscard]] std::int64_t fan_out() const { return receivers.size() / sources.size(); }

  NDSlice sources;
  NDSlice receivers;
};

/// One command of a batch. When read, `argument` points into the batch.
struct Command {
  /// Splits the next command off `batch`, so that a rank can skip it without parsing it.
  static std::pair<CommandKind, WireReader> next(WireReader& batch);
  static Command read(CommandKind kind, WireReader in);
  void write(WireWriter& batch, const Effects& effects) const;

  CommandKind kind = CommandKind::kSelect;
  std::uint64_t number = 0;
  c10::SmallVector<TensorId, 4> inputs{};
  /// The outputs that get an id are numbered from here.
  TensorId first_output = 0;
  Bytes argument{};
  /// Seeds the command's random numbers; 0 if it draws none.
  std::uint64_t seed = 0;
  /// Filled by `read`. `write` takes the effects separately, to avoid a copy.
  Effects effects{};
};

WireWriter write_slice(const NDSlice& ranks);
NDSlice read_slice(WireReader& in);

}  // namespace tensorway::mesh
