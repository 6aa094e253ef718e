#pragma once

#include "one_sided/protocol.h"
#include "tensorway/backend/registered_memory.h"
#include "tensorway/detail/waiter_queue.h"

namespace tensorway::detail {

/// What an `Exposure` is a handle to. Owned by the progress lock; its buffers are dropped outside that.
class Region {
 public:
  Region(std::shared_ptr<ContextCore> owner, std::vector<Buffer> memory, Access rights)
      : context(std::move(owner)), buffers(std::move(memory)), access(rights), readers_(context->engine()) {}

  static constexpr const char* kRevoked = "the exposure has been revoked";

  const std::shared_ptr<ContextCore> context;
  const Nonce token = random_nonce();
  std::vector<Buffer> buffers;
  /// Lets channels map or register the buffers, for as long as it exists.
  std::shared_ptr<void> declaration = RegisteredMemory::declare(buffers);
  const Access access;
  std::string handle;
  /// Succeeds once the buffers' streams have done the work that they had.
  Future<void> ready;

  [[nodiscard]] bool revoked() const { return revoked_.valid(); }

  /// A revocation waits for every use to end, and closes the pipes of those that take too long.
  void begin_use(const std::shared_ptr<PipeEnd>& pipe) { users_.insert(pipe); }

  void end_use(const std::shared_ptr<PipeEnd>& pipe) {
    users_.erase(users_.find(pipe));
    advance();
  }

  /// Reserves a place for a notice. Unless it fails, `notify` must follow.
  Failure expect_notice(const std::shared_ptr<PipeEnd>& pipe) {
    if (notices_.size() + notices_due_ >= context->config().max_queued_messages)
      return Overloaded("the owner has too many unread notices (max_queued_messages)");
    begin_use(pipe);
    ++notices_due_;
    return std::nullopt;
  }

  /// `notice` is empty if the transfer has failed.
  void notify(const std::shared_ptr<PipeEnd>& pipe, std::string notice) {
    --notices_due_;
    if (!notice.empty()) notices_.push_back({pipe->peer_label(), std::move(notice)});
    end_use(pipe);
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
    readers_.fail_all(Closed(kRevoked));
    context->engine().cancel_timer(grace_);
    context->engine().defer([memory = std::exchange(buffers, {}), declared = std::move(declaration)] {});
    revoking_.succeed();
  }

  /// Once for each transfer under way and each notice that is due; those also keep this alive.
  std::multiset<std::shared_ptr<PipeEnd>> users_;
  std::size_t notices_due_ = 0;
  Deque<Notice> notices_;
  WaiterQueue<Notice> readers_;
  Promise<void> revoking_;
  Future<void> revoked_;
  Engine::TimerId grace_;
};

/// A context's exposures, and the listener on which they are served. Owned by the progress lock.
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
  /// Guards `url_`, and is never taken under the progress lock.
  std::mutex listening_;
  std::string url_;
  std::map<Nonce, std::shared_ptr<Region>> regions_;
};

}  // namespace tensorway::detail
