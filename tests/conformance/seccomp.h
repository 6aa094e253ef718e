#pragma once

#include <cstdint>
#include <initializer_list>

namespace tensorway::test {

/// From now on the kernel answers these system calls with `action`, a `SECCOMP_RET_*` value, on the calling
/// thread and on those that it starts.
void filter_system_calls(std::initializer_list<std::uint32_t> numbers, std::uint32_t action);

}  // namespace tensorway::test
