#pragma once

#include "common/wire.h"
#include "tensorway/rpc/message.h"

// Autograd, profiling and `out=` each wrap a message: they append their fields and the inner type to its
// payload, and change its type. So neither the payload nor the tensors are copied.

namespace tensorway::rpc::detail {

/// Makes `message` one of type `outer`, which holds `fields` beside the message that it was.
inline void wrap(Message& message, MessageType outer, std::string_view fields = {}) {
  wire::Writer out(message.payload.append(fields));
  out.put_count(fields.size());
  out.put(message.type);
  message.type = outer;
}

/// Takes a message's wrappers off, outermost first. `type` and `payload` are what is left. Points into the
/// message.
struct Unwrapper {
  explicit Unwrapper(const Message& message) : type(message.type), payload(message.payload) {}

  /// Takes the outermost wrapper off, and gives its fields. Throws `InvalidMessage`.
  std::string_view unwrap() {
    wire::Reader tail(take_last(sizeof(std::uint64_t) + sizeof(MessageType)));
    const auto size = tail.get<std::uint64_t>();
    type = tail.get<MessageType>();
    return take_last(size);
  }

  MessageType type;
  std::string_view payload;

 private:
  std::string_view take_last(std::size_t size) {
    wire::require(size <= payload.size(), "it is cut short");
    const std::string_view last = payload.substr(payload.size() - size);
    payload.remove_suffix(size);
    return last;
  }
};

}  // namespace tensorway::rpc::detail
