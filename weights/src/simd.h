#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Vector instructions are chosen at run time, so one binary runs on every CPU of its architecture.

namespace tensorway::weights {

#if defined(__x86_64__)
inline bool has_avx2() { return __builtin_cpu_supports("avx2") != 0; }

template <typename Loop>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Loop& loop) {
  loop();
}
#endif

/// Runs a loop that the compiler vectorises, as it was compiled for the widest vectors that this CPU has.
template <typename Loop>
void vectorised(const Loop& loop) {
#if defined(__x86_64__)
  if (has_avx2()) return run_with_avx2(loop);
#endif
  loop();
}

}  // namespace tensorway::weights
