#include "conformance/seccomp.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include <cerrno>
#include <cstddef>
#include <system_error>
#include <vector>

namespace tensorway::test {

void filter_system_calls(std::initializer_list<std::uint32_t> numbers, std::uint32_t action) {
  std::vector<sock_filter> steps{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)}};
  for (const std::uint32_t number : numbers) {
    steps.push_back({BPF_JMP | BPF_JEQ | BPF_K, 0, 1, number});
    steps.push_back({BPF_RET | BPF_K, 0, 0, action});
  }
  steps.push_back({BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW});
  const sock_fprog program{static_cast<std::uint16_t>(steps.size()), steps.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw std::system_error(errno, std::generic_category(), "installing a seccomp filter");
  }
}

}  // namespace tensorway::test
