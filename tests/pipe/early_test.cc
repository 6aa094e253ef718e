// What leaves early or late to save time: payloads before they are asked for, and messages in a burst.

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

#include "pipe/fixtures.h"

namespace tensorway::test {
namespace {

class Early : public testing::TestWithParam<const char*> {
 protected:
  Settings settings_ = Backends{GetParam(), "basic"}.settings();
};

TEST_P(Early, PayloadsArriveWhateverTheOrderOfReceivesAndDiscards) {
  Link link(settings_);
  std::mt19937 random(1);
  for (int round = 0; round < 12; ++round) {
    // Together they are sometimes under the window, and sometimes over.
    std::vector<std::size_t> sizes(2 + random() % 5);
    std::deque<Payload> sources;
    std::vector<Operation<void>> sent;
    std::vector<Descriptor> descriptors;
    for (std::size_t& size : sizes) {
      size = kMaxInlineBytes + 1 + random() % (std::size_t{1} << (16 + random() % 7));
      sources.emplace_back(std::vector{size}).fill(size);
      sent.push_back(link.client.send({}, sources.back().buffers()));
      descriptors.push_back(await(link.server.next()));
    }
    std::vector<std::size_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    for (const std::size_t index : order) {
      if (Descriptor descriptor = std::move(descriptors[index]); random() % 3 != 0) {
        const Payload target({sizes[index]});
        ASSERT_EQ(ending(link.server.receive(std::move(descriptor), target.buffers()).result), "ok");
        ASSERT_EQ(target.differences(sizes[index]), "");
      }
      ASSERT_EQ(ending(sent[index].result), "ok");
      ASSERT_EQ(ending(sent[index].released), "ok");
      sources[index].scribble();
    }
  }
}

TEST_P(Early, APayloadLeavesBeforeItIsAskedForAndAfterAnyNumberOfDiscards) {
  Link link(settings_);
  const Payload discarded({kLarge});
  for (int i = 0; i < 3; ++i) {
    const auto sent = link.client.send({}, discarded.buffers());
    await(link.server.next());
    await(sent.result);
  }
  const Payload source({2 * kMaxInlineBytes});
  const Payload target({2 * kMaxInlineBytes});
  source.fill(1);
  // It empties the connection of what was discarded.
  cross(link.client, link.server, kLarge);
  const auto sent = link.client.send({}, source.buffers());
  Descriptor descriptor = await(link.server.next());
  // This one is behind it, so the first has been read by the end.
  cross(link.client, link.server, 2 * kMaxInlineBytes);
  source.scribble();
  await(link.server.receive(std::move(descriptor), target.buffers()).result);
  EXPECT_EQ(target.differences(1), "");
  EXPECT_EQ(ending(sent.released), "ok");
}

// The receiver is still draining the discarded bytes when the sender's connection for them ends.
TEST_P(Early, TheLastMessageSurvivesACloseRightAfterADiscard) {
  const Payload discarded({kLarge});
  for (int round = 0; round < 10; ++round) {
    Link link(settings_);
    const auto sent = link.client.send({}, discarded.buffers());
    await(link.server.next());
    await(sent.result);
    await(link.client.send({}).result);
    link.client.close();
    EXPECT_EQ(ending(link.server.next()), "ok");
  }
}

TEST_P(Early, ABufferedPayloadSurvivesACloseRightAfterItsSendHasSucceeded) {
  const Payload source({3 << 20});
  const Payload target({3 << 20});
  for (int round = 0; round < 10; ++round) {
    Link link(settings_);
    source.fill(round);
    const auto sent = link.client.send({}, source.buffers());
    sent.result.on_done([&](const Future<void>& /*sent*/) { link.client.close(); });
    Descriptor descriptor = await(link.server.next());
    // This one is behind it, so the first has been buffered by the end.
    cross(link.client, link.server, 2 * kMaxInlineBytes);
    ASSERT_EQ(ending(link.server.receive(std::move(descriptor), target.buffers()).result), "ok");
    EXPECT_EQ(target.differences(round), "");
    EXPECT_THAT(ending(link.server.next()), is("Closed"));
    link.client_context.close();
  }
}

TEST_P(Early, AReceiverThatAsksForNothingIsNotGivenUp) {
  settings_.emplace_back("peer_timeout_s=1");
  Link link(settings_);
  const Payload payload({kLarge});
  EXPECT_THAT(ending(link.client.send({}, payload.buffers(), {.timeout = 2500ms}).result), is("TimedOut"));
  await(link.server.next());
  cross(link.client, link.server, kLarge);
}

// A frame of over 64 KiB keeps the buffer that it was read into, while a smaller one is copied out of it.
TEST_P(Early, QueuedFramesKeepTheirBytesWhateverTheirSizes) {
  Link link(settings_);
  await(link.client.connected());
  std::mt19937 random(2);
  std::vector<std::size_t> sizes(60);
  for (std::size_t& size : sizes) {
    size = 1 + random() % (random() % 3 == 0 ? 512 : kMaxInlineBytes);
    const Payload source({size});
    source.fill(size);
    link.client.send({}, source.buffers());
  }
  std::vector<Descriptor> descriptors;
  while (descriptors.size() < sizes.size()) descriptors.push_back(await(link.server.next()));
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Payload target({sizes[i]});
    ASSERT_EQ(ending(link.server.receive(std::move(descriptors[i]), target.buffers()).result), "ok");
    ASSERT_EQ(target.differences(sizes[i]), "");
  }
}

TEST_P(Early, ABurstArrivesInOrderThoughItsSenderNeverWaits) {
  Link link(settings_);
  for (const bool closes : {false, true}) {
    // Traffic has a thread of the sender's context poll, as a batch needs.
    link.server.send({});
    std::vector<Future<void>> results;
    results.reserve(500);
    for (int i = 0; i < 500; ++i) results.push_back(link.client.send(bytes_of(std::to_string(i))).result);
    if (closes) link.client.close();
    for (int i = 0; i < 500; ++i) ASSERT_EQ(text_of(await(link.server.next())), std::to_string(i));
    for (const Future<void>& result : results) ASSERT_EQ(ending(result), "ok");
  }
}

INSTANTIATE_TEST_SUITE_P(Pipe, Early, testing::Values("tcp", "shm"),
                         [](const auto& named) { return std::string(named.param); });

}  // namespace
}  // namespace tensorway::test
