// Worker "w1" of process_test.cc: rpc_worker URL_OF_W0 TRANSPORT. It introduces itself to w0 and serves until
// they join. With a further NAME and URL, it joins w0's open group instead, and serves until it is killed.

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "rpc/group.h"

int main(int argc, char** argv) {
  using namespace tensorway;
  using namespace tensorway::rpc;
  if ((argc != 3 && argc != 5) || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return 2;
  Config config = Config::load();
  config.transports = {argv[2]};
  if (argc == 5) {
    Agent member(argv[3], builtin_registry(), config, {.url = argv[4]});
    member.start_open(1);
    member.introduce({argv[1]});
    for (;;) pause();
  }
  Agent agent("w1", builtin_registry(), config);
  agent.handle(test::kEcho, test::echo);
  agent.handle(test::kAsk, [](const Message&, const WorkerInfo&) {
    raise(SIGKILL);
    return Message{};
  });
  agent.start({{"w0", 0, argv[1]}, {"w1", 1, agent.url()}});
  agent.post(0, {test::kNote});
  agent.join();
}
