#pragma once

#include "hello.h"
#include "references/ledger.h"
#include "request_dispatcher.h"
#include "send_budget.h"
#include "worker_table.h"

namespace tensorway::rpc::detail {

class ItemQueue;

/// The end of a time-out's message, which says how to look at the job through the worker at `url`.
std::string status_hint(const std::string& url);

/// The agent's state for one pipe: the calls that this worker has made on it, and the requests that come in
/// on it. A response goes back on the pipe of its request. Owned by the progress lock.
class Link final : public PipeEnd::Sink, public std::enable_shared_from_this<Link> {
 public:
  /// A request of this worker's that has no result yet.
  struct Call {
    Promise<Message> result;
    MessageType type = MessageType::EXCEPTION;
    Epoch epoch = 0;
    Engine::TimerId deadline{};
    tensorway::detail::BlockedTask caller{};
    ManifestId manifest_id{};
    Clock::time_point began{};
    std::shared_ptr<const ReceiveTargets> given_targets{};
    Promise<bool> cancelled{};
    /// The response's descriptor has arrived. From here on, the receipt of the response decides the result.
    bool answered = false;
    /// The request's send, if that may still read the caller's tensors.
    Future<void> sending{};
    /// The response, while it may be writing the caller's targets.
    std::shared_ptr<Incoming> writing{};
    /// The time-out error, held back until those writes have stopped.
    Failure expired{};
    /// Its time-out, from when that has passed and the callee is asked how far it has got.
    Timeout passed{};
    FunctionName function{};
    /// For an actor's method: the actor, and the bytes that the call counts for in the `RequestBudget`.
    std::optional<std::pair<ReferenceId, std::size_t>> method{};
    /// Null unless it streams.
    std::shared_ptr<ItemQueue> items{};

    /// It is not escaped.
    [[nodiscard]] std::string name() const {
      return function.empty() ? to_string(type) : std::string(text_of(function));
    }
  };

  /// A response that was given to the pipe.
  struct SentResponse {
    Future<void> released;
    /// It was over either end's size limits, and an `EXCEPTION` has gone in its place.
    bool replaced = false;
  };

  /// `member` is the worker being dialled. It is null for an accepted pipe, or if only a URL is known.
  Link(std::shared_ptr<AgentCore> agent, Peer* member);
  void attach(std::shared_ptr<PipeEnd> pipe) { pipe_ = std::move(pipe); }

  /// `Membership` calls one of these two once the peer's hello has arrived. Until then incoming messages are
  /// queued.
  void admit(Peer& member);
  void reject(const std::string& reason);

  // Constant once the link is admitted.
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
  /// Whether the peer has been lost and has reconnected since this link was admitted. Requests that are still
  /// queued here would then run after newer ones.
  [[nodiscard]] bool superseded() const { return epoch_ && *epoch_ != member_->epoch; }

  /// Counts a call or a handler, for the barriers and for a peer that wants to leave.
  void begin_work(Epoch epoch);
  void end_work(Epoch epoch);

  RequestBudget& budget() { return *budget_; }
  [[nodiscard]] const Map<MessageId, Call>& calls() const { return calls_; }
  /// Null unless the call is open and streams.
  [[nodiscard]] const ItemQueue* items_of(MessageId id) const;

  Operation<Message> call(OutgoingMessage& request, Timeout timeout, const Delivery& delivery = {},
                          const std::shared_ptr<const ReceiveTargets>& given_targets = nullptr,
                          std::shared_ptr<ItemQueue> items = nullptr);
  /// As `call`, for one that streams. It sets `items`, to which the time-out applies.
  Operation<Message> open_stream(OutgoingMessage& request, Timeout timeout, const Delivery& delivery,
                                 ItemStream& items);
  /// Gives the call up, asks the callee how far it has got, and soon fails it with the answer. Returns false
  /// if the call has ended.
  bool time_out(MessageId id, Clock::duration limit);
  /// Stops reading and writing the caller's tensors, tells the callee, and fails the call.
  void give_up(MessageId id, const Error& reason);
  /// The error of a call whose callee is in `state`.
  [[nodiscard]] Error timed_out(Clock::duration limit, std::string_view state) const;
  [[nodiscard]] Error lost_response(const Error& error) const;
  /// Returns an invalid future if the call is not open on this link.
  Future<bool> cancel(MessageId id);
  /// Implements `Agent::reclaim`. Returns true if the call is this link's and is about to end.
  bool reclaim(MessageId id);
  Operation<void> post(OutgoingMessage& message, Timeout timeout);
  SentResponse respond(OutgoingMessage& response);
  /// The same for a handler's response, which also counts against the agent's `ResponseBudget`.
  SentResponse respond_from_handler(OutgoingMessage& response);
  /// Answers a request with `error`. For a one-way message, logs the error instead.
  void fail_request(const Header& header, const Error& error);
  /// These send a one-way control message, with its contents as the payload or in the metadata.
  void send_control(MessageType type, Bytes payload = {}, MessageId id = 0);
  void send_control_in_metadata(MessageType type, Bytes contents, std::uint8_t flags = 0, MessageId id = 0);
  /// Answers a control request.
  void acknowledge(MessageId id, Bytes payload = {}) { send_control(kControlResponse, payload, id); }

