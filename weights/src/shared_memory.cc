#include "tensorway/weights/shared_memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "tensorway/backend/wire.h"

namespace tensorway::weights {
namespace {

/// A reader would die of SIGBUS if the file shrank.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

std::string memfd_name(std::uint64_t id) { return "tensorway-weights-" + std::to_string(id); }

/// Whether the link at `path`, in /proc, leads to the memfd with that id.
bool leads_to(const std::string& path, std::uint64_t id) {
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored).native() == "/memfd:" + memfd_name(id) + " (deleted)";
}

std::atomic_ref<Version> version_in(std::byte* header) {
  return std::atomic_ref(*reinterpret_cast<Version*>(header));
}

std::atomic_ref<Version> discarded_in(std::byte* header) { return version_in(header + sizeof(Version)); }

}  // namespace

std::uint64_t random_id() { return WireReader(random_nonce()).get<std::uint64_t>() | 1; }

SharedMemory::SharedMemory(std::int64_t size)
    : address_{random_id(), getpid()}, mapped_bytes_(kHeaderBytes + size), fd_(Fd::open([&] {
        return memfd_create(memfd_name(address_.id).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
      })) {
  address_.descriptor = fd_.get();
  const auto allocate = [&] { return fallocate(fd_.get(), 0, 0, static_cast<off_t>(mapped_bytes_)); };
  if (!fd_ || fchmod(fd_.get(), S_IRUSR) != 0 || TEMP_FAILURE_RETRY(allocate()) != 0 ||
      fcntl(fd_.get(), F_ADD_SEALS, kSeals) != 0) {
    throw Overloaded("cannot allocate " + std::to_string(size) +
                     " bytes for a version: " + describe_errno(errno));
  }
  map(PROT_READ | PROT_WRITE, MAP_POPULATE);
}

SharedMemory::SharedMemory(const Address& address, std::int64_t size)
    : address_(address), mapped_bytes_(kHeaderBytes + size) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  // Checked before, so that no other file is opened, and after, since the descriptor may have been reused.
  if (leads_to(path, address.id))
    fd_ = Fd::open([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY); });
  struct stat file {};
  if (!fd_ || !leads_to("/proc/self/fd/" + std::to_string(fd_.get()), address.id) ||
      (fcntl(fd_.get(), F_GET_SEALS) & kSeals) != kSeals || fstat(fd_.get(), &file) != 0 ||
      file.st_size != static_cast<off_t>(mapped_bytes_)) {
    throw InvalidArgument("cannot open its snapshot at " + path +
                          ", which needs the same user and PID namespace");
  }
  map(PROT_READ, 0);
}

SharedMemory::~SharedMemory() { munmap(mapping_, mapped_bytes_); }

void SharedMemory::map(int protection, int flags) {
  void* mapping = mmap(nullptr, mapped_bytes_, protection, MAP_SHARED | flags, fd_.get(), 0);
  if (mapping == MAP_FAILED) throw Overloaded("cannot map a version: " + describe_errno(errno));
  // A forked child, such as a data loader's, would keep the memory and its lock alive.
  madvise(mapping, mapped_bytes_, MADV_DONTFORK);
  mapping_ = static_cast<std::byte*>(mapping);
}

bool SharedMemory::try_claim() {
  if (flock(fd_.get(), LOCK_EX | LOCK_NB) != 0) return false;
  set_version(0);
  flock(fd_.get(), LOCK_UN);
  return true;
}

void SharedMemory::set_version(Version version) { version_in(mapping_) = version; }

bool SharedMemory::discarded() const { return discarded_in(mapping_) != 0; }

void SharedMemory::discard() {
  discarded_in(mapping_) = 1;
  if (try_claim())
    fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, kHeaderBytes,
              static_cast<off_t>(mapped_bytes_));
}

bool SharedMemory::try_pin(Version version) {
  if (flock(fd_.get(), LOCK_SH | LOCK_NB) != 0) return false;
  if (version_in(mapping_) == version) return true;
  unpin();
  return false;
}

void SharedMemory::unpin() { flock(fd_.get(), LOCK_UN); }

}  // namespace tensorway::weights
