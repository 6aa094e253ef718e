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

#include "tensorway/backend/openssl_scope.h"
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

/// Shared by the `OpenSslScope`s. It prefers a fork, which constant traffic would otherwise hold up for ever.
constexpr pthread_rwlock_t kFreeLock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t first_openssl_lock = kFreeLock;
/// A child gets a new one, since its copy counts waiting threads that it does not have.
pthread_rwlock_t* openssl_lock = &first_openssl_lock;
thread_local int openssl_scopes = 0;

/// OpenSSL would free a thread's state as the thread exits, under its locks and outside any scope.
struct OpenSslThread {
  // Its clean-up at exit would free state that the threads of an open context still use.
  OpenSslThread() {
    run([] { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); });
  }
  ~OpenSslThread() {
    // The main thread ends with the process, which in a child must not depend on OpenSSL's locks: other
    // libraries use those outside any scope.
    if (gettid() != getpid()) run(OPENSSL_thread_stop);
  }

  static void run(void (*call)()) {
    pthread_rwlock_rdlock(openssl_lock);
    call();
    pthread_rwlock_unlock(openssl_lock);
  }
};

void before_fork() {
  descriptors.mutex.lock();
  pthread_rwlock_wrlock(openssl_lock);
}

void after_fork_in_parent() {
  pthread_rwlock_unlock(openssl_lock);
  descriptors.mutex.unlock();
}

void after_fork_in_child() {
  pthread_rwlock_unlock(std::exchange(openssl_lock, new pthread_rwlock_t(kFreeLock)));
  ++generation;
  for (std::size_t fd = 0; fd < descriptors.open.size(); ++fd) {
    if (descriptors.open[fd]) ::close(static_cast<int>(fd));
  }
  descriptors.open.clear();
  descriptors.mutex.unlock();
}

[[maybe_unused]] const int kForkHooks =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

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

OpenSslScope::OpenSslScope() noexcept {
  thread_local const OpenSslThread thread;
  if (openssl_scopes++ == 0) pthread_rwlock_rdlock(openssl_lock);
}

OpenSslScope::~OpenSslScope() {
  if (--openssl_scopes == 0) pthread_rwlock_unlock(openssl_lock);
}

Nonce random_nonce() {
  const OpenSslScope scope;
  Nonce nonce;
  if (RAND_bytes(reinterpret_cast<unsigned char*>(nonce.data()), sizeof nonce) != 1) {
    throw Overloaded("OpenSSL has no random bytes to give");
  }
  return nonce;
}

std::string random_hex() { return fmt::format("{:02x}", fmt::join(random_nonce(), "")); }

}  // namespace tensorway
