#pragma once

#include <torch/csrc/distributed/rpc/message.h>
#include <torch/csrc/distributed/rpc/types.h>

#include <list>
#include <mutex>
#include <vector>

namespace tensorway::rpc::detail {

/// Keeps each `RREF_USER_DELETE` that arrives before its reference exists, so that it can be sent again. Any
/// thread may use it.
///
/// Torch's owner learns of a reference only once its function has returned. If the user has timed out and
/// dropped it by then, torch ignores the deletion, keeps the value for ever, and waits for it at shutdown.
class EarlyDeletes {
 public:
  using Request = c10::intrusive_ptr<::torch::distributed::rpc::Message>;

  /// Call this before torch gets an `RREF_USER_DELETE`.
  void note(const Request& request);

  /// Call this after a request that may have made a reference. Returns the deletions whose references now
  /// exist.
  std::vector<Request> take_due();

 private:
  struct Early {
    ::torch::distributed::rpc::RRefId reference;
    ::torch::distributed::rpc::ForkId fork;
    Request request;
  };

  std::mutex mutex_;
  std::list<Early> early_;
};

}  // namespace tensorway::rpc::detail
