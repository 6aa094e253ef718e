#pragma once

#include "hello.h"
#include "references/ledger.h"
#include "request_dispatcher.h"
#include "send_budget.h"
#include "worker_table.h"

namespace tensorway::rpc::detail {

/// An agent's use of one pipe: the calls that it has made on it, and the requests that come in on it. A
/// response goes back on the pipe of its request. Owned by the progress lock.
class Link final : public PipeEnd::Sink, public std::enable_shared_from_this<Link> {
 public:
  /// `member` is whom this worker means to dial, if it knows.
  Link(std::shared_ptr<AgentCore> agent, Peer* member);
  void attach(std::shared_ptr<PipeEnd> pipe) { pipe_ = std::move(pipe); }

  /// After its hello, one of these. Until then all that comes in is held.
  void admit(Peer& member);
  void reject(const std::string& reason);

  // Constant once it is admitted.
  [[nodiscard]] AgentCore& agent() const { return *agent_; }
  [[nodiscard]] Engine& engine() const { return engine_; }
  [[nodiscard]] PipeEnd& pipe() const { return *pipe_; }
  [[nodiscard]] const std::shared_ptr<PipeEnd>& shared_pipe() const { return pipe_; }
  [[nodiscard]] RequestDispatcher& dispatcher() { return dispatcher_; }
  [[nodiscard]] Peer* member() const { return member_; }
  [[nodiscard]] const WorkerInfo& peer() const { return member_->info; }
  [[nodiscard]] const std::optional<Hello>& hello() const { return hello_; }

  [[nodiscard]] bool admitted() const { return admitted_; }
  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool was_open() const { return open_; }
  [[nodiscard]] bool has_early_messages() const { return !early_messages_.empty(); }
  /// Whether its worker has come back since, so that what it sent here would run after what it sends now.
  [[nodiscard]] bool superseded() const { return epoch_ && *epoch_ != member_->epoch; }

  /// Counts a call or a handler, for the barriers and for a peer that wants to leave.
  void begin_work(Epoch epoch);
  void end_work(Epoch epoch);

  /// As `RequestBudget::room`.
  Future<void> room_for(const OutgoingMessage& message, Timeout timeout);
  Operation<Message> call(OutgoingMessage& request, Timeout timeout, const Delivery& delivery = {},
                          const std::shared_ptr<const Landing>& landing = nullptr);
  /// No future if the call is not open on this link.
  Future<bool> cancel(MessageId id);
  /// For `Agent::reclaim`: whether the call is this link's, and is about to end.
  bool reclaim(MessageId id);
  Operation<void> post(OutgoingMessage& message, Timeout timeout);
  /// One that is over either end's limits becomes an `EXCEPTION`.
  Future<void> respond(OutgoingMessage& response);
  /// The same for the answer of a handler.
  Future<void> respond_from_handler(MessageId id, OutgoingMessage& response);
  /// Answers a request with `error`; of a one-way message, logs it.
  void fail_request(const Header& header, const Error& error);
  /// Sends one of the agent's own one-way messages.
  void send_control(MessageType type, Bytes payload = {}, MessageId id = 0);
  void send_control_in_metadata(MessageType type, Bytes contents, std::uint8_t flags = 0);
  /// Answers one of its own requests.
  void acknowledge(MessageId id, Bytes payload = {}) { send_control(kControlResponse, payload, id); }

  /// Whether the peer may have been sent something that it has not counted yet.
  bool take_unflushed() { return std::exchange(unflushed_, false); }
  Future<Message> last_flush;
  /// `Hello::pipe`; zero until this end has said hello.
  std::uint64_t number = 0;

 private:
  struct Call {
    Promise<Message> result;
    MessageType type = MessageType::EXCEPTION;
    Epoch epoch = 0;
    Engine::TimerId deadline{};
    tensorway::detail::BlockedTask caller{};
    ManifestId manifest_id{};
    Clock::time_point began{};
    std::shared_ptr<const Landing> landing{};
    Promise<bool> cancelled{};
    /// Its response has been announced, and what becomes of that decides the call.
    bool answered = false;
    /// The request's send, if that may still read the caller's tensors.
    Future<void> sending{};
    /// The response, while it may be writing the caller's targets.
    std::shared_ptr<Incoming> writing{};
    /// The result, which waits for those writes to stop.
    Failure expired{};
  };

  void on_open(PipeEnd& /*pipe*/) override { open_ = true; }
  void on_message(PipeEnd& pipe, std::shared_ptr<Incoming> incoming) override;
  void on_closed(PipeEnd& pipe, const Error& reason) override;

  void on_reject(const std::string& reason);
  void route(std::shared_ptr<Incoming> incoming, Header header);
  void handle_control(const Header& header, Bytes metadata);
  /// Gives a message the manifest of its references, if it has any. Throws as `Ledger::send` does, before any
  /// change.
  ManifestId attach_manifest(OutgoingMessage& message);
  Operation<void> send(OutgoingMessage& message, ManifestId manifest_id, Timeout timeout,
                       Callback<void(const Error&)> on_failure);
  void continue_manifest(const Header& header, Bytes part);
  /// Null if it has none.
  std::shared_ptr<ReceivedReferences> read_manifest(const Incoming& incoming, const Header& header);
  void redial_unknown(std::string_view members);
  void on_response(std::shared_ptr<Incoming> incoming, const Header& header,
                   std::shared_ptr<ReceivedReferences> received);
  /// Once a response has been received or lost. Whether its call still waits for it.
  bool stop_writing(MessageId id);
  void finish_call(const Header& header, MessageType request_type, Message* message, const Failure& failure);
  /// Takes the caller's memory back, tells the callee, and fails the call.
  void expire(MessageId id, const Error& reason);
  /// Ends the call, unless it is over already, and gives its promise.
  Promise<Message> end_call(MessageId id, bool succeeded = false);
  /// The pipe's word for its end, as a caller should hear it.
  [[nodiscard]] Error reason_for_caller(const Error& error) const;
  [[nodiscard]] Error lost_response(const Error& error) const;

  const std::shared_ptr<AgentCore> agent_;
  tensorway::detail::EngineCore& engine_;
  Peer* member_;
  std::shared_ptr<PipeEnd> pipe_;
  std::optional<Hello> hello_;
  /// The member's, when this was admitted; none if the pipe had ended before the agent started.
  std::optional<std::uint64_t> epoch_;
  bool admitted_ = false;
  bool open_ = false;
  bool closed_ = false;
  bool unflushed_ = false;
  std::size_t work_ = 0;
  /// A `kLeave` that waits for that to be done.
  std::optional<MessageId> leave_;
  Deque<std::pair<std::shared_ptr<Incoming>, Header>> early_messages_;
  /// The parts that have come ahead of the next message.
  Vector<std::byte> manifest_;
  Map<MessageId, Call> calls_;
  const std::shared_ptr<RequestBudget> budget_;
  RequestDispatcher dispatcher_{*this};
};

}  // namespace tensorway::rpc::detail
