#pragma once

#include <map>
#include <shared_mutex>

#include "tensorway/torch/detail/autograd.h"
#include "tensorway/torch/detail/calls.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/detail/reply.h"

// The serving side, for both front ends.

namespace tensorway::rpc::detail {

/// Takes calls to their functions. Any thread may use it; the agent keeps it until it shuts down.
class Server : public std::enable_shared_from_this<Server> {
 public:
  /// What a front end adds. All is optional.
  struct FrontEnd {
    /// Serves a `PYTHON_CALL`. It may move from `reply`.
    std::function<void(Opened request, Reply& reply)> python_call{};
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
    /// It gets values in place of `RRef`s.
    bool resolves_rrefs = false;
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
