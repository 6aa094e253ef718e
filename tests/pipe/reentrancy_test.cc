// The pipe acts on a channel's completions and failures only after the channel has returned.

#include <atomic>

#include "pipe/fixtures.h"
#include "tensorway/backend/offload.h"

namespace tensorway::test {
namespace {

/// How the channel is entered when it completes a send.
enum class Entry { kCallFromPipe, kTimer, kStep, kInnerTransfer };

struct Observed {
  std::atomic<int> reentries = 0;
  std::atomic<int> aborts = 0;
};

/// Completes a send without moving it, and fails in the same call.
class CompletesThenFails final : public Channel, public std::enable_shared_from_this<CompletesThenFails> {
 public:
  CompletesThenFails(ChannelHost& host, Entry entry, Observed& observed)
      : host_(host), entry_(entry), observed_(observed) {}

  void open() override {
    const Call call(*this);
    host_.opened(std::nullopt);
  }

  void send(TransferId /*id*/, Ranges source, Completion done) override {
    const Call call(*this);
    done_ = std::move(done);
    if (entry_ == Entry::kCallFromPipe) return finish();
    const auto later = [self = shared_from_this()](const Failure& /*failure*/ = {}) {
      const Call next(*self);
      self->finish();
    };
    if (entry_ == Entry::kTimer) host_.engine().start_timer({}, later);
    if (entry_ == Entry::kStep)
      run_step(
          host_.engine(), [] {}, later);
    // No channel of this pipe carries CPU memory, so this fails at once.
    if (entry_ == Entry::kInnerTransfer) host_.send_inner({}, source, later);
  }

  void abort(const Error& /*reason*/) override {
    const Call call(*this);
    ++observed_.aborts;
  }

  void revoke(TransferId /*id*/) override {}
  void recv(TransferId /*id*/, Ranges /*target*/, Completion /*done*/) override {}
  void discard(TransferId /*id*/) override {}
  void on_control(Bytes /*message*/) override {}

 private:
  struct Call {
    explicit Call(CompletesThenFails& entered) : channel(entered) {
      if (channel.depth_++ > 0) ++channel.observed_.reentries;
    }
    ~Call() { --channel.depth_; }
    CompletesThenFails& channel;
  };

  void finish() {
    done_(InvalidArgument("the transfer's own error"));
    host_.fail(PeerLost("the cable is cut"));
  }

  ChannelHost& host_;
  const Entry entry_;
  Observed& observed_;
  Completion done_;
  int depth_ = 0;
};

class CompletesThenFailsFactory final : public ChannelFactory {
 public:
  CompletesThenFailsFactory(Entry entry, Observed& observed) : entry_(entry), observed_(observed) {}

  [[nodiscard]] std::string_view name() const override { return "probe"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] bool carries(DeviceType /*source*/, DeviceType target) const override {
    return target == DeviceType::kCuda;
  }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<CompletesThenFails>(host, entry_, observed_);
  }

 private:
  const Entry entry_;
  Observed& observed_;
};

class Reentrancy : public testing::TestWithParam<Entry> {};

TEST_P(Reentrancy, CompletionAndFailureTakeEffectInOrderAfterTheChannelReturns) {
  Observed observed;
  Registry registry = builtin_registry();
  registry.add(std::make_shared<CompletesThenFailsFactory>(GetParam(), observed));
  Config config = make_config();
  config.channels = {"probe"};
  Context client(registry, config);
  Context server(registry, config);
  Listener listener = server.listen();
  Pipe sender = client.connect(listener.url());
  const Pipe receiver = await(listener.accept());

  const Payload payload({8});
  Buffer buffer = payload.buffers()[0];
  buffer.target = Device{DeviceType::kCuda};
  const Operation<void> sent = sender.send({}, {&buffer, 1});
  EXPECT_THAT(ending(sent.result), HasSubstr("the transfer's own error"));
  EXPECT_EQ(ending(sent.released), "ok");
  EXPECT_THAT(ending(sender.next()), AllOf(is("PeerLost"), HasSubstr("the cable is cut")));
  client.close();
  server.close();
  EXPECT_EQ(observed.aborts, 2);
  EXPECT_EQ(observed.reentries, 0);
}

INSTANTIATE_TEST_SUITE_P(Pipe, Reentrancy,
                         testing::Values(Entry::kCallFromPipe, Entry::kTimer, Entry::kStep,
                                         Entry::kInnerTransfer));

}  // namespace
}  // namespace tensorway::test
