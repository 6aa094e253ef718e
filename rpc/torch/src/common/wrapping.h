#pragma once

#include "common/wire.h"
#include "tensorway/rpc/message.h"

// A service wraps a message by appending to its payload, so that neither that nor its tensors are copied.

namespace tensorway::rpc::detail {

/// Makes `message` one of type `outer`, which holds `fields` beside the message that it was.
inline void wrap(Message& message, MessageType outer, std::string_view fields = {}) {
  wire::Writer out(message.payload.append(fields));
  out.put_count(fields.size());
  out.put(message.type);
  message.type = outer;
}

/// What is left of a message as its wrappers come off. Points into the message.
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
