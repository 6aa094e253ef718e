#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/context.h"

/// The behaviours that every transport and channel must show. One end serves and the other drives. They talk
/// only through pipes, so they may share a context or run on different hosts.
namespace tensorway::conformance {

/// The driver's choices; they travel to the serving end.
struct Options {
  /// Decides contents, sizes and alignments. The same seed repeats a run on any machine.
  std::uint64_t seed = 0;
  /// The largest buffer of `large_sizes`; other cases stop at 40 MiB. Those that need room to cross a
  /// backend's boundaries use a few MiB regardless.
  std::size_t max_bytes = std::size_t{40} << 20;
  /// A case that has not ended by then fails.
  std::chrono::milliseconds deadline{60'000};
  /// The backends that must be seen to carry the traffic. Empty accepts any configured one.
  std::string transport{};
  std::string channel{};
  /// Where the driving end and the serving end keep their buffers.
  Device device{};
  Device peer_device{};
};

struct Verdict {
  bool passed = false;
  /// What each end saw go wrong, and the seed. Empty if the case passed.
  std::string failure{};
  /// The case ran into its deadline, or could not connect, so that others would most likely fare the same.
  bool stuck = false;
  /// Only from `kTrial`, in place of a failure: why a job would pass the backends over between these ends.
  std::string obstacle{};
};

/// A short case, not among `case_names`, that finds out whether the backends of the options link the two
/// ends.
inline constexpr std::string_view kTrial = "open";

/// Those that apply to the devices of `options`.
std::vector<std::string> case_names(const Options& options = {});

/// Runs one case against the `serve` at `url`. `registry` gives the device's driver, and a second context for
/// cases that need other settings. Throws `InvalidArgument` for a name that `case_names` lacks; all else is
/// in the verdict.
Verdict drive(Context& context, const Registry& registry, std::string_view url, std::string_view name,
              const Options& options);

/// Plays the other end of cases, for one driver at a time, until `listener` is closed.
void serve(Context& context, Listener& listener, const Registry& registry);

}  // namespace tensorway::conformance
