#pragma once

#include <torch/csrc/distributed/rpc/message.h>
#include <torch/csrc/distributed/rpc/types.h>

#include <list>
#include <mutex>
#include <vector>

namespace tensorway::rpc::detail {

/// An owner learns of a reference only once its function has returned. If the user has timed out and dropped
/// it by then, torch ignores that, keeps the value for ever, and waits for it at shutdown. So such requests
/// are kept here, to be made again. Any thread may use it.
class EarlyDeletes {
 public:
  using Request = c10::intrusive_ptr<::torch::distributed::rpc::Message>;

  /// Before torch gets this `RREF_USER_DELETE`.
  void note(const Request& request);

  /// After a request that may have made a reference.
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
