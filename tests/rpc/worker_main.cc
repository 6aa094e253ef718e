// Worker "w1" of process_test.cc: rpc_worker URL_OF_W0 TRANSPORT. It introduces itself to w0 and serves until
// they join.

#include <sys/prctl.h>

#include <csignal>

#include "rpc/group.h"

int main(int argc, char** argv) {
  using namespace tensorway;
  using namespace tensorway::rpc;
  if (argc != 3 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return 2;
  Config config = Config::load();
  config.transports = {argv[2]};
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
