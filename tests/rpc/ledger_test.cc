// The lifetime protocol under a seeded network that loses, repeats and reorders, between workers that crash.

#include "references/ledger.h"

#include <gtest/gtest.h>

#include <random>

namespace tensorway::rpc::detail {
namespace {

struct Faults {
  bool network = false;
  /// Workers crash, restart, and give each other up.
  bool breaks = false;
};

struct Totals {
  std::size_t freed = 0;
  std::size_t passed_between_users = 0;
  std::size_t lost = 0;
  std::size_t refused = 0;
  std::size_t overtook_creation = 0;
};

class Simulation {
 public:
  Simulation(unsigned seed, Faults faults, Totals& totals)
      : random_(seed), faults_(faults), totals_(totals), workers_(2 + below(3)) {
    for (WorkerId id = 0; id < workers_.size(); ++id) boot(id);
  }

  void run() {
    for (std::size_t steps = 40 + below(200); steps > 0 && !testing::Test::HasFailure(); --steps) step();
    faults_.network = false;
    come_to_rest();
    check_that_only_reachable_values_live();
    for (WorkerId id = 0; id < workers_.size(); ++id) {
      while (!workers_[id].handles.empty()) drop(id);
    }
    come_to_rest();
    for (Worker& worker : workers_) {
      EXPECT_TRUE(worker.ledger->records().empty());
      EXPECT_FALSE(worker.ledger->in_transit());
    }
  }

 private:
  struct Worker {
    std::optional<Ledger> ledger;
    std::uint64_t life = 0;
    std::vector<RecordPtr> handles;
    std::set<std::shared_ptr<IncomingManifest>> waiting;
    /// The last life of each other worker that it has heard from.
    std::map<WorkerId, std::uint64_t> heard;
  };

  struct Packet {
    WorkerId from = 0;
    WorkerId to = 0;
    std::uint64_t life = 0;
    /// Only of a message; else it is a frame.
    std::optional<ManifestId> manifest_id;
    /// None for the news that the sender has crashed, which may be late but is never lost.
    std::vector<std::byte> bytes;
  };

  std::size_t below(std::size_t end) { return random_() % end; }
  bool one_in(std::size_t count) { return below(count) == 0; }
  WorkerId anybody() { return static_cast<WorkerId>(below(workers_.size())); }
  Ledger& ledger(WorkerId id) { return *workers_[id].ledger; }

  void boot(WorkerId id) {
    Worker& worker = workers_[id];
    // Its records and arrivals refer to each other until they are settled.
    if (worker.ledger)
      std::ranges::for_each(worker.ledger->records(),
                            [](const RecordPtr& record) { record->waiting_manifests.clear(); });
    worker.ledger.emplace(id, random_());
    worker.handles.clear();
    worker.waiting.clear();
    worker.heard.clear();
    ++worker.life;
  }

  void step() {
    const WorkerId id = anybody();
    switch (below(16)) {
      case 0:
        created_.insert(workers_[id].handles.emplace_back(ledger(id).own())->id);
        break;
      case 1:
      case 2:
        send(id, /*creates=*/true);
        break;
      case 3:
      case 4:
      case 5:
        send(id, /*creates=*/false);
        break;
      case 6:
      case 7:
        drop(id);
        break;
      case 8:
        if (one_in(3)) ledger(id).retry();
        flush(id);
        break;
      case 9:
        if (faults_.breaks && one_in(4)) break_something(id);
        break;
      default:
        if (!packets_.empty()) carry(below(packets_.size()));
    }
    take_events(id);
  }

  void break_something(WorkerId id) {
    if (!one_in(3)) return ledger(id).on_peer_lost(anybody(), PeerLost("given up"));
    boot(id);
    for (WorkerId other = 0; other < workers_.size(); ++other) {
      if (other != id) packets_.push_back({id, other, 0, {}, {}});
    }
  }

