// The parts of `RequestDispatcher` by which a caller stops a request, or holds its stream back.

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

bool can_be_abandoned(const IncomingRequest& request) {
  return !request.started || request.resumable || request.streams;
}

bool fills_window(const StreamCredit& unread) {
  return unread.items >= ItemStream::kWindowItems || unread.bytes >= ItemStream::kWindowBytes;
}

}  // namespace

bool RequestDispatcher::cancel(MessageId id) {
  const RequestPtr request = find(id);
  if (!request || request->abandoned) return false;
  request->cancel_refused = !can_be_abandoned(*request);
  if (request->cancel_refused) return false;
  abandon(request, Cancelled(request->started ? "the call was cancelled, and with it its task"
                                              : "the call was cancelled before it started"));
  return true;
}

void RequestDispatcher::expire(MessageId id) {
  const TimedOut late("RPC ran for more than its time-out, and its caller has given it up");
  const RequestPtr request = find(id);
  if (!request || request->abandoned) return;
  const std::string state = state_of(*request);
  link_.send_control_in_metadata(kCallState, std::as_bytes(std::span(state)), 0, id);
  fail_creations(id, late);
  if (request->started) {
    request->overdue = true;
  } else {
    request->expired = true;
  }
  if (can_be_abandoned(*request) && (request->header.flags & kRunsLate) == 0) abandon(request, late);
}

std::string RequestDispatcher::state_of(const IncomingRequest& request) {
  constexpr std::size_t kMostReasons = 4;
  std::vector<std::string> reasons = link_.agent().waits().describe(request);
  reasons.resize(std::min(reasons.size(), kMostReasons));
  const char* outcome = (request.header.flags & kRunsLate) != 0 ? "will run it late" : "has dropped it";
  if (request.started) outcome = can_be_abandoned(request) ? "is stopping it" : "lets it run on";
  return fmt::format("had {} {}, and {}{}{}", request.started ? "started" : "not started",
                     printable(function_of(request)), outcome, reasons.empty() ? "" : ". It was waiting for ",
                     fmt::join(reasons, " and "));
}

void RequestDispatcher::on_closed() {
  for (const auto& [id, request] : Requests(requests_)) {
    if (const RequestPtr open = find(id)) on_caller_lost(open);
  }
}

void RequestDispatcher::on_caller_lost(const RequestPtr& request) {
  // A call that creates a value goes on, since other workers may hold its reference.
  const bool needed = creating_.contains(request->header.id);
  const bool shut_down = link_.agent().closed();
  if (request->streams || (request->resumable && (!needed || shut_down)) ||
      (shut_down && request->is_method() && !request->started))
    abandon(request, PeerLost("peer lost: the caller is gone"));
}

void RequestDispatcher::abandon(const RequestPtr& request, const Error& reason) {
  if (request->abandoned || request->finished) return;
  link_.engine().dispose(request);
  mark_abandoned(*request);
  fail_creations(request->header.id, reason);
  if (!request->started) drop_unstarted(request, reason);
  if (!link_.closed()) link_.fail_request(request->header, reason);
}

void RequestDispatcher::mark_abandoned(IncomingRequest& request) {
  request.abandoned = true;
  end_wait_for_room(request);
  if (request.on_abandoned)
    link_.engine().post(Engine::Queue::kContinuations, std::move(request.on_abandoned));
}

void RequestDispatcher::drop_unstarted(const RequestPtr& request, const Error& reason) {
  const IncomingRequest::Bulk was = request->bulk;
  if (request->is_method() && !request->dispatched) leave_actor_lane(request);
  if (was == IncomingRequest::Bulk::kAnnounced || was == IncomingRequest::Bulk::kWaiting) {
    leave_window(*request);
    link_.pipe().discard(request->incoming);
    on_part_ready(request);
  } else if (was == IncomingRequest::Bulk::kFetched) {
    link_.pipe().stop_receiving(request->incoming, reason);
  }
}

// An actor may be busy for hours, and meanwhile must not collect the calls that have timed out.
void RequestDispatcher::leave_actor_lane(const RequestPtr& request) {
  leave_window(*request);
  const LaneId lane = *std::exchange(request->lane, std::nullopt);
  LaneQueue& queue = lanes_.at(lane);
  if (request->place_in_lane) {
    queue.requests.erase(*std::exchange(request->place_in_lane, std::nullopt));
  } else {
    request->actor->leave(*request);
    queue.running = false;
  }
  advance_lane(lane);
  if (request->parts_missing == 0) dispatch(request);
}

void RequestDispatcher::fail_creations(MessageId id, const Error& reason) {
  const auto node = creating_.extract(id);
  if (node.empty()) return;
  for (const RecordPtr& record : node.mapped()) {
    if (!record->owned_value) continue;
    link_.agent().references().owned_value_of(record).promise.fail(
        Error(reason.kind(), std::string("RRef creation failed: ") + reason.what()));
  }
}

Future<void> RequestDispatcher::room_for_item(const RequestPtr& request) {
  if (!fills_window(request->unread)) return {};
  request->wait_for_room = make_pooled<Wait>(Wait{.request = request, .how = Waiting::How::kSuspended});
  link_.agent().waits().add(*request->wait_for_room);
  request->room = Promise<void>(link_.engine());
  return request->room.future();
}

void RequestDispatcher::on_stream_credit(MessageId id, const StreamCredit& credit) {
  const RequestPtr request = find(id);
  if (!request || request->abandoned) return;
  if (credit.items > request->unread.items || credit.bytes > request->unread.bytes)
    throw InvalidMessage("it returns more credit than a stream has used");
  request->unread.items -= credit.items;
  request->unread.bytes -= credit.bytes;
  if (!fills_window(request->unread)) end_wait_for_room(*request);
}

void RequestDispatcher::end_wait_for_room(IncomingRequest& request) {
  if (!request.wait_for_room) return;
  link_.agent().waits().remove(*request.wait_for_room);
  link_.engine().dispose(std::move(request.wait_for_room));
  request.room.succeed();
}

}  // namespace tensorway::rpc::detail
