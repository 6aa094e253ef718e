#include "event_log.h"

#include <algorithm>
#include <utility>

#include "common/wire.h"

namespace tensorway::rpc::detail {

std::string ProfileReport::encode() const {
  std::string bytes;
  wire::Writer out(bytes);
  out.put(start.count());
  out.put(end.count());
  out.put(dropped);
  out.put_count(events.size());
  for (const ProfiledEvent& event : events) {
    out.put(event.kind);
    out.put_text(event.name);
    out.put_text(event.worker);
    out.put(event.worker_id);
    out.put(event.call);
    out.put(event.thread);
    out.put(event.start.count());
    out.put(event.end.count());
    out.put(event.finished);
    out.put_count(event.shapes.size());
    for (const auto& shape : event.shapes) out.put_ints(shape);
  }
  return bytes;
}

ProfileReport ProfileReport::decode(std::string_view bytes) {
  using std::chrono::nanoseconds;
  wire::Reader in(bytes);
  const auto get_time = [&](nanoseconds earliest, nanoseconds latest) {
    const nanoseconds time(in.get<std::int64_t>());
    wire::require(earliest <= time && time <= latest, "its profile has times out of order");
    return time;
  };
  const auto get_count = [&](std::size_t most) {
    const std::size_t count = in.get_count();
    wire::require(count <= most, "its profile is over a limit");
    return count;
  };

  // 73 years of uptime, which leaves room for sums and differences.
  constexpr nanoseconds kLatest = nanoseconds::max() / 4;
  ProfileReport report;
  report.start = get_time({}, kLatest);
  report.end = get_time(report.start, kLatest);
  report.dropped = in.get<std::uint64_t>();
  report.events.resize(get_count(kMaxEvents));
  for (ProfiledEvent& event : report.events) {
    event.kind = in.get<ProfiledEvent::Kind>();
    wire::require(event.kind <= ProfiledEvent::Kind::kRange, "its profile has an unknown kind of event");
    event.name = in.get_text();
    wire::require(event.name.size() <= kMaxNameBytes, "its profile is over a limit");
    event.worker = in.get_text();
    event.worker_id = in.get<WorkerId>();
    event.call = in.get<std::uint64_t>();
    event.thread = in.get<std::uint64_t>();
    event.start = get_time(report.start, report.end);
    event.end = get_time(event.start, report.end);
    event.finished = in.get<bool>();
    event.shapes.resize(get_count(kMaxShapes));
    for (auto& shape : event.shapes) shape = c10::IntArrayRef(in.get_ints()).vec();
  }
  in.expect_end();
  return report;
}

EventLog::EventLog(bool shapes, std::size_t max_events)
    : shapes_(shapes), max_events_(max_events), report_{.start = now()} {}

EventLog::Slot EventLog::open(ProfiledEvent event) {
  if (event.name.size() > ProfileReport::kMaxNameBytes) event.name.resize(ProfileReport::kMaxNameBytes);
  if (event.shapes.size() > ProfileReport::kMaxShapes) event.shapes.resize(ProfileReport::kMaxShapes);
  const std::lock_guard lock(mutex_);
  if (taken_) return std::nullopt;
  if (report_.events.size() == max_events_) {
    ++report_.dropped;
    return std::nullopt;
  }
  event.end = kOpen;
  report_.events.emplace_back(std::move(event)).start = now();
  return report_.events.size() - 1;
}

void EventLog::close(Slot slot) {
  const std::lock_guard lock(mutex_);
  if (!slot || taken_) return;
  report_.events[*slot].end = now();
  report_.events[*slot].finished = true;
}

void EventLog::close(Slot call, std::chrono::nanoseconds end, WorkerId callee, ProfileReport report) {
  const std::lock_guard lock(mutex_);
  if (taken_) return;
  const std::size_t kept = std::min(report.events.size(), max_events_ - report_.events.size());
  const std::uint64_t dropped = report.dropped + (report.events.size() - kept);
  report_.dropped += dropped;
  if (!call) return;
  ProfiledEvent& span = report_.events[*call];
  span.end = end;
  span.finished = true;
  span.dropped = dropped;

  // The callee began after the request had left, and ended before the response came.
  const auto start = span.start;
  const auto offset = offset_of(callee, {.least = start - report.start, .most = end - report.end});
  report.events.resize(kept);
  for (ProfiledEvent& event : report.events) {
    // A faster clock may have counted more than the whole call took.
    event.start = std::clamp(event.start + offset, start, end);
    event.end = std::clamp(event.end + offset, start, end);
    if (!shapes_) event.shapes.clear();
    report_.events.push_back(std::move(event));
  }
}

std::chrono::nanoseconds EventLog::offset_of(WorkerId callee, Offsets possible) {
  // A call that waited in a queue gives wide bounds, so intersect them with those of earlier calls. If they
  // do not overlap, the clocks have drifted.
  Offsets& known = offsets_.try_emplace(callee, possible).first->second;
  known = {.least = std::max(known.least, possible.least), .most = std::min(known.most, possible.most)};
  if (known.least > known.most) known = possible;
  // Workers on one host share the clock.
  if (known.least.count() <= 0 && known.most.count() >= 0) return {};
  return (known.least + known.most) / 2;
}

ProfileReport EventLog::take() {
  const std::lock_guard lock(mutex_);
  taken_ = true;
  report_.end = now();
  for (ProfiledEvent& event : report_.events) {
    if (event.end != kOpen) continue;
    event.end = report_.end;
    // A `kServe` event is still open when the response is sent, which is its normal end.
    event.finished = event.kind == ProfiledEvent::Kind::kServe;
  }
  return std::move(report_);
}

}  // namespace tensorway::rpc::detail