  void send(WorkerId from, bool creates) {
    std::vector<RecordPtr>& handles = workers_[from].handles;
    const WorkerId to = anybody();
    std::vector<RecordPtr> records;
    // The newest is the likeliest to be unconfirmed.
    if (!handles.empty() && one_in(2)) records.push_back(handles.back());
    while (!handles.empty() && one_in(2)) records.push_back(handles[below(handles.size())]);
    if (creates) records.push_back(handles.emplace_back(ledger(from).reserve(to)));
    if (records.empty()) return;
    WireWriter manifest;
    const ManifestId manifest_id = ledger(from).send(to, records, manifest);
    post(from, to, manifest_id, manifest);
  }

  void drop(WorkerId id) {
    std::vector<RecordPtr>& handles = workers_[id].handles;
    if (handles.empty()) return;
    const auto chosen = handles.begin() + static_cast<std::ptrdiff_t>(below(handles.size()));
    const RecordPtr record = *chosen;
    handles.erase(chosen);
    ledger(id).drop(record);
    take_events(id);
  }

  void post(WorkerId from, WorkerId to, std::optional<ManifestId> manifest_id, const WireWriter& contents) {
    packets_.push_back(
        {from, to, workers_[from].life, manifest_id, {contents.bytes().begin(), contents.bytes().end()}});
  }

  void transmit(WorkerId from, WorkerId to) {
    while (ledger(from).notes(to).has_frame()) post(from, to, {}, ledger(from).notes(to).take_frame());
  }

  void flush(WorkerId id) {
    for (const WorkerId peer : ledger(id).take_due()) transmit(id, peer);
  }

  void carry(std::size_t index) {
    const Packet packet = packets_[index];
    if (!faults_.network || !one_in(5)) packets_.erase(packets_.begin() + static_cast<std::ptrdiff_t>(index));
    if (packet.bytes.empty()) {
      ledger(packet.to).on_peer_lost(packet.from, PeerLost("crashed"));
      return take_events(packet.to);
    }
    const bool dropped = faults_.network && one_in(5);
    const bool sender_lives = workers_[packet.from].life == packet.life;
    // A sender hears of every failure, and of some that are none.
    if (packet.manifest_id && sender_lives && faults_.network && (dropped || one_in(8))) {
      ledger(packet.from).withdraw(packet.to, *packet.manifest_id);
      if (one_in(2)) packets_.push_back(packet);
      return;
    }
    // The pipes of a dead worker close before those of its successor open.
    std::uint64_t& heard = workers_[packet.to].heard[packet.from];
    if (dropped || packet.life < heard) return;
    heard = packet.life;
    packet.manifest_id ? deliver(packet) : ledger(packet.to).on_frame(packet.from, packet.bytes);
    take_events(packet.to);
  }

  void deliver(const Packet& packet) {
    const std::shared_ptr<IncomingManifest> incoming_manifest =
        ledger(packet.to).receive(packet.from, packet.bytes);
    if (!incoming_manifest) return void(++totals_.refused);
    for (const IncomingManifest::Item& item : incoming_manifest->items) {
      if (item.creates) {
        // A duplicate may reach a restarted worker.
        EXPECT_TRUE(created_.insert(item.record->id).second || faults_.breaks) << "a value was created twice";
      }
      if (item.record->owner != packet.from && !item.record->owned) ++totals_.passed_between_users;
      if (!created_.contains(item.record->id) && !item.record->settled()) ++totals_.overtook_creation;
    }
    incoming_manifest->unsettled == 0 ? hand_over(packet.to, *incoming_manifest)
                                      : void(workers_[packet.to].waiting.insert(incoming_manifest));
    if (incoming_manifest->unsettled == 0 && workers_[packet.from].life == packet.life && one_in(3)) {
      // As a response does.
      ledger(packet.from).accepted(packet.to, *packet.manifest_id);
      take_events(packet.from);
    }
  }

  void hand_over(WorkerId id, const IncomingManifest& incoming_manifest) {
    for (const IncomingManifest::Item& item : incoming_manifest.items) {
      EXPECT_TRUE(item.record->settled());
      workers_[id].handles.push_back(item.record);
    }
  }

