#pragma once

#include "intake.h"

namespace tensorway::rpc::detail {

/// An agent's use of one pipe: the calls that it has made on it, and the requests that come in on it. A
/// response goes back on the pipe of its request. Owned by the progress lock.
class Link final : public PipeEnd::Sink, public std::enable_shared_from_this<Link> {
 public:
  /// `peer` is null for an accepted pipe, until `identify`.
  Link(std::shared_ptr<AgentCore> agent, const WorkerInfo* peer);
  void attach(std::shared_ptr<PipeEnd> pipe) { pipe_ = std::move(pipe); }

  /// Finds an accepted pipe's worker, and takes in what it has sent, once the pipe is open and the agent
  /// has started.
  void identify();

  // Constant once the peer is known.
  [[nodiscard]] AgentCore& agent() const { return *agent_; }
  [[nodiscard]] Engine& engine() const { return engine_; }
  [[nodiscard]] PipeEnd& pipe() const { return *pipe_; }
  [[nodiscard]] const std::shared_ptr<PipeEnd>& shared_pipe() const { return pipe_; }
  [[nodiscard]] const WorkerInfo& peer() const { return *peer_; }

  [[nodiscard]] bool is_to(const WorkerInfo& worker) const { return peer_ == &worker; }
  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool was_open() const { return open_; }
  [[nodiscard]] bool holds_messages() const { return !held_.empty(); }

  Operation<Message> call(Packed& request, Timeout timeout);
  Operation<void> post(Packed& message, Timeout timeout);
  Future<void> respond(Packed& response) { return pipe_->send(response.envelope(), {}, {}).released; }
  /// Answers a request with `error`; of a one-way message, logs it.
  void refuse(const Header& header, const Error& error);
  /// Answers one of the agent's own requests.
  void acknowledge(MessageId id, Bytes payload = {});

  /// Whether the peer may have been sent something that it has not counted yet.
  bool take_unflushed() { return std::exchange(unflushed_, false); }
  Future<Message> last_flush;

 private:
  struct Call {
    Promise<Message> result;
    MessageType type = MessageType::EXCEPTION;
    Epoch epoch = 0;
    Engine::TimerId deadline{};
    Engine::Loan loan{};
    /// Its response has been announced, and what becomes of that decides the call.
    bool answered = false;
  };

  void on_open(PipeEnd& pipe) override;
  void on_message(PipeEnd& pipe, std::shared_ptr<Incoming> incoming) override;
  void on_closed(PipeEnd& pipe, const Error& reason) override;

  void take_in(std::shared_ptr<Incoming> incoming, const Header& header);
  void on_response(std::shared_ptr<Incoming> incoming, const Header& header);
  /// Ends the call, unless it is over already, and gives its promise.
  Promise<Message> end_call(MessageId id);
  /// The pipe's word for its end, as a caller should hear it.
  [[nodiscard]] Error translate(const Error& error) const;
  [[nodiscard]] Error lost_response(const Error& error) const;

  const std::shared_ptr<AgentCore> agent_;
  Engine& engine_;
  const WorkerInfo* peer_;
  std::shared_ptr<PipeEnd> pipe_;
  bool open_ = false;
  bool closed_ = false;
  bool unflushed_ = false;
  /// What came before the peer was known.
  Deque<std::pair<std::shared_ptr<Incoming>, Header>> held_;
  Map<MessageId, Call> calls_;
  Intake intake_{*this};
};

}  // namespace tensorway::rpc::detail
