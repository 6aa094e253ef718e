#include "tensorway/mesh/history.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace tensorway::mesh {
namespace {

TEST(History, AnEntrySettlesAfterItsAncestorsWithTheirEarliestFault) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    History history;
    std::vector<History::EntryPtr> entries;
    // Each includes the entry itself.
    std::vector<std::set<std::size_t>> ancestors;
    std::set<std::size_t> open;
    std::set<std::size_t> failed;
    std::vector<History::EntryPtr> settled;
    while (entries.size() < 40 || !open.empty()) {
      if (const std::size_t next = entries.size(); open.empty() || (next < 40 && random() % 3 != 0)) {
        entries.push_back(history.add(0));
        entries[next]->watched = true;
        ancestors.push_back({next});
        open.insert(next);
        for (auto edges = next == 0 ? 0 : random() % 3; edges > 0; --edges) {
          const std::size_t parent = random() % next;
          History::depend(entries[next], entries[parent]);
          ancestors[next].insert(ancestors[parent].begin(), ancestors[parent].end());
        }
        continue;
      }
      const std::size_t done =
          open.extract(std::next(open.begin(), static_cast<int>(random() % open.size()))).value();
      if (random() % 8 == 0) History::fail(*entries[*failed.insert(done).first], 0, "failed", false);
      history.complete(entries[done], settled);
      for (std::size_t index = 0; index < entries.size(); ++index) {
        const bool due = std::ranges::find_first_of(ancestors[index], open) == ancestors[index].end();
        ASSERT_EQ(std::ranges::count(settled, entries[index]), due ? 1 : 0);
        if (!due) continue;
        const auto first = std::ranges::find_first_of(ancestors[index], failed);
        const FaultPtr& fault = entries[index]->fault;
        ASSERT_EQ(fault ? fault->command : 0, first == ancestors[index].end() ? 0 : *first + 1);
      }
      ASSERT_EQ(history.unsettled(), entries.size() - settled.size());
    }
  }
}

TEST(History, ALostRankExplainsWhatTheOthersReport) {
  History history;
  const History::EntryPtr entry = history.add(0);
  History::fail(*entry, 0, "connection reset", false);
  History::fail(*entry, 3, "peer lost", true);
  History::fail(*entry, 1, "connection reset", false);
  EXPECT_EQ(entry->fault->rank, 3);
}

TEST(History, ALongChainSettlesWithoutRecursionAndIsFreed) {
  History history;
  std::vector<History::EntryPtr> settled;
  History::EntryPtr first = history.add(0);
  const std::weak_ptr<History::Entry> watch = first;
  History::EntryPtr last = first;
  for (int step = 0; step < 200'000; ++step) {
    History::EntryPtr next = history.add(0);
    History::depend(next, last);
    history.complete(next, settled);
    last = std::move(next);
  }
  history.complete(std::exchange(first, nullptr), settled);
  EXPECT_TRUE(last->settled());
  EXPECT_TRUE(watch.expired());
}

}  // namespace
}  // namespace tensorway::mesh
