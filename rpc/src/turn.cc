#include "turn.h"

namespace tensorway::rpc::detail {

bool Turn::take(const RequestPtr& request, Task on_granted) {
  if (!holder_ && !unmade_) holder_ = request;
  if (holder_ == request) return true;
  places_.emplace(request.get(), line_.insert(line_.end(), {request, std::move(on_granted)}));
  return false;
}

void Turn::pass() {
  engine_.dispose(std::exchange(holder_, nullptr));
  if (line_.empty()) return;
  Entry next = std::move(line_.front());
  line_.pop_front();
  places_.erase(next.request.get());
  holder_ = std::move(next.request);
  next.on_granted();
}

void Turn::leave(const IncomingRequest& request) {
  if (is_held_by(request)) return unmade_ ? void() : pass();
  const auto node = places_.extract(&request);
  if (node.empty()) return;
  engine_.defer([entry = std::move(*node.mapped())] {});
  line_.erase(node.mapped());
}

void Turn::on_constructor_arrived(RequestPtr constructor) {
  label = constructor->function;
  if (unmade_ && !holder_) holder_ = std::move(constructor);
}

void Turn::on_made() {
  unmade_ = false;
  pass();
}

}  // namespace tensorway::rpc::detail
