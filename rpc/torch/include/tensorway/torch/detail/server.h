#pragma once

#include <map>
#include <shared_mutex>

#include "tensorway/detail/promise.h"
#include "tensorway/torch/detail/autograd.h"
#include "tensorway/torch/detail/calls.h"
#include "tensorway/torch/detail/operators.h"

// The serving side, for both front ends.

namespace tensorway::rpc::detail {

class CalleeProfile;
class Fitting;

/// The indices and keys that lead to a part of a value.
using Path = std::vector<c10::IValue>;
/// The tensor at each path of a `PYTHON_RET`'s value; undefined where there is none.
using TensorFinder =
    std::function<std::vector<at::Tensor>(const Opened& result, std::span<const Path> paths)>;

/// The autograd context and the profile that a function runs in, for work that goes on on another thread.
struct Ambience {
  /// Makes them this thread's.
  class Scope {
   public:
    explicit Scope(const Ambience& ambience);
    ~Scope();

   private:
    struct Profiling;
    AutogradScope autograd_;
    std::unique_ptr<Profiling> profiling_;
  };

  static Ambience current();

  AutogradContextPtr context;
  std::shared_ptr<CalleeProfile> profile;
};

/// The right to answer one call, once, from any thread. It wraps the answer as the request was wrapped.
/// Dropping it unused fails the call, and the value that it was to make.
class Reply {
 public:
  /// Whether the result stays here, as the value of an `RRef`.
  [[nodiscard]] bool keeps() const { return target_.has_value(); }
  /// Whether the caller has targets for the result.
  [[nodiscard]] bool in_place() const { return fitting_ != nullptr; }
  [[nodiscard]] const Ambience& ambience() const { return ambience_; }

  [[nodiscard]] const Agent& agent() const { return *agent_; }

  /// For a reply that does not keep: the response for a result, or for an `EXCEPTION` its payload. Copies the
  /// tensors that others could write. Throws `InvalidArgument` if one cannot be sent.
  [[nodiscard]] Message seal(Parcel result) const;

  // One of these answers.
  void send(Message sealed);
  void keep(std::shared_ptr<Outcome> outcome);
  /// Does nothing after an answer.
  void fail(const std::string& reason, ErrorKind kind = ErrorKind::kRemote);

  /// Moves this into `work`, which runs as a handler does once `future` is done. No thread waits meanwhile.
  template <typename T>
  void resume(const Future<T>& future, std::function<void(Reply&)> work) {
    tensorway::detail::FutureAccess::on_unlock(
        future, [reply = std::move(*this), work = std::move(work)](const Future<T>& /*done*/) mutable {
          reply.post(std::move(work));
        });
  }

 private:
  friend class Server;
  Reply(std::shared_ptr<const Agent> agent, Responder responder)
      : agent_(std::move(agent)), responder_(std::make_unique<Responder>(std::move(responder))) {}

  void post(std::function<void(Reply&)> work);

  std::shared_ptr<const Agent> agent_;
  /// Null once used.
  std::unique_ptr<Responder> responder_;
  MessageType response_type_ = MessageType::EXCEPTION;
  std::optional<Reference> target_;
  Ambience ambience_;
  std::shared_ptr<const Fitting> fitting_;
  /// The caller records gradients.
  bool tracks_ = false;
};

/// Takes calls to their functions. Any thread may use it; the agent keeps it until it shuts down.
class Server : public std::enable_shared_from_this<Server> {
 public:
  /// What a front end adds. All is optional.
  struct FrontEnd {
    /// Serves a `PYTHON_CALL`. It may move from `reply`.
    std::function<void(Opened request, Reply& reply)> python_call{};
    /// Serves a call to a name that is neither defined nor an operator's. It may move from `reply`.
    std::function<void(NamedCall call, Reply& reply)> other_name{};
    CodeRunner run_code = [](const Callback<void()>& body) { body(); };
    TensorFinder find_tensors{};
    LeafFinder find_leaves{};
  };

  /// `timeout` is as for `Worker`.
  static std::shared_ptr<Server> start(Agent& agent, Timeout timeout, FrontEnd front_end);
  Server(Agent& agent, Timeout timeout, FrontEnd front_end);

  struct Definition {
    std::function<c10::IValue(const NamedCall&)> run;
    /// It gets values in place of `RRef`s.
    bool wants_values = false;
    bool is_operator = false;
  };
  void define(const std::string& name, Definition definition);

  [[nodiscard]] Agent& agent() const { return autograd_->agent; }
  [[nodiscard]] Autograd& autograd() const { return *autograd_; }
  [[nodiscard]] std::size_t max_nesting() const { return max_nesting_; }

 private:
  class Resolution;

  void serve(Message& request, Reply& reply);
  void serve_named(NamedCall call, bool has_references, Reply& reply);
  void run(const Definition& definition, NamedCall& call, Reply& reply) const;
  void serve_fetch(const RRef& rref, bool for_python, Reply& reply);

  const std::shared_ptr<Autograd> autograd_;
  const FrontEnd front_end_;
  const std::size_t max_nesting_;
  mutable std::shared_mutex mutex_;
  /// Never shrinks.
  std::map<std::string, Definition, std::less<>> definitions_;
};

}  // namespace tensorway::rpc::detail
