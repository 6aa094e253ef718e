#include <gmock/gmock.h>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using enum MessageType;

TEST(MessageTest, EveryRequestHasItsResponse) {
  const std::vector<std::pair<MessageType, MessageType>> pairs{
      {SCRIPT_CALL, SCRIPT_RET},
      {PYTHON_CALL, PYTHON_RET},
      {SCRIPT_REMOTE_CALL, REMOTE_RET},
      {PYTHON_REMOTE_CALL, REMOTE_RET},
      {SCRIPT_RREF_FETCH_CALL, SCRIPT_RREF_FETCH_RET},
      {PYTHON_RREF_FETCH_CALL, PYTHON_RREF_FETCH_RET},
      {RREF_USER_ACCEPT, RREF_ACK},
      {RREF_USER_DELETE, RREF_ACK},
      {RREF_CHILD_ACCEPT, RREF_ACK},
      {RREF_FORK_REQUEST, RREF_ACK},
      {FORWARD_AUTOGRAD_REQ, FORWARD_AUTOGRAD_RESP},
      {BACKWARD_AUTOGRAD_REQ, BACKWARD_AUTOGRAD_RESP},
      {CLEANUP_AUTOGRAD_CONTEXT_REQ, CLEANUP_AUTOGRAD_CONTEXT_RESP},
      {RUN_WITH_PROFILING_REQ, RUN_WITH_PROFILING_RESP},
      {user_request(0), user_response(0)},
      {user_request(3), user_response(3)},
      {user_request(kUserTypeCount - 1), user_response(kUserTypeCount - 1)},
  };
  for (const auto& [request, response] : pairs) {
    SCOPED_TRACE(to_string(request));
    EXPECT_EQ(response_type(request), response);
    EXPECT_TRUE(is_request(request) && !is_response(request) && !is_one_way(request));
    EXPECT_TRUE(is_response(response) && !is_request(response) && !is_one_way(response));
  }
  EXPECT_THROW(response_type(SCRIPT_RET), InvalidArgument);
  EXPECT_THROW(response_type(user_one_way(1)), InvalidArgument);
  EXPECT_THROW(user_request(kUserTypeCount), InvalidArgument);
}

TEST(MessageTest, TypesHaveNames) {
  EXPECT_EQ(to_string(RREF_FORK_REQUEST), "RREF_FORK_REQUEST");
  EXPECT_EQ(to_string(user_request(7)), "user_request(7)");
  EXPECT_EQ(to_string(user_response(7)), "user_response(7)");
  EXPECT_EQ(to_string(user_one_way(8191)), "user_one_way(8191)");
  EXPECT_EQ(to_string(static_cast<MessageType>(0x123)), "message type 0x123");
}

TEST(MessageTest, ExceptionResponseComesFromTextOrException) {
  const Message from_text = Message::exception("no such layer", 7);
  EXPECT_TRUE(from_text.is_response() && !from_text.is_request());
  EXPECT_EQ(from_text.type, EXCEPTION);
  EXPECT_EQ(from_text.payload, "no such layer");
  EXPECT_EQ(from_text.id, 7U);
  EXPECT_EQ(Message::exception(std::out_of_range("too far")).payload, "too far");
}

}  // namespace
}  // namespace tensorway::rpc::test
