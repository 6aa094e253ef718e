#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <vector>

// All random state is that of the controller's default generator. A command that may draw numbers takes a
// seed from it, and each rank makes generators for that command from the seed. So whatever seeds, saves or
// restores the controller's generator does the same for all meshes and streams, without waiting for them.

namespace tensorway::mesh {

/// Draws a command's seed from the controller's generator. Never 0.
std::uint64_t draw_seed();

/// While it lives, this thread's operators draw from its generators in place of the process's default ones,
/// which the other streams share. Owned by that thread.
class CommandGenerators {
 public:
  /// `position` is the rank's index in its mesh, so that another mesh of that shape draws the same numbers.
  CommandGenerators(std::uint64_t seed, std::int64_t position, std::optional<c10::Device> gpu);
  CommandGenerators(const CommandGenerators&) = delete;
  CommandGenerators& operator=(const CommandGenerators&) = delete;
  ~CommandGenerators();

  /// The running command's generators: the CPU's, then the GPU's if any. Empty if the command has no seed.
  static std::vector<at::Generator> current();

 private:
  std::uint64_t seed_;
  std::optional<c10::Device> gpu_;
  /// Made at first use, since most functions draw nothing.
  std::vector<at::Generator> generators_;
  c10::impl::IncludeDispatchKeyGuard intercept_;
  bool was_multithreaded_;
};

}  // namespace tensorway::mesh
