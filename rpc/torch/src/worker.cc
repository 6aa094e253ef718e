#include "tensorway/torch/worker.h"

#include "tensorway/torch/detail/server.h"

namespace tensorway::rpc {

c10::IValue ValueFuture::get() const {
  return detail::read_result(detail::decode_response(call_.result.get()), agent_->config().max_nesting);
}

void ValueFuture::on_done(std::function<void(const ValueFuture&)> callback) const {
  call_.result.on_done([self = *this, callback = std::move(callback),
                        call_context = detail::CallContext::current()](const Future<Message>& /*done*/) {
    const detail::CallContext::Scope scope(call_context);
    callback(self);
  });
}

Worker::Worker(Agent& agent, Timeout timeout) : server_(detail::Server::start(agent, timeout, {})) {}

void Worker::define(const std::string& name, Function function) {
  if (!function) throw InvalidArgument("the function is empty");
  server_->define(
      name, {[function = std::move(function)](const detail::NamedCall& call) {
        std::vector<c10::IValue> values;
        values.reserve(call.arguments.size());
        for (const Argument& argument : call.arguments) {
          if (!argument.keyword.empty())
            throw InvalidArgument(call.name + " takes no keyword, but got " + argument.keyword);
          values.push_back(std::visit([](auto value) { return c10::IValue(value); }, argument.value));
        }
        return function(std::move(values));
      }});
}

void Worker::define_one_script(std::shared_ptr<::torch::jit::Function> function) {
  const std::string name = function->qualname().qualifiedName();
  const auto run = [function = std::move(function)](const detail::NamedCall& call) {
    return detail::run_script(*function, call);
  };
  server_->define(name, {run, /*resolves_rrefs=*/true});
}

ValueFuture Worker::start(WorkerId to, const detail::NamedCall& call, Timeout timeout, c10::IValue out,
                          bool blocks) {
  detail::UnencodedMessage request = detail::write_call(call, server_->max_nesting());
  request.out = std::move(out);
  request.skip_snapshot = blocks;
  const auto label = [&] { return "rpc_async#" + call.name; };
  return {detail::call(server_->agent(), to, std::move(request), {.timeout = timeout}, label,
                       {.details = {call.name}}),
          {server_->autograd().shared_from_this(), &server_->agent()}};
}

ValueFuture Worker::rpc_async(WorkerId to, std::string name, std::vector<Argument> arguments, Timeout timeout,
                              c10::IValue out) {
  return start(to, {std::move(name), std::move(arguments)}, timeout, std::move(out), /*blocks=*/false);
}

c10::IValue Worker::rpc_sync(WorkerId to, std::string name, std::vector<Argument> arguments, Timeout timeout,
                             c10::IValue out) {
  return start(to, {std::move(name), std::move(arguments)}, timeout, std::move(out), /*blocks=*/true).get();
}

RRef Worker::remote(WorkerId to, std::string name, std::vector<Argument> arguments, Timeout timeout) {
  const detail::NamedCall call{std::move(name), std::move(arguments)};
  return detail::remote(server_->agent(), to, detail::write_call(call, server_->max_nesting()),
                        {.timeout = timeout}, [&] { return "remote#" + call.name; }, {call.name});
}

RRef Worker::own(c10::IValue value) {
  Agent& agent = server_->agent();
  return detail::RRefAccess::make(agent.own(detail::rref_value_of(agent, std::move(value))));
}

}  // namespace tensorway::rpc
