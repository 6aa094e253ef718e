// A live agent against a peer that says anything: hellos, headers, device maps, lanes, pings, lists of
// members, leaders, barrier reports and their results, calls to actors, stream credit, probes and the status.

#include "tensorway/rpc/agent.h"

#include <future>

#include "fuzz/fake_peer.h"

namespace tensorway::fuzz {
namespace {

constexpr std::uint8_t kPeerCoordinates = kFirstFreeMode;
constexpr std::uint8_t kStartsLate = 2 * kFirstFreeMode;
constexpr std::uint8_t kOpenGroup = 4 * kFirstFreeMode;

/// `kMeet` is a `sync` or, in an open group, an introduction.
enum AgentAction : std::uint8_t { kCall, kStart, kMeet, kJoin, kAgentActions };

/// An agent allocates whatever a member of its group announces, and AddressSanitizer ends the process where
/// that would fail. The pipe's target allocates nothing of the kind, and covers all sizes.
void keep_buffers_small(std::uint8_t type, std::string& body) {
  constexpr std::size_t kEntryBytes = 16;
  std::string_view counts = body;
  take<std::uint32_t>(counts);
  const std::size_t count = type == 1 ? take<std::uint32_t>(counts) : 0;
  for (std::size_t i = 1; i <= count && (i + 1) * kEntryBytes <= body.size(); ++i)
    body.replace(i * kEntryBytes + 2, 6, 6, '\0');
}

bool run_agent(std::string_view input) {
  static FakePeer peer;
  static const Registry registry = peer.registry();
  const std::uint8_t mode = take<std::uint8_t>(input) & ~(kOwnHandshake | kOwnGreeting);
  const bool open = (mode & kOpenGroup) != 0;
  std::atomic<bool> handled = false;
  rpc::Agent agent("agent", registry, FakePeer::config(registry),
                   {.url = "fake://door", .handler_threads = 1, .devices = {{DeviceType::kCuda, 0}}});
  agent.handle(rpc::user_request(0), [&](rpc::Message request, const rpc::WorkerInfo& /*caller*/) {
    handled = true;
    request.type = rpc::user_response(0);
    return request;
  });
  agent.handle_one_way(rpc::user_one_way(0), [&](const rpc::Message& /*message*/,
                                                 const rpc::WorkerInfo& /*sender*/) { handled = true; });
  agent.on_member_change([](const rpc::MemberEvent& event) {
    check(event.worker.name != "agent" && event.epoch > 0, "news is of another worker");
  });
  peer.begin(mode);

  const rpc::WorkerId peer_id = (mode & kPeerCoordinates) != 0 ? 0 : 1;
  bool started = false;
  std::vector<Future<rpc::Message>> calls;
  std::future<void> waiter;
  const auto wait_in = [&](AgentAction action) {
    if (action == kJoin) return agent.join();
    open ? agent.introduce({"fake://peer"}) : agent.sync();
  };
  const auto act = [&](std::uint8_t choice, std::string_view /*body*/) {
    if (!std::exchange(started, true)) {
      open ? agent.start_open(1 - peer_id)
           : agent.start({{"agent", 1 - peer_id, "fake://nowhere"}, {"peer", peer_id, "fake://peer"}});
    }
    const auto action = static_cast<AgentAction>(choice % kAgentActions);
    // An open group may not have that worker.
    if (action == kCall)
      attempt(ErrorKind::kInvalidArgument,
              [&] { calls.push_back(agent.call(peer_id, {rpc::user_request(0)}).result); });
    if (action < kMeet || waiter.valid()) return;
    const std::size_t before = peer.activity();
    waiter = std::async(std::launch::async,
                        [&, action] { attempt(ErrorKind::kInvalidArgument, [&] { wait_in(action); }); });
    // It may have nothing to say, as while a call is unanswered.
    for (int looks = 0; looks < 20 && peer.activity() == before; ++looks)
      waiter.wait_for(std::chrono::microseconds(200));
  };
  if ((mode & kStartsLate) == 0) act((mode & (kPeerDials | kOpenGroup)) != 0 ? kStart : kCall, {});
  peer.play(input, act, keep_buffers_small);
  peer.vanish();
  for (const Future<rpc::Message>& call : calls) {
    check(call.wait_for(std::chrono::seconds(20)), "every call ends with its peer");
    if (!call.failure()) handled = true;
  }
  agent.shutdown();
  if (waiter.valid()) waiter.get();
  return handled;
}

std::vector<std::string> agent_seeds() {
  enum Own { kFlush = 1, kAnswer = 2, kHello = 3, kBarrier = 5, kReject = 7, kPing = 11, kPong = 15 };
  enum Open { kMembers = 9, kLeave = 13, kLeader = 0xd7, kWatchMembers = 0xe5, kSyncMembers = 0xe9 };
  const auto header = [](std::uint64_t id, auto type, std::uint8_t flags = 0, std::uint32_t epoch = 0) {
    return u64(id) + u16(static_cast<std::uint16_t>(type)) + u8(flags) + u8(7) + u32(epoch);
  };
  const auto small = [](const std::string& metadata, const std::string& payload = "",
                        std::uint32_t lane = 0) {
    return message(metadata, entry(payload.size(), true), payload, lane);
  };
  const auto hello = [&](bool open, std::uint64_t incarnation = 5, std::uint64_t pipe = 1,
                         std::uint32_t id = 1) {
    return small(header(0, kHello), u64(incarnation) + u64(pipe) + u64(pipe) + u32(id) + u8(open ? 1 : 0) +
                                        text("fake://peer") + u64(incarnation) + u8(0));
  };
  const auto member = [](const std::string& name, std::uint32_t id, std::uint64_t since, std::uint8_t state) {
    return text(name) + u32(id) + text("fake://" + name) + u64(since) + u64(id) + u8(state) +
           text(state == 2 ? "lost" : "") + text("");
  };
  const auto user = [](AgentAction action) { return step(Step::kUser, action); };
  const auto on = [](std::uint8_t line) { return step(Step::kControl, line); };
  const std::string fixed = hello(false);
  const std::string request = header(1, rpc::user_request(0));
  const std::string note = header(2, rpc::user_one_way(0));
  const std::string bulk = entry(3, false) + entry(200, false);
  const std::string stamp = u64(9) + u64(0) + u64(0);
  const auto value = [](std::uint64_t number) { return u32(1) + u32(4) + u64(number); };
  // The agent is to own the first; the second is the peer's, and the third may be early.
  const std::string references =
      stamp + u64(1) + value(1) + u32(0) + u32(1) + value(2) + u32(1) + u32(0) + value(3) + u32(0) + u32(2);
  const std::string notes = stamp + u64(0) + u64(0) + u64(3) + value(3) + u64(0) + u64(0x6d) + value(1) +
                            u64(5) + u64(0x65) + value(1) + u64(0) + u64(4) + value(0) + u64(2);
  enum Calls { kExpired = 0xdb, kCancel = 0xeb, kStatus = 0x111, kCallState = 0x113, kGroupStatus = 0x115 };
  enum Actors { kStreamCredit = 0x117, kFindActor = 0x119, kProbe = 0x11b, kReaderProbe = 0x11f };
  // Request 1 makes a named actor, and the later ones call it.
  const auto to_actor = [&](std::uint64_t id, bool streams = false) {
    const std::string actor = u32(1) + u32(5) + u64(1);
    const std::string manifest = stamp + u64(id) + actor + u32(0) + u32(id == 1 ? 1 : 2);
    return header(id, rpc::user_request(0), 18) + u8(id == 1 ? 2 : 1) + u8(streams ? 1 : 0) + u8(1) +
           u8(id == 1 ? 1 : 0) + actor + (id == 1 ? "fn" : "f") + manifest + u32(manifest.size());
  };
  const std::string probe = u64(7) + u64(1) + u32(1) + u32(0) + text("f");
  return {
      u8(kPeerDials) + fixed + open_channel(kBasic) + small(to_actor(1)) + message(to_actor(2), bulk) +
          small(to_actor(3, true)) + small(to_actor(4)) + small(header(4, kProbe) + probe) +
          small(header(5, kStatus)) + small(header(3, kStreamCredit) + u64(0) + u64(0)) +
          small(header(4, kCancel)) + small(header(2, kExpired)) + small(header(6, kFindActor) + "n") +
          user(kCall) + small(header(1, kReaderProbe) + probe) + small(header(1, kCallState) + "had") +
          small(header(7, kGroupStatus) + u32(1)),
      u8(kPeerDials) + fixed + small(header(0, 0xe7) + references.substr(0, 40)) +
          small(header(1, rpc::user_request(0), 48) + references.substr(40) + u32(references.size() - 40)) +
          small(header(0, 0xe3) + notes) + small(header(2, rpc::MessageType::COLLECT_CYCLES_REQ), u8(1)),
      u8(kPeerDials) + fixed + message(request + u16(1) + u16(1), entry(2, true) + entry(3, true), "hiabc") +
          small(header(3, rpc::user_request(5))) + message(request, entry(0, true) + entry(0, true, 1, 1)),
      u8(kPeerDials | kStartsLate) + fixed + small(note, "a", 1) + small(request, "b", 1) +
          small(header(3, kFlush)) + user(kStart),
      u8(0) + fixed + small(header(1, rpc::user_response(0)), "ok") + user(kCall) +
          small(header(2, rpc::MessageType::EXCEPTION), "no") + small(header(0, kReject), "go away"),
      u8(0) + fixed + open_channel(kBasic) + message(request, bulk) + frame(2, u64(0)) +
          message(note, bulk, "", 1) + small(note, "", 1) + segments(1, 0, std::string(203, 'x')) +
          frame(3, u64(1) + text("")) + message(header(1, rpc::user_response(0)), entry(2, false)) +
          frame(2, u64(2)) + segments(1, 2, "ok"),
      u8(kPeerDials) + fixed + small(header(1, kBarrier, 6, 1)) + small(header(2, kBarrier, 0, 0xffff'ffff)) +
          small(header(3, kBarrier, 8)) + small(header(0, kPing)) + small(header(0, kPong)),
      u8(kPeerDials | kPeerCoordinates) + fixed + user(kMeet) +
          small(header(1, kAnswer), u8(1) + u32(1) + text("")) +
          small(header(2, kAnswer), u8(2) + u32(1) + text("why")),
      // A second pipe of the same worker, and then a namesake.
      u8(kPeerDials) + fixed + step(Step::kKnock, 0) + on(1) + hello(false, 5, 2) + small(request) +
          step(Step::kKnock, 0) + on(2) + hello(false, 7) + small(note) + step(Step::kHangUp, 1),
      u8(kPeerDials | kOpenGroup) + hello(true) + small(request) + step(Step::kKnock, 1) + on(1) +
          hello(true, 9, 1, 2) + small(header(2, kMembers)) + step(Step::kKnock, 0) + on(2) + hello(true, 7) +
          on(0) + small(header(0, kPong)) + small(header(3, kLeave)) + frame(9, ""),
      u8(kOpenGroup) + user(kMeet) + hello(true) +
          small(header(1, kAnswer), member("door", 7, 1, 0) + member("third", 8, 9, 0)) + user(kCall) +
          small(request),
      // The peer leads, and then follows.
      u8(kPeerDials | kOpenGroup) + hello(true) +
          small(header(1, kAnswer), member("third", 8, 9, 0) + member("fourth", 9, 9, 0)) +
          small(header(2, kAnswer),
                member("third", 8, 9, 1) + member("fourth", 9, 9, 2) + member("fifth", 9, 2, 0)) +
          small(header(0, kLeader) + u64(1) + u64(1) + text("fake://nowhere") + text("far")) +
          small(header(1, kWatchMembers)) + small(header(2, kSyncMembers)) + small(header(3, kWatchMembers)) +
          small(header(4, kWatchMembers, 8)),
      u8(kPeerDials | kOpenGroup) + hello(true) + user(kJoin) + small(request) + small(header(1, kAnswer)),
  };
}

const Registration kAgent("agent", {agent_seeds, run_agent, 500});

}  // namespace
}  // namespace tensorway::fuzz
