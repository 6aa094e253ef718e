#pragma once

#include "one_sided/protocol.h"
#include "tensorway/backend/long_lived.h"
#include "tensorway/context.h"
#include "tensorway/detail/waiting_line.h"

namespace tensorway::detail {

/// What an `Exposure` is a handle to. Owned by the progress lock; its buffers are dropped outside that.
class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(std::shared_ptr<ContextCore> owner, std::vector<Buffer> memory, Access rights)
      : context(std::move(owner)), buffers(std::move(memory)), access(rights), readers_(context->engine()) {}

  const std::shared_ptr<ContextCore> context;
  const Nonce token = random_nonce();
  std::vector<Buffer> buffers;
  /// Declares them long-lived.
  std::shared_ptr<void> declaration = LongLived::declare(buffers);
  const Access access;
  std::string handle;
  /// Succeeds once the buffers' streams have done the work that they had.
  Future<void> ready;

  [[nodiscard]] bool revoked() const { return revoked_.valid(); }

  /// Throws if the transfer must not start. Is to be followed by `end`, and if it `notifies`, by `notify`.
  void begin(const std::shared_ptr<PipeEnd>& pipe, bool notifies) {
    if (revoked()) throw Closed("the exposure has been revoked");
    if (notifies && notices_.size() + notices_due_ >= context->config().max_queued_messages)
      throw Overloaded("the owner has too many unread notices (max_queued_messages)");
    users_.insert(pipe);
    if (!notifies) return;
    users_.insert(pipe);
    ++notices_due_;
  }

  void end(const std::shared_ptr<PipeEnd>& pipe) {
    users_.erase(users_.find(pipe));
    advance();
  }

  /// `notice` is empty if the transfer has failed.
  void notify(const std::shared_ptr<PipeEnd>& pipe, std::string notice) {
    --notices_due_;
    if (!notice.empty()) notices_.push_back({pipe->peer_label(), std::move(notice)});
    end(pipe);
  }

  Future<Notice> next_notice(Timeout timeout) {
    Future<Notice> next = readers_.join(timeout, [] { return "timed out waiting for a notice"; });
    advance();
    return next;
  }

  Future<void> revoke() {
    if (revoked()) return revoked_;
    revoking_ = Promise<void>(context->engine());
    revoked_ = revoking_.future();
    if (!users_.empty()) {
      grace_ = context->engine().start_timer(context->config().peer_timeout, [this] {
        for (const auto& pipe : std::set(users_.begin(), users_.end()))
          pipe->close(PeerLost("its transfer has outlasted a revocation by peer_timeout_s"));
      });
    }
    advance();
    return revoked_;
  }

 private:
  void advance() {
    for (; !notices_.empty() && !readers_.empty(); notices_.pop_front())
      readers_.take_first().succeed(std::move(notices_.front()));
    if (!revoked() || !users_.empty()) return;
    readers_.fail_all(Closed("the exposure has been revoked"));
    context->engine().cancel_timer(grace_);
    context->engine().defer([memory = std::exchange(buffers, {}), promise = std::move(declaration)] {});
    revoking_.succeed();
  }

  /// Once for each transfer under way and each notice that is due; those also keep this alive.
  std::multiset<std::shared_ptr<PipeEnd>> users_;
  std::size_t notices_due_ = 0;
  Deque<Notice> notices_;
  WaitingLine<Notice> readers_;
  Promise<void> revoking_;
  Future<void> revoked_;
  Engine::TimerId grace_;
};

/// Listens for a context's exposures. Owned by the progress lock.
class Regions final : public ListenerEnd::Sink, public std::enable_shared_from_this<Regions> {
 public:
  explicit Regions(ContextCore& context) : context_(context) {}

  /// Without the lock.
  std::shared_ptr<Region> expose(std::vector<Buffer> buffers, Access access);
  [[nodiscard]] std::shared_ptr<Region> find(const Nonce& token) const;
  Future<void> revoke(const std::shared_ptr<Region>& region);

 private:
  std::shared_ptr<PipeEnd::Sink> on_pipe(std::shared_ptr<PipeEnd> pipe) override;
  void on_listener_closed() override;

  ContextCore& context_;
  /// Not under the lock.
  std::mutex listening_;
  std::string url_;
  std::map<Nonce, std::shared_ptr<Region>> regions_;
};

}  // namespace tensorway::detail
