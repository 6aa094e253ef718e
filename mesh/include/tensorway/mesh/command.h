#pragma once

#include <ATen/core/Tensor.h>

#include "tensorway/backend/wire.h"
#include "tensorway/mesh/nd_slice.h"
#include "tensorway/torch/detail/tensor_layout.h"

// What the controller sends. A `MESH_COMMANDS` is a batch for one stream, the same for all ranks: the
// stream's number, and then commands. Its response lists those that failed, each as its number and a text.
// An offer whose input was poisoned is listed too, with an empty text.

namespace tensorway::mesh {

using TensorId = std::uint64_t;
using StreamId = std::uint32_t;

/// With this bit, an input is the batch's tensor of that index.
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
  static constexpr std::int32_t kNewStorage = -1;
  /// The result is no tensor, and needs no place in the table. Nor does one below this: see `returned`.
  static constexpr std::int32_t kIgnored = -2;
  /// The base of a result that is this input itself, and back.
  static constexpr std::int32_t returned(std::int32_t input) { return kIgnored - 1 - input; }

  struct Output {
    TensorMeta meta;
    /// Or the input that it is a view of. Past the inputs, the count goes on with the outputs.
    std::int32_t base = kNewStorage;
  };

  std::vector<Output> outputs{};
  /// Indices of inputs.
  std::vector<std::uint32_t> mutated{};
};

enum class CommandKind : std::uint8_t {
  kSelect,      ///< The next commands are for the ranks in `argument`.
  kOperator,    ///< `argument` is a call by name.
  kFunction,    ///< `argument` is for the front end.
  kCollective,  ///< The same, but it also runs on poisoned inputs, since other ranks wait for this one.
  kSend,        ///< Keeps a copy of the input for the ranks that take it. `argument` holds `RankPair`s.
  kReceive,     ///< Fetches what the command before has offered; a rank without a hop gets zeros.
  kDrop,
  kStartBorrow,      ///< Begins the loan that has this command's number.
  kBindBorrow,       ///< Its output is what the loan of its number lends, from its first use on.
  kRecordBorrowUse,  ///< The loan in `argument` has been used for the time that `number` says.
  kEndBorrow,        ///< `argument` holds a loan, and the mark to wait for.
  kEnd
};

struct RankPair {
  std::uint32_t from = 0;
  std::uint32_t to = 0;
  /// The index of the source's GPU.
  std::uint32_t device = 0;
};

/// Points into its batch.
struct Command {
  /// Takes the kind, and gives the rest of a command, which need not be read.
  static std::pair<CommandKind, WireReader> next(WireReader& batch);
  static Command read(CommandKind kind, WireReader in);
  void write(WireWriter& batch, const Effects& effects) const;

  CommandKind kind = CommandKind::kSelect;
  std::uint64_t number = 0;
  c10::SmallVector<TensorId, 4> inputs{};
  /// Outputs that are not ignored take this id, and the following.
  TensorId first_output = 0;
  Bytes argument{};
  /// For its random numbers; 0 if it draws none.
  std::uint64_t seed = 0;
  /// Only when read.
  Effects effects{};
};

WireWriter write_slice(const NDSlice& ranks);
NDSlice read_slice(WireReader in);

}  // namespace tensorway::mesh
