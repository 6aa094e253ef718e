// One call between two agents. Both are in this process, but either could be anywhere.

#include <tensorway/rpc/agent.h>
#include <tensorway/tensorway.h>

#include <iostream>

using namespace tensorway;
using namespace std::chrono_literals;

int main() {
  constexpr rpc::MessageType kGreet = rpc::user_request(0);
  rpc::Agent client("client", builtin_registry());
  rpc::Agent server("server", builtin_registry());
  server.handle(kGreet, [](const rpc::Message& request, const rpc::WorkerInfo& caller) {
    return rpc::Message{rpc::user_response(0), request.payload + ", " + caller.name};
  });

  const std::vector<rpc::WorkerInfo> workers{{"client", 0, client.url()}, {"server", 1, server.url()}};
  client.start(workers);
  server.start(workers);

  const rpc::Message response = client.call(1, {kGreet, "hello"}, {.timeout = 10s}).result.get();
  std::cout << response.payload << "\n";
}
