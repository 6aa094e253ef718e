#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "tensorway/callback.h"
#include "tensorway/mesh/batch.h"

namespace tensorway::mesh {

/// Runs one stream's batches on one rank, each once and in the controller's order, however often and in
/// whatever order they arrive. Any thread may use it.
class BatchQueue {
 public:
  using Run = std::function<std::vector<Report>()>;
  /// Gets the batch's answer, or the error with which this batch or an earlier one could not be run.
  using Respond = Callback<void(const Answer&, const Failure&)>;

  /// If the batch is next and no other is running, runs it on this thread, and then all that have waited for
  /// it. Otherwise returns at once. `header` has this rank as its only target.
  void submit(const BatchHeader& header, Run run, Respond respond);

 private:
  struct Waiting {
    Answer answer;
    Run run;
    /// One for each copy that has arrived.
    std::vector<Respond> responders;
  };

  std::mutex mutex_;
  /// By the batch that must run before.
  std::map<BatchId, Waiting> waiting_;
  bool running_ = false;
  BatchId last_run_ = 0;
  /// The answers with reports, for as long as the controller may send their batches again.
  std::map<BatchId, Answer> answers_;
  /// Set if a `Run` has thrown. The rank's tensors are then unknown, so no later batch runs.
  Failure failure_;
};

}  // namespace tensorway::mesh
