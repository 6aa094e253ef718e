// Non-blocking communicators of two ranks, whose kernels run on the streams of the stand-in driver.

#include <cuda.h>
#include <nccl.h>

#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "common.h"
#include "nccl/wires.h"
#include "standin/standin.h"

namespace standin {
namespace {

struct Piece {
  void* data;
  std::size_t size;
};

/// What kernels need of a communicator, which they may outlast.
struct Shared {
  /// An operation that has failed never ends by itself, and the host need not hear of it.
  void hang(bool tell) {
    if (tell) state = ncclRemoteError;
    aborted.wait(false);
  }

  Wires wires;
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<bool> aborted = false;
};

struct Kernel {
  void run() const {
    const auto each = [this](const std::vector<Piece>& pieces, auto cross) {
      for (const Piece& piece : pieces) {
        if (!(shared->wires.*cross)(standin_host_address(piece.data, piece.size), piece.size))
          return shared->hang(tells);
      }
    };
    std::jthread sender;
    if (!sends.empty()) sender = std::jthread([&] { each(sends, &Wires::send); });
    each(receives, &Wires::receive);
  }

  std::shared_ptr<Shared> shared;
  cudaStream_t stream = nullptr;
  std::vector<Piece> sends, receives;
  bool tells = false;
};

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  Kernel kernel;
};
thread_local Group group;

std::atomic<const char*> last_error = "";

/// Two ranks with the same one are refused.
std::string place_of_current_device() {
  CUdevice device = 0;
  CUuuid uuid{};
  if (cuCtxGetDevice(&device) != CUDA_SUCCESS || cuDeviceGetUuid(&uuid, device) != CUDA_SUCCESS)
    fatal("ncclCommInitRankConfig without a current device");
  static const std::string host = std::getenv("NCCL_HOSTID") != nullptr ? std::getenv("NCCL_HOSTID") : "";
  return std::string(uuid.bytes, 4) + host;
}

}  // namespace
}  // namespace standin

using namespace standin;

struct ncclComm {
  explicit ncclComm(int own_rank) : rank(own_rank), dice(1000 + own_rank) { cuCtxGetCurrent(&context); }

  /// The frame of every call on a communicator.
  auto enter() {
    if (entered.exchange(true)) fatal("two threads use one NCCL communicator at once");
    const auto leave = [](std::atomic<bool>* flag) { *flag = false; };
    return std::unique_ptr<std::atomic<bool>, decltype(leave)>(&entered, leave);
  }

  template <typename Job>
  ncclResult_t start(Job job) {
    shared->state = ncclInProgress;
    worker = std::jthread([this, job = std::move(job), delay = dice.delay()]() mutable {
      std::this_thread::sleep_for(delay);
      cuCtxSetCurrent(context);
      ncclResult_t expected = ncclInProgress;
      shared->state.compare_exchange_strong(expected, job());
    });
    return ncclInProgress;
  }

  const int rank;
  Dice dice;
  CUcontext context = nullptr;
  const std::shared_ptr<Shared> shared = std::make_shared<Shared>();
  std::atomic<bool> entered = false;
  std::jthread worker;
};

namespace {

ncclResult_t add(std::vector<Piece> Kernel::*way, Piece piece, ncclDataType_t type, int peer, ncclComm_t comm,
                 cudaStream_t stream) {
  if (type != ncclUint8 || (group.comm != nullptr && (group.comm != comm || group.kernel.stream != stream)))
    fatal("only bytes, and groups on one communicator and stream, are modelled");
  {
    const auto inside = comm->enter();
    const ncclResult_t state = comm->shared->state;
    if (state == ncclInProgress || peer != 1 - comm->rank) return ncclInvalidArgument;
    if (state != ncclSuccess) return state;
  }
  ncclGroupStart();
  group.comm = comm;
  group.kernel.stream = stream;
  (group.kernel.*way).push_back(piece);
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclInvalidUsage) return "invalid usage";
  return result == ncclRemoteError ? "the other rank has gone" : "invalid argument";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "standin-nccl-%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (ranks != 2 || config == nullptr || config->blocking != 0)
    fatal("only non-blocking communicators of two ranks are modelled");
  ncclComm* comm = *result = new ncclComm(rank);
  return comm->start([comm, id, place = place_of_current_device()] {
    Wires& wires = comm->shared->wires;
    const std::string other = wires.connect(id.internal, comm->rank) ? wires.trade(place) : "";
    if (other != place) return other.empty() ? ncclRemoteError : ncclSuccess;
    last_error = "two ranks are on the same GPU";
    return ncclInvalidUsage;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto inside = comm->enter();
  *state = comm->shared->state;
  return ncclSuccess;
}

// Kernels end soon after, but not before it returns.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  static_cast<void>(comm->enter().release());
  comm->shared->aborted = true;
  comm->shared->aborted.notify_all();
  comm->shared->wires.cut();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || group.comm == nullptr) return ncclSuccess;
  ncclComm_t comm = std::exchange(group.comm, nullptr);
  const auto inside = comm->enter();
  auto kernel = std::make_unique<Kernel>(std::exchange(group.kernel, {}));
  kernel->shared = comm->shared;
  kernel->tells = comm->dice.below(2) == 0;
  return comm->start([kernel = std::move(kernel)]() mutable {
    const auto run = [](void* box) { std::unique_ptr<Kernel>(static_cast<Kernel*>(box))->run(); };
    if (standin_launch_kernel(kernel->stream, run, kernel.get()) != CUDA_SUCCESS)
      return ncclUnhandledCudaError;
    static_cast<void>(kernel.release());
    return ncclSuccess;
  });
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(&Kernel::sends, {const_cast<void*>(data), count}, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(&Kernel::receives, {data, count}, type, peer, comm, stream);
}
