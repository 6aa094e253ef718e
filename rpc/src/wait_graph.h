#pragma once

#include <atomic>
#include <thread>

#include "references/ledger.h"
#include "tensorway/rpc/detail/waiting.h"
#include "turn.h"

namespace tensorway::rpc::detail {

/// Whoever may wait: an incoming call, or else a thread of the user's.
struct Waiter {
  /// On one of the agent's threads and outside any call, this is nobody.
  static Waiter current(const AgentCore& agent);

  std::weak_ptr<IncomingRequest> request{};
  std::thread::id thread{};
};

/// One edge of the wait graph. Owned by the progress lock.
struct Wait {
  /// Null for a thread of the user's.
  RequestPtr request{};
  Waiting::How how = Waiting::How::kBlocking;
  /// It waits for this value if that is set, else for this call if that is set, else for the reader of its
  /// own stream.
  RecordPtr value{};
  MessageId call = 0;
  /// With `How::kForRoom`: the wait is over when this is done, which is before its thread has run again.
  Future<void> room{};

  // `WaitGraph` sets the rest.
  std::thread::id thread{};
  /// Later waits have higher ids, as far as the workers' clocks agree.
  std::uint64_t id = 0;
  /// How many ticks it has lasted.
  std::uint64_t ticks = 0;
  /// The origin and round of the last probe that went through it.
  std::pair<std::uint64_t, std::uint64_t> last_probe{};
  List<Wait*>::iterator place_in_request{};
  List<Wait*>::iterator place_in_graph{};
};

/// Knows what this worker's calls wait for, and ends deadlocks. Owned by the progress lock.
///
/// A call that has a turn and has waited for a while sends a *probe* along what it waits for, from worker to
/// worker. If the probe reaches a call that needs that very turn, this call fails with the chain that the
/// probe has passed. A probe passes only turns whose holders' waits are older than its own, so one call of a
/// cycle fails, and not several.
class WaitGraph {
 public:
  explicit WaitGraph(AgentCore& agent) : agent_(agent) {}

  /// `wait` must last until `remove`.
  void add(Wait& wait);
  void remove(Wait& wait);
  void close();

  /// Handles `kProbe` and `kReaderProbe`. Throws `InvalidMessage`.
  void on_probe(Link& link, const Header& header, Bytes metadata);

  /// What keeps `request` from going on, each in a few words. Empty if it is simply running.
  std::vector<std::string> describe(const IncomingRequest& request);

  /// The streams that this worker reads. Without any, nothing can depend on a thread of the user's. It may be
  /// read without the lock.
  std::atomic<std::size_t> open_streams = 0;

 private:
  struct Probe;

  void on_tick();
  void start_ticking();
  /// The request of `wait` if it has a turn, and that wait keeps it from passing the turn on.
  [[nodiscard]] bool blocks_a_turn(const Wait& wait) const;
  /// Whether other calls need that turn.
  [[nodiscard]] bool blocks_others(const Wait& wait) const;

  void follow(Wait& wait, const Probe& probe);
  /// The probe has reached `request`, for which the last call of its chain waits.
  void visit(const RequestPtr& request, Probe probe);
  /// `victim` cannot end until the holder of `turn` goes on, if that is another than `needer`.
  void visit_holder(const RequestPtr& victim, const IncomingRequest& needer, const Turn& turn, Probe probe);
  void visit_reader(const Waiter& reader, Probe probe);
  [[nodiscard]] std::string describe_target(const Wait& wait);
  /// Null if the call has ended.
  [[nodiscard]] Link* link_of(MessageId call) const;
  /// Null if it has not arrived, or has ended.
  RequestPtr creation_of(const RecordPtr& value);

  AgentCore& agent_;
  /// The waits that block a thread or a turn.
  List<Wait*> blocking_;
  std::uint64_t last_id_ = 0;
  Engine::TimerId timer_;
};

/// The function of a request as users know it: "Class.method" for an actor's. It is not escaped.
std::string function_of(const IncomingRequest& request);

}  // namespace tensorway::rpc::detail