  /// Whether, since the last call of this method, the peer was sent work that no response will confirm: a
  /// one-way message, or a request that has timed out.
  bool take_unflushed() { return std::exchange(unflushed_, false); }
  Future<Message> last_flush;
  /// `Hello::pipe`; zero until this end has said hello.
  std::uint64_t number = 0;

 private:
  void on_open(PipeEnd& /*pipe*/) override { open_ = true; }
  void on_message(PipeEnd& pipe, std::shared_ptr<Incoming> incoming) override;
  void on_closed(PipeEnd& pipe, const Error& reason) override;

  void on_reject(const std::string& reason);
  /// Passes a message to `on_response`, to the dispatcher or to `handle_control`.
  void route(std::shared_ptr<Incoming> incoming, Header header);
  void handle_control(const Header& header, Bytes metadata);
  /// Appends the manifest of the message's references to its metadata, if it has any. Throws as
  /// `Ledger::send` does, before any change.
  ManifestId attach_manifest(OutgoingMessage& message);
  Operation<void> send(OutgoingMessage& message, ManifestId manifest_id, Timeout timeout,
                       Callback<void(const Error&)> on_failure);
  void continue_manifest(const Header& header, Bytes part);
  /// Null if the message has no references.
  std::shared_ptr<ReceivedReferences> read_manifest(const Incoming& incoming, const Header& header);
  void on_response(std::shared_ptr<Incoming> incoming, const Header& header,
                   std::shared_ptr<ReceivedReferences> received);
  /// Called once a response has been received or lost. Returns whether its call still waits for it.
  bool stop_writing(MessageId id);
  void finish_call(const Header& header, MessageType request_type, Message* message, const Failure& failure);
  /// The part of `give_up` before the call fails. It can end the pipe, and the call with it.
  void withdraw(MessageId id);
  /// Takes a call to an actor out of the `RequestBudget`, if it is still in there.
  void end_queueing(Call& call);
  /// Fails a call whose time-out has `passed`. Does nothing for any other.
  void end_timed_out(MessageId id, std::string_view state);
  /// Ends the call, unless it is over already, and gives its promise.
  Promise<Message> end_call(MessageId id, bool succeeded = false);
  /// Rewords the reason for which the pipe closed, for the calls that fail with it.
  [[nodiscard]] Error reason_for_caller(const Error& error) const;

  const std::shared_ptr<AgentCore> agent_;
  tensorway::detail::EngineCore& engine_;
  Peer* member_;
  std::shared_ptr<PipeEnd> pipe_;
  std::optional<Hello> hello_;
  /// `Peer::epoch` when this link was admitted. Empty if the pipe had ended before the agent started.
  std::optional<std::uint64_t> epoch_;
  bool admitted_ = false;
  bool open_ = false;
  bool closed_ = false;
  bool unflushed_ = false;
  /// The open calls and unfinished handlers of this link.
  std::size_t work_ = 0;
  /// The id of a `kLeave`, which is answered when `work_` reaches zero.
  std::optional<MessageId> leave_;
  Deque<std::pair<std::shared_ptr<Incoming>, Header>> early_messages_;
  /// The `kManifestPart` contents that have arrived for the next message.
  Vector<std::byte> manifest_;
  Map<MessageId, Call> calls_;
  const std::shared_ptr<RequestBudget> budget_;
  RequestDispatcher dispatcher_{*this};
};

}  // namespace tensorway::rpc::detail
