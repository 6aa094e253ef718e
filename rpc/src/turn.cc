#include "turn.h"

namespace tensorway::rpc::detail {

bool Turn::take(const RequestPtr& request, Task on_granted) {
  if (!std::exchange(taken_, true)) holder_ = request;
  if (holder_ == request) return true;
  places_.emplace(request.get(), line_.insert(line_.end(), {request, std::move(on_granted)}));
  return false;
}

void Turn::pass() {
  engine_.dispose(std::exchange(holder_, nullptr));
  taken_ = !line_.empty();
  if (!taken_) return;
  Entry next = std::move(line_.front());
  line_.pop_front();
  places_.erase(next.request.get());
  holder_ = std::move(next.request);
  next.on_granted();
}

void Turn::leave(const IncomingRequest& request) {
  if (is_held_by(request)) return pass();
  const auto node = places_.extract(&request);
  if (node.empty()) return;
  engine_.defer([entry = std::move(*node.mapped())] {});
  line_.erase(node.mapped());
}

void Turn::hold_for(RequestPtr constructor) {
  label = constructor->function;
  if (taken_ && !holder_) holder_ = std::move(constructor);
}

}  // namespace tensorway::rpc::detail
