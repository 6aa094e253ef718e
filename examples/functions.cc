// Operators, TorchScript and C++ functions on another worker, with no Python in the process.
//
// With a URL, such as tcp://127.0.0.1:29600, it is only the server, until its input ends. Python joins it by
// init_rpc("client", rank=1, rpc_backend_options=BackendOptions(init_method="worker+tcp://127.0.0.1:29600")).

#include <ATen/ops/arange.h>
#include <tensorway/tensorway.h>
#include <tensorway/torch/worker.h>
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/jit.h>

#include <iostream>

using namespace tensorway;

int main(int argc, char** argv) {
  rpc::Agent server_agent("server", builtin_registry(), Config::load(), {.url = argc > 1 ? argv[1] : ""});
  rpc::Worker server(server_agent);
  server.define_script(torch::jit::compile("def cube(x):\n  return x * x * x\n"));
  // Takes a worker, the name of a function there, and its argument.
  server.define("relay", [&](const std::vector<c10::IValue>& arguments) {
    const rpc::WorkerId to = server_agent.worker(arguments.at(0).toStringRef()).id;
    return server.rpc_sync(to, arguments.at(1).toStringRef(), {arguments.at(2)});
  });
  server_agent.start_open(0);
  if (argc > 1) {
    std::cout << server_agent.url() << std::endl;
    std::cin.ignore(std::numeric_limits<std::streamsize>::max());
    server_agent.join();
    return 0;
  }

  rpc::Agent client_agent("client", builtin_registry());
  rpc::Worker client(client_agent);
  client_agent.start_open(1);
  client_agent.introduce({server_agent.url()});

  const rpc::RRef cubes = client.remote(0, "cube", {at::arange(4)});
  const c10::IValue total = client.rpc_sync(0, "relay", {"client", "aten::sum", cubes});
  std::cout << "0 + 1 + 8 + 27 = " << total.toTensor().item<int>() << "\n";
  // No handler may run once `server` has gone.
  server_agent.shutdown();
}
