#pragma once

#include <cstdint>

namespace tensorway::mesh {

/// The process-wide settings of torch that change what an operator computes: the default dtype, the choice of
/// deterministic algorithms, the use of cuDNN and oneDNN, and the precision of float32. They are packed into
/// one number, which the controller compares before each command.
using TorchSettings = std::uint64_t;

TorchSettings current_torch_settings();
void apply_torch_settings(TorchSettings settings);

}  // namespace tensorway::mesh
