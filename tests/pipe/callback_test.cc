// Where callbacks and deleters run, and what they may do there.

#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <thread>

#include "pipe/fixtures.h"

namespace tensorway::test {
namespace {

/// Runs `body` as a callback of `future`, and gives what it returns or throws.
template <typename T, typename Body>
auto after(const Future<T>& future, Body body) {
  std::packaged_task<decltype(body())()> task(std::move(body));
  auto answer = task.get_future();
  future.on_done([task = std::move(task)](const Future<T>&) mutable { task(); });
  return answer;
}

/// Unlike our own waits, this one moves no traffic.
template <typename T>
T collect(std::future<T> answer) {
  if (answer.wait_for(kPatience) != std::future_status::ready)
    throw std::runtime_error("a callback never ended");
  return answer.get();
}

TEST(Callback, NeverRunsOnTheUsersThreadWhileTheContextIsOpen) {
  Link link;
  const auto where = [] { return std::this_thread::get_id(); };
  for (int i = 0; i < 200; ++i) {
    const auto next = link.server.next();
    auto pending = after(next, where);
    link.client.send({});
    outcome(next);
    ASSERT_NE(collect(std::move(pending)), where());
    ASSERT_NE(collect(after(next, where)), where());
  }
  const auto last = link.server.next();
  auto failed_by_close = after(last, where);
  link.server_context.close();
  EXPECT_NE(collect(std::move(failed_by_close)), where());
  EXPECT_EQ(collect(after(last, where)), where());
}

TEST(Callback, OneStartsEvenIfAllThreadsAreHeldByOthersThatWaitForIt) {
  Link link;
  const Future<void> done = link.client.send({}).result;
  done.wait();
  std::promise<void> last;
  std::vector<std::future<void>> waiting(18);
  const std::shared_future<void> last_ran = last.get_future();
  for (auto& answer : waiting) answer = after(done, [last_ran] { last_ran.wait(); });
  collect(after(done, [&] { last.set_value(); }));
  for (auto& answer : waiting) collect(std::move(answer));
}

TEST(Callback, MaySendAndWait) {
  const Peer peer({});
  Context context = make_context();
  Pipe pipe = context.connect(peer.url());
  EXPECT_NO_THROW(collect(after(pipe.connected(), [&] {
    echo(pipe, 8);
    echo(pipe, kLarge);
  })));
}

TEST(Callback, ThatBlocksDoesNotStopTheTraffic) {
  Link link;
  std::promise<void> entered;
  std::promise<void> leave;
  auto blocked = after(link.server.connected(), [&] {
    entered.set_value();
    collect(leave.get_future());
  });
  collect(entered.get_future());
  // Nobody waits at the server, so only its own threads can take this in.
  const Payload payload({kLarge});
  const Payload target({kLarge});
  const auto sent = link.client.send({}, payload.buffers());
  link.server.receive(await(link.server.next()), target.buffers());
  EXPECT_EQ(ending(sent.result), "ok");
  leave.set_value();
  collect(std::move(blocked));
}

TEST(Callback, ThatThrowsIsLoggedAndHarmsNothing) {
  testing::internal::CaptureStderr();
  {
    Link link;
    link.client.connected().on_done([](const auto&) { throw std::logic_error("a slip"); });
    EXPECT_TRUE(collect(after(link.client.connected(), [] { return true; })));
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("a slip"));
}

TEST(Callback, GetsOverloadedInsteadOfWaitingForRoom) {
  Link link({"max_queued_messages=1"});
  link.client.send(bytes_of("first"));
  const auto refused =
      collect(after(link.client.connected(), [&] { return link.client.send(bytes_of("refused")); }));
  EXPECT_THAT(ending(refused.result), AllOf(is("Overloaded"), HasSubstr("max_queued")));
  EXPECT_EQ(ending(refused.released), "ok");
  EXPECT_EQ(text_of(await(link.server.next())), "first");
  link.client.send(bytes_of("second"));
  EXPECT_EQ(text_of(await(link.server.next())), "second");
}

TEST(Callback, MayDestroyItsPipeAndContext) {
  const Peer peer({});
  auto context = std::make_unique<Context>(make_context());
  auto pipe = std::make_unique<Pipe>(context->connect(peer.url()));
  const auto connected = pipe->connected();
  const auto pending = pipe->next();
  collect(after(connected, [&] {
    context.reset();
    pipe.reset();
  }));
  EXPECT_THAT(ending(pending), is("Closed"));
}

TEST(Deleter, MayCallBackIntoThePipe) {
  for (const std::size_t size : {std::size_t{8}, kLarge}) {
    Link link;
    std::vector<std::byte> source(size);
    std::vector<std::byte> target(size);
    const auto announcing = [size](std::vector<std::byte>& memory, Pipe& pipe) {
      const std::shared_ptr<void> owner(memory.data(), [&pipe](void*) { pipe.send(bytes_of("freed")); });
      return std::vector{Buffer{memory.data(), size, owner}};
    };
    link.client.send({}, announcing(source, link.client));
    link.server.receive(await(link.server.next()), announcing(target, link.server));
    EXPECT_EQ(text_of(await(link.server.next())), "freed");
    EXPECT_EQ(text_of(await(link.client.next())), "freed");
  }
}

TEST(Teardown, WorksInAnyOrder) {
  std::array order{0, 1, 2, 3, 4};
  const Payload payload({200'000});
  do {
    std::optional context = make_context();
    std::optional listener = context->listen();
    std::optional client = context->connect(listener->url());
    std::optional server = await(listener->accept());
    const auto sent = client->send({}, payload.buffers());
    std::optional descriptor = await(server->next());
    const std::array<std::function<void()>, 5> steps{[&] { context.reset(); }, [&] { listener.reset(); },
                                                     [&] { client.reset(); }, [&] { server.reset(); },
                                                     [&] { descriptor.reset(); }};
    for (const int step : order) steps.at(step)();
    ASSERT_TRUE(sent.result.done() && sent.released.done()) << testing::PrintToString(order);
  } while (std::next_permutation(order.begin(), order.end()));
}

}  // namespace
}  // namespace tensorway::test
