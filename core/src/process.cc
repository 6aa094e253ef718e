#include "tensorway/backend/process.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <system_error>
#include <vector>

#include "tensorway/error.h"

namespace tensorway {
namespace {

/// Every open `Fd`. A fork is an event of the whole process, so no context owns this.
struct OpenDescriptors {
  std::mutex mutex;
  std::vector<bool> open;
};

/// Never destroyed: threads may still close descriptors while the process exits.
OpenDescriptors& descriptors = *new OpenDescriptors;
std::atomic<std::uint32_t> generation = 0;

void close_in_child() {
  ++generation;
  for (std::size_t fd = 0; fd < descriptors.open.size(); ++fd) {
    if (descriptors.open[fd]) ::close(static_cast<int>(fd));
  }
  descriptors.open.clear();
  descriptors.mutex.unlock();
}

[[maybe_unused]] const int kForkHooks =
    pthread_atfork([] { descriptors.mutex.lock(); }, [] { descriptors.mutex.unlock(); }, close_in_child);

}  // namespace

std::uint32_t fork_generation() noexcept { return generation.load(std::memory_order_relaxed); }

Fd Fd::open(const std::function<int()>& make) {
  const std::lock_guard lock(descriptors.mutex);
  Fd made;
  made.fd_ = make();
  made.generation_ = fork_generation();
  if (made) {
    const auto index = static_cast<std::size_t>(made.fd_);
    if (index >= descriptors.open.size()) descriptors.open.resize(index + 1);
    descriptors.open[index] = true;
  }
  return made;
}

Fd& Fd::operator=(Fd&& other) noexcept {
  Fd taken(std::move(other));
  std::swap(fd_, taken.fd_);
  std::swap(generation_, taken.generation_);
  return *this;
}

Fd::~Fd() {
  if (fd_ < 0 || generation_ != fork_generation()) return;
  const std::lock_guard lock(descriptors.mutex);
  descriptors.open[static_cast<std::size_t>(fd_)] = false;
  ::close(fd_);
}

std::string describe_errno(int code) { return std::system_category().message(code); }

Nonce random_nonce() {
  // OpenSSL's clean-up at exit would free state that the threads of an open context still use.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  Nonce nonce;
  if (RAND_bytes(reinterpret_cast<unsigned char*>(nonce.data()), sizeof nonce) != 1) {
    throw Overloaded("OpenSSL has no random bytes to give");
  }
  return nonce;
}

std::string random_hex() { return fmt::format("{:02x}", fmt::join(random_nonce(), "")); }

}  // namespace tensorway
