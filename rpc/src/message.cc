#include "tensorway/rpc/message.h"

#include <fmt/format.h>

#include <array>

namespace tensorway::rpc {
namespace {

struct Known {
  MessageType type;
  std::string_view name;
};

using enum MessageType;

constexpr std::array kKnown{
    Known{SCRIPT_CALL, "SCRIPT_CALL"},
    Known{SCRIPT_RET, "SCRIPT_RET"},
    Known{PYTHON_CALL, "PYTHON_CALL"},
    Known{PYTHON_RET, "PYTHON_RET"},
    Known{SCRIPT_REMOTE_CALL, "SCRIPT_REMOTE_CALL"},
    Known{PYTHON_REMOTE_CALL, "PYTHON_REMOTE_CALL"},
    Known{REMOTE_RET, "REMOTE_RET"},
    Known{SCRIPT_RREF_FETCH_CALL, "SCRIPT_RREF_FETCH_CALL"},
    Known{SCRIPT_RREF_FETCH_RET, "SCRIPT_RREF_FETCH_RET"},
    Known{PYTHON_RREF_FETCH_CALL, "PYTHON_RREF_FETCH_CALL"},
    Known{PYTHON_RREF_FETCH_RET, "PYTHON_RREF_FETCH_RET"},
    Known{RREF_USER_ACCEPT, "RREF_USER_ACCEPT"},
    Known{RREF_USER_DELETE, "RREF_USER_DELETE"},
    Known{RREF_CHILD_ACCEPT, "RREF_CHILD_ACCEPT"},
    Known{RREF_FORK_REQUEST, "RREF_FORK_REQUEST"},
    Known{RREF_ACK, "RREF_ACK"},
    Known{COLLECT_CYCLES_REQ, "COLLECT_CYCLES_REQ"},
    Known{COLLECT_CYCLES_RESP, "COLLECT_CYCLES_RESP"},
    Known{FORWARD_AUTOGRAD_REQ, "FORWARD_AUTOGRAD_REQ"},
    Known{FORWARD_AUTOGRAD_RESP, "FORWARD_AUTOGRAD_RESP"},
    Known{BACKWARD_AUTOGRAD_REQ, "BACKWARD_AUTOGRAD_REQ"},
    Known{BACKWARD_AUTOGRAD_RESP, "BACKWARD_AUTOGRAD_RESP"},
    Known{CLEANUP_AUTOGRAD_CONTEXT_REQ, "CLEANUP_AUTOGRAD_CONTEXT_REQ"},
    Known{CLEANUP_AUTOGRAD_CONTEXT_RESP, "CLEANUP_AUTOGRAD_CONTEXT_RESP"},
    Known{RUN_WITH_PROFILING_REQ, "RUN_WITH_PROFILING_REQ"},
    Known{RUN_WITH_PROFILING_RESP, "RUN_WITH_PROFILING_RESP"},
    Known{TORCH_CALL, "TORCH_CALL"},
    Known{TORCH_RET, "TORCH_RET"},
    Known{MESH_COMMANDS, "MESH_COMMANDS"},
    Known{MESH_TAKE, "MESH_TAKE"},
    Known{MESH_RELAY, "MESH_RELAY"},
    Known{MESH_RET, "MESH_RET"},
    Known{MESH_PROGRESS, "MESH_PROGRESS"},
    Known{IN_PLACE_REQ, "IN_PLACE_REQ"},
    Known{IN_PLACE_RESP, "IN_PLACE_RESP"},
    Known{EXCEPTION, "EXCEPTION"},
};

}  // namespace

MessageType response_type(MessageType request) {
  if (!is_request(request)) throw InvalidArgument(to_string(request) + " is not a request type");
  // Built-in requests that share a response differ in the two bits above the role.
  const unsigned family = static_cast<unsigned>(request) & (request >= FIRST_USER ? ~0x3U : ~0xfU);
  return static_cast<MessageType>(family | static_cast<unsigned>(detail::Role::kResponse));
}

std::string to_string(MessageType type) {
  for (const Known& known : kKnown) {
    if (known.type == type) return std::string(known.name);
  }
  const auto value = static_cast<unsigned>(type);
  if (type < FIRST_USER || value % 4 == 0) return fmt::format("message type {:#x}", value);
  const char* role = is_one_way(type) ? "one_way" : is_request(type) ? "request" : "response";
  return fmt::format("user_{}({})", role, (value - static_cast<unsigned>(FIRST_USER)) / 4);
}

Message Message::exception(std::string_view text, MessageId id) {
  return {EXCEPTION, std::string(text), {}, id};
}

Message Message::exception(const std::exception& error, MessageId id) { return exception(error.what(), id); }

}  // namespace tensorway::rpc
