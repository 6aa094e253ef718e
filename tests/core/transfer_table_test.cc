// The rule that protects users' memory, under random schedules of all that a channel can do to a table.

#include "tensorway/backend/transfer_table.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace tensorway {
namespace {

/// Drives one table, and keeps a record of its own of what each completion must report and when.
class Schedule {
 public:
  explicit Schedule(std::uint32_t seed) : random_(seed) {}

  void run() {
    for (std::size_t steps = 10 + below(90); steps > 0; --steps) {
      step();
      check();
    }
    abort();
    check();
    while (!copies_.empty()) end_copy();
    check();
    for (const Record& record : records_) EXPECT_EQ(record.completions, record.added ? 1 : 0);
  }

 private:
  struct Record {
    /// Set once the table has heard of the transfer.
    std::shared_ptr<TransferState> entry;
    bool added = false;
    bool removed = false;
    bool ended = false;
    std::string first_failure;
    int copies = 0;
    int completions = 0;
  };

  std::size_t below(std::size_t bound) { return random_() % bound; }
  Failure some_outcome() { return below(2) == 0 ? Failure() : TimedOut(std::to_string(++failures_)); }

  static void note_end(Record& record, const Failure& outcome) {
    record.ended = true;
    if (outcome && record.first_failure.empty()) record.first_failure = outcome->what();
  }

  void step() {
    const TransferId id = below(records_.size());
    const std::size_t action = below(40);
    if (action < 10) return add(id);
    if (action < 12) return mention(id);
    if (action < 24) return begin_copy(id);
    if (action < 32) return end_copy();
    if (action < 39) return end(id, /*remove=*/action < 35);
    abort();
  }

  void note_entry(Record& record) {
    if (record.entry || !aborted_) return;
    note_end(record, aborted_);
    record.removed = true;
  }

  void mention(TransferId id) {
    Record& record = records_[id];
    if (record.removed) return;
    note_entry(record);
    record.entry = table_.find_or_add(id);
  }

  void add(TransferId id) {
    Record& record = records_[id];
    if (record.removed || std::exchange(record.added, true)) return;
    note_entry(record);
    record.entry = table_.add(id, ranges_, [this, &record](const Failure& outcome) {
      EXPECT_EQ(++record.completions, 1);
      EXPECT_TRUE(record.ended);
      EXPECT_EQ(record.copies, 0);
      EXPECT_EQ(outcome ? outcome->what() : "", record.first_failure);
      // A channel may wrap a completion in code that uses the table again.
      if (!aborted_ && below(4) == 0) step();
    });
  }

  void begin_copy(TransferId id) {
    Record& record = records_[id];
    if (!record.entry || !record.added) return;
    if (record.ended) {
      EXPECT_THROW(record.entry->begin_copy(), std::logic_error);
      return;
    }
    record.entry->begin_copy();
    ++record.copies;
    copies_.push_back(id);
  }

  void end_copy() {
    if (copies_.empty()) return;
    std::swap(copies_[below(copies_.size())], copies_.back());
    Record& record = records_[copies_.back()];
    copies_.pop_back();
    const Failure failure = below(4) == 0 ? some_outcome() : Failure();
    if (failure) note_end(record, failure);
    --record.copies;
    record.entry->end_copy(failure);
  }

  void end(TransferId id, bool remove) {
    Record& record = records_[id];
    const Failure outcome = some_outcome();
    // The table ignores an id that it does not have.
    if (table_.find(id)) {
      note_end(record, outcome);
      record.removed = remove;
    }
    remove ? table_.remove(id, outcome) : table_.end(id, outcome);
  }

  void abort() {
    aborted_ = Closed("aborted");
    for (const auto& entry : table_.entries()) {
      note_end(records_[entry.first], aborted_);
      records_[entry.first].removed = true;
    }
    table_.abort(*aborted_);
  }

  void check() {
    for (TransferId id = 0; id < records_.size(); ++id) {
      const Record& record = records_[id];
      EXPECT_EQ(table_.find(id), record.removed ? nullptr : record.entry);
      if (!record.entry) continue;
      const bool due = record.added && record.ended && record.copies == 0;
      EXPECT_EQ(record.completions, due ? 1 : 0);
      EXPECT_EQ(record.entry->live(), !record.ended);
      EXPECT_EQ(record.entry->ranges().empty(), due || !record.added);
    }
  }

  std::mt19937 random_;
  TransferTable<> table_;
  std::array<Record, 6> records_;
  /// One id for each copy under way.
  std::vector<TransferId> copies_;
  std::array<Range, 1> ranges_{};
  Failure aborted_;
  int failures_ = 0;
};

TEST(TransferTable, CompletesOnceAsSoonAsNoCopyIsUnderWay) {
  for (std::uint32_t seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Schedule(seed).run();
  }
}

TEST(TransferTable, BlamesThePeerForAnUnknownId) {
  TransferTable<> table;
  table.add(1, {}, [](const Failure& /*outcome*/) {});
  EXPECT_EQ(table.at(1)->id(), 1);
  table.remove(1);
  EXPECT_THROW(static_cast<void>(table.at(1)), InvalidMessage);
}

}  // namespace
}  // namespace tensorway
