#include "batch_queue.h"

#include <utility>

#include "tensorway/backend/attempt.h"

namespace tensorway::mesh {

void BatchQueue::submit(const BatchHeader& header, Run run, Respond respond) {
  std::unique_lock lock(mutex_);
  answers_.erase(answers_.begin(), answers_.lower_bound(header.oldest_unanswered));
  if (header.batch <= last_run_) {
    const auto kept = answers_.find(header.batch);
    const Answer answer = kept != answers_.end() ? kept->second : Answer{header.batch, header.targets};
    const Failure failure = failure_;
    lock.unlock();
    return respond(answer, failure);
  }
  Waiting& waiting = waiting_[header.previous.front()];
  if (waiting.responders.empty()) waiting = {{header.batch, header.targets}, std::move(run), {}};
  waiting.responders.push_back(std::move(respond));
  if (std::exchange(running_, true)) return;

  for (auto next = waiting_.find(last_run_); next != waiting_.end(); next = waiting_.find(last_run_)) {
    // The batch stays in `waiting_` while it runs, so that a second copy only adds its responder.
    Answer answer = next->second.answer;
    Failure failure = failure_;
    lock.unlock();
    if (!failure) {
      failure = attempt(ErrorKind::kRemote, [&] {
        for (Report& report : next->second.run())
          answer.reports.emplace(std::move(report), answer.ranks.mask);
      });
    }
    lock.lock();
    failure_ = failure;
    last_run_ = answer.batch;
    if (!answer.reports.empty()) answers_.emplace(answer.batch, answer);
    auto done = waiting_.extract(next);
    lock.unlock();
    for (const Respond& responder : done.mapped().responders) responder(answer, failure);
    done = {};
    lock.lock();
  }
  running_ = false;
}

}  // namespace tensorway::mesh
