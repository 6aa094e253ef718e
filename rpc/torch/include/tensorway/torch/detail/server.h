#pragma once

#include <map>
#include <shared_mutex>

#include "tensorway/torch/detail/autograd.h"
#include "tensorway/torch/detail/calls.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/detail/reply.h"

// The serving side, for the Python and C++ front ends.

namespace tensorway::rpc::detail {

/// The agent's handler for all calls: removes a request's wrappers, decodes its tensors, and runs its
/// function with a `Reply`. Any thread may use it; the agent keeps it until it shuts down.
class Server : public std::enable_shared_from_this<Server> {
 public:
  /// Hooks through which Python takes part. All are optional.
  struct FrontEnd {
    /// Serves a `PYTHON_CALL`. It may move from `reply`.
    std::function<void(DecodedMessage request, Reply& reply)> python_call{};
    /// Serves a call to a name that is neither defined nor an operator's. It may move from `reply`.
    std::function<void(NamedCall call, Reply& reply)> unknown_name{};
    CodeRunner run_code = [](const Callback<void()>& body) { body(); };
    TensorFinder find_tensors{};
    LeafFinder find_leaves{};
  };

  /// `timeout` is as for `Worker`.
  static std::shared_ptr<Server> start(Agent& agent, Timeout timeout, FrontEnd front_end);
  Server(Agent& agent, Timeout timeout, FrontEnd front_end);

  struct Definition {
    std::function<c10::IValue(const NamedCall&)> run;
    /// Whether each `RRef` among the arguments is replaced by its value before the function runs.
    bool resolves_rrefs = false;
    /// Whether it changes thread-local state only through torch's guards.
    bool is_operator = false;
  };
  void define(const std::string& name, Definition definition);

  [[nodiscard]] Agent& agent() const { return autograd_->agent; }
  [[nodiscard]] Autograd& autograd() const { return *autograd_; }
  [[nodiscard]] std::size_t max_nesting() const { return max_nesting_; }

 private:
  class RRefResolver;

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