  void take_events(WorkerId id) {
    const Ledger::Events events = ledger(id).take_events();
    for (const std::shared_ptr<IncomingManifest>& incoming_manifest : events.settled) {
      EXPECT_EQ(workers_[id].waiting.erase(incoming_manifest), 1U);
      hand_over(id, *incoming_manifest);
    }
    for (const RecordPtr& record : events.ended) record->failure ? on_lost(*record) : on_freed(id, *record);
    for (const WorkerId peer : events.urgent) transmit(id, peer);
  }

  /// Whether `owner` has yet to give up the spell of contact that `user` is in.
  bool connected(WorkerId user, WorkerId owner) {
    return user == owner || ledger(user).notes(owner).stamp().to == ledger(owner).notes(user).stamp().from;
  }

  void on_freed(WorkerId owner, const Record& value) {
    ++totals_.freed;
    for (WorkerId id = 0; id < workers_.size(); ++id) {
      for (const RecordPtr& handle : workers_[id].handles) {
        EXPECT_FALSE(handle->id == value.id && handle->state == Record::State::kConfirmed &&
                     connected(id, owner))
            << "worker " << id << " can still reach a value that " << owner << " has freed";
      }
    }
  }

  void on_lost(const Record& record) {
    ++totals_.lost;
    lost_.insert(record.id);
  }

  void come_to_rest() {
    for (int round = 0; round < 20; ++round) {
      for (WorkerId id = 0; id < workers_.size(); ++id) {
        // The agent sends one whenever a pipe closes while another is left.
        for (WorkerId peer = 0; faults_.breaks && peer < workers_.size(); ++peer) {
          ledger(id).notes(peer).force_frame();
          transmit(id, peer);
        }
        ledger(id).retry();
        flush(id);
      }
      while (!packets_.empty()) carry(below(packets_.size()));
    }
    for (Worker& worker : workers_) {
      EXPECT_TRUE(worker.waiting.empty()) << "a message waits for ever";
      EXPECT_FALSE(worker.ledger->retry()) << "a note is never acknowledged";
    }
  }

  void check_that_only_reachable_values_live() {
    std::set<ReferenceId> reachable;
    std::set<ReferenceId> alive;
    for (Worker& worker : workers_) {
      for (const RecordPtr& handle : worker.handles) {
        EXPECT_TRUE(handle->settled());
        handle->failure ? void(lost_.insert(handle->id)) : void(reachable.insert(handle->id));
      }
      for (const RecordPtr& record : worker.ledger->records()) {
        if (record->owned) alive.insert(record->id);
      }
    }
    EXPECT_TRUE(reachable == alive) << reachable.size() << " are reachable, and " << alive.size() << " alive";
    // This covers the references that were on their way, too.
    for (const ReferenceId& id : lost_)
      EXPECT_TRUE(faults_.breaks || !created_.contains(id))
          << "a reference was lost, though nobody was given up";
  }

  std::mt19937_64 random_;
  Faults faults_;
  Totals& totals_;
  std::vector<Worker> workers_;
  std::vector<Packet> packets_;
  std::set<ReferenceId> created_;
  std::set<ReferenceId> lost_;
};

Totals simulate(Faults faults, unsigned schedules) {
  Totals totals;
  for (unsigned seed = 0; seed < schedules && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Simulation(seed, faults, totals).run();
  }
  EXPECT_GT(totals.freed, schedules);
  EXPECT_GT(totals.passed_between_users, schedules);
  EXPECT_GT(totals.overtook_creation, schedules);
  return totals;
}

// The protocol has no threads, and runs ten times slower under a sanitizer.
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr unsigned kSchedules = 100;
#else
constexpr unsigned kSchedules = 2000;
#endif

TEST(Ledger, SurvivesReordering) { EXPECT_EQ(simulate({}, kSchedules / 2).lost, 0U); }

TEST(Ledger, SurvivesLossAndDuplicates) { EXPECT_GT(simulate({.network = true}, kSchedules).refused, 0U); }

TEST(Ledger, SurvivesCrashes) { EXPECT_GT(simulate({.network = true, .breaks = true}, kSchedules).lost, 0U); }

}  // namespace
}  // namespace tensorway::rpc::detail
