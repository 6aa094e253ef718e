#include "tensorway/weights/snapshot_store.h"

#include <gmock/gmock.h>

namespace tensorway::weights {
namespace {

using testing::ElementsAre;

void add_versions(SnapshotStore& store, Version first, Version last, std::optional<Version> complete = {}) {
  for (Version version = first; version <= last; ++version)
    store.add(version, complete.value_or(version - 1),
              [&](std::byte* data) { *data = static_cast<std::byte>(version); });
}

TEST(WeightsSnapshots, TheOldestLeaseIsKeptHoweverManyAreSlow) {
  SnapshotStore store(1);
  for (Version version = 1; version <= 6; ++version) {
    add_versions(store, version, version);
    EXPECT_TRUE(store.lease(version));
  }
  EXPECT_THAT(store.versions(), ElementsAre(1, 5, 6));
  EXPECT_FALSE(store.lease(3));
  for (Version version = 1; version <= 6; ++version) store.end_lease(version);
  add_versions(store, 7, 12);
  EXPECT_THAT(store.versions(), ElementsAre(11, 12));
}

TEST(WeightsSnapshots, ARankThatRunsAheadKeepsTheCompleteVersionAndTheNext) {
  SnapshotStore store(1);
  add_versions(store, 1, 9, 1);
  EXPECT_THAT(store.versions(), ElementsAre(1, 2, 9));
}

TEST(WeightsSnapshots, PinnedMemoryIsNeverReusedAndOutlivesTheStore) {
  std::optional<SnapshotStore> store(1);
  std::vector<std::unique_ptr<SharedMemory>> readers;
  for (Version version = 1; version <= 5; ++version) {
    add_versions(*store, version, version);
    readers.push_back(std::make_unique<SharedMemory>(store->lease(version).value_or(Acquired{}).memory, 1));
    EXPECT_FALSE(readers.back()->try_pin(version + 1));
    EXPECT_TRUE(readers.back()->try_pin(version));
    store->end_lease(version);
    EXPECT_LE(store->bytes(), 3);
  }
  store.reset();
  for (std::size_t index = 0; index < readers.size(); ++index)
    EXPECT_EQ(*readers[index]->data(), static_cast<std::byte>(index + 1));
}

TEST(WeightsSnapshots, AnAddressLeadsToNoOtherFile) {
  const SharedMemory memory(1);
  SharedMemory::Address address = memory.address();
  EXPECT_THROW(SharedMemory(address, 2), InvalidArgument);
  address.descriptor = 1;
  EXPECT_THROW(SharedMemory(address, 1), InvalidArgument);
}

}  // namespace
}  // namespace tensorway::weights
