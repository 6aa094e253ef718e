#include "tensorway/detail/storage_hold.h"

#include <gtest/gtest.h>

namespace tensorway::detail {
namespace {

/// An allocation that is its own count of how often it was freed.
StoragePointer pointer_to(int& frees) {
  return {&frees, [](void* context) { ++*static_cast<int*>(context); }, &frees};
}

TEST(StorageHold, TheLastGivesTheAllocationBack) {
  int frees = 0;
  StoragePointer pointer = pointer_to(frees);
  std::shared_ptr<void> first = hold_storage(pointer, nullptr);
  std::shared_ptr<void> second = hold_storage(pointer, nullptr);
  first.reset();
  EXPECT_EQ(pointer.context, nullptr);
  second.reset();
  EXPECT_EQ(pointer.context, &frees);
  EXPECT_EQ(frees, 0);
}

TEST(StorageHold, FreesWhatTheStorageHasLeft) {
  int old_frees = 0;
  int new_frees = 0;
  StoragePointer pointer = pointer_to(old_frees);
  std::shared_ptr<void> hold = hold_storage(pointer, nullptr);
  EXPECT_FALSE(storage_has_moved(hold));
  pointer = pointer_to(new_frees);
  EXPECT_TRUE(storage_has_moved(hold));
  hold.reset();
  EXPECT_EQ(old_frees, 1);
  EXPECT_EQ(new_frees, 0);
}

TEST(StorageHold, DoesNotFreeWhatTheStorageUsesUnderAnotherDeleter) {
  int frees = 0;
  int wrapper = 0;
  StoragePointer pointer = pointer_to(frees);
  std::shared_ptr<void> hold = hold_storage(pointer, nullptr);
  pointer.context = &wrapper;
  hold.reset();
  EXPECT_EQ(pointer.context, &wrapper);
  EXPECT_EQ(frees, 0);
}

TEST(StorageHold, AWatchLeavesTheAllocationToTheStorage) {
  int frees = 0;
  StoragePointer pointer = pointer_to(frees);
  std::shared_ptr<void> watch = watch_storage(pointer, nullptr);
  EXPECT_EQ(pointer.context, &frees);
  pointer = {};
  EXPECT_TRUE(storage_has_moved(watch));
  watch.reset();
  EXPECT_EQ(frees, 0);
}

TEST(StorageHold, AWriteBumpsTheVersionOfAnOwnerThatHasOne) {
  int frees = 0;
  StoragePointer pointer = pointer_to(frees);
  VersionCounter version = 0;
  for (const auto& owner :
       {hold_storage(pointer, nullptr, &version), watch_storage(pointer, nullptr, &version),
        hold_storage(pointer, nullptr), std::shared_ptr<void>()}) {
    note_write(owner);
  }
  EXPECT_EQ(version, 2U);
}

}  // namespace
}  // namespace tensorway::detail
