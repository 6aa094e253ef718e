#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/buffer.h"
#include "tensorway/error.h"
#include "tensorway/rpc/reference.h"

namespace tensorway::rpc {

/// The values travel on the wire. The two lowest bits give the role: 1 request, 2 response, 3 one-way.
enum class MessageType : std::uint16_t {
  SCRIPT_CALL = 0x11,
  SCRIPT_RET = 0x12,
  PYTHON_CALL = 0x21,
  PYTHON_RET = 0x22,

  SCRIPT_REMOTE_CALL = 0x31,
  PYTHON_REMOTE_CALL = 0x35,
  REMOTE_RET = 0x32,
  SCRIPT_RREF_FETCH_CALL = 0x41,
  SCRIPT_RREF_FETCH_RET = 0x42,
  PYTHON_RREF_FETCH_CALL = 0x51,
  PYTHON_RREF_FETCH_RET = 0x52,
  /// These name the notes of the lifetime protocol, which the agent sends in batches.
  RREF_USER_ACCEPT = 0x61,
  RREF_USER_DELETE = 0x65,
  RREF_CHILD_ACCEPT = 0x69,
  RREF_FORK_REQUEST = 0x6d,
  /// Reserved: notes are acknowledged in their batches.
  RREF_ACK = 0x62,
  COLLECT_CYCLES_REQ = 0xc1,
  COLLECT_CYCLES_RESP = 0xc2,

  FORWARD_AUTOGRAD_REQ = 0x71,
  FORWARD_AUTOGRAD_RESP = 0x72,
  BACKWARD_AUTOGRAD_REQ = 0x81,
  BACKWARD_AUTOGRAD_RESP = 0x82,
  /// Reserved: an autograd context ends with the references to it.
  CLEANUP_AUTOGRAD_CONTEXT_REQ = 0x91,
  CLEANUP_AUTOGRAD_CONTEXT_RESP = 0x92,
  RUN_WITH_PROFILING_REQ = 0xa1,
  RUN_WITH_PROFILING_RESP = 0xa2,

  /// Any message of `torch.distributed.rpc`, whole: see `TorchAgent`.
  TORCH_CALL = 0xb1,
  TORCH_RET = 0xb2,

  MESH_COMMANDS = 0xd1,
  MESH_TAKE = 0xd5,
  MESH_RELAY = 0xd9,
  MESH_RET = 0xd2,
  MESH_PROGRESS = 0xd3,

  IN_PLACE_REQ = 0x101,
  IN_PLACE_RESP = 0x102,

  /// May answer any request.
  EXCEPTION = 0xf2,

  /// Types from here up are the users': see `user_request`.
  FIRST_USER = 0x8000,
};

inline constexpr std::uint16_t kUserTypeCount = 0x2000;

namespace detail {

enum class Role : std::uint16_t { kRequest = 1, kResponse = 2, kOneWay = 3 };

constexpr Role role_of(MessageType type) { return static_cast<Role>(static_cast<std::uint16_t>(type) & 3U); }

constexpr MessageType user_type(std::uint16_t number, Role role) {
  if (number >= kUserTypeCount) throw InvalidArgument("user message types are numbered from 0 to 8191");
  return static_cast<MessageType>(static_cast<unsigned>(MessageType::FIRST_USER) + number * 4U +
                                  static_cast<unsigned>(role));
}

}  // namespace detail

/// A user's request type, its response type, and a one-way type; `number` is below `kUserTypeCount`.
constexpr MessageType user_request(std::uint16_t number) {
  return detail::user_type(number, detail::Role::kRequest);
}
constexpr MessageType user_response(std::uint16_t number) {
  return detail::user_type(number, detail::Role::kResponse);
}
constexpr MessageType user_one_way(std::uint16_t number) {
  return detail::user_type(number, detail::Role::kOneWay);
}

constexpr bool is_request(MessageType type) { return detail::role_of(type) == detail::Role::kRequest; }
constexpr bool is_response(MessageType type) { return detail::role_of(type) == detail::Role::kResponse; }
constexpr bool is_one_way(MessageType type) { return detail::role_of(type) == detail::Role::kOneWay; }

/// The type that answers `request`. Throws `InvalidArgument` if that is no request type.
MessageType response_type(MessageType request);

/// "PYTHON_CALL", "user_request(7)".
std::string to_string(MessageType type);

using MessageId = std::uint64_t;

/// A plain value. Its tensors are raw buffers: what they mean is written in the payload.
struct Message {
  MessageType type = MessageType::EXCEPTION;
  std::string payload{};
  std::vector<Buffer> tensors{};
  /// Set by the agent; a response has the id of its request.
  MessageId id = 0;
  /// They must belong to the sending agent. At most `Config::max_buffers`.
  std::vector<Reference> references{};
  /// Set on a response whose last tensors are to be written into the call's `Delivery::targets`.
  bool in_place = false;
  /// What an `EXCEPTION` becomes at the caller.
  ErrorKind error = ErrorKind::kRemote;
  /// How many bytes of its CPU tensors only this message keeps alive, such as copies that were made for it.
  /// Until they are released they count against the sender's `Config::max_queued_bytes`.
  std::size_t private_bytes = 0;

  [[nodiscard]] bool is_request() const { return rpc::is_request(type); }
  [[nodiscard]] bool is_response() const { return rpc::is_response(type); }
  [[nodiscard]] bool is_one_way() const { return rpc::is_one_way(type); }

  /// An `EXCEPTION` response, whose payload is the text. The caller's future fails with `RemoteError`.
  static Message exception(std::string_view text, MessageId id = 0);
  static Message exception(const std::exception& error, MessageId id = 0);
};

}  // namespace tensorway::rpc
