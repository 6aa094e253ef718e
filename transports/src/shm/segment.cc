#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>

#include "tensorway/error.h"

namespace tensorway::transports {
namespace {

constexpr std::size_t kMaxRingBytes = std::size_t{64} << 20;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

}  // namespace

Fd Segment::create(std::size_t ring_bytes) {
  Fd memory = Fd::open([] { return memfd_create("tensorway", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!memory || ftruncate(memory.get(), static_cast<off_t>(kControlBytes + 2 * ring_bytes)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, kSeals) != 0) {
    throw PeerLost("cannot make shared memory: " + describe_errno(errno));
  }
  return memory;
}

Segment::Segment(const Fd& memory) {
  struct stat status {};
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(memory.get(), &status) != 0) {
    throw PeerLost("its shared memory is not sealed");
  }
  inode_ = status.st_ino;
  const auto size = static_cast<std::size_t>(status.st_size);
  ring_bytes_ = (size - kControlBytes) / 2;
  if (!std::has_single_bit(ring_bytes_) || ring_bytes_ > kMaxRingBytes ||
      size != kControlBytes + 2 * ring_bytes_) {
    throw PeerLost("its shared memory has a wrong size");
  }
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (mapping == MAP_FAILED) throw PeerLost("cannot map shared memory: " + describe_errno(errno));
  madvise(mapping, size, MADV_DONTFORK);
  mapping_ = static_cast<std::byte*>(mapping);
}

Segment::~Segment() {
  // A forked child never had the mapping, and may have something else at its address.
  if (generation_ == fork_generation()) munmap(mapping_, kControlBytes + 2 * ring_bytes_);
}

}  // namespace tensorway::transports
