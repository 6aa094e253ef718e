// The other process in the tests. It listens, prints its URL, and runs until stdin ends.
//
//   --conformance  serve the conformance suite; without it, send every message back
//   --dial=URL     also echo on a pipe to URL
//   --forbid-cma   have the kernel refuse to read other processes, as a container would
//   KEY=VALUE      a setting

#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <csignal>
#include <iostream>
#include <limits>
#include <thread>

#include "conformance/backends.h"
#include "conformance/seccomp.h"
#include "tensorway/conformance/suite.h"

namespace tensorway::test {
namespace {

Buffer allocate(Context& context, const BufferInfo& info) {
  DeviceDriver* driver = info.target.is_cpu() ? nullptr : &builtin_registry().driver(info.target.type);
  Buffer buffer = driver == nullptr
                      ? context.allocate(info.size)
                      : driver->allocate(info.target, info.size, driver->pool_stream(info.target));
  buffer.target = info.source;
  return buffer;
}

void echo(Context& context, Pipe pipe) {
  std::vector<std::byte> metadata;
  std::vector<Buffer> buffers;
  try {
    while (true) {
      Descriptor descriptor = pipe.next().get();
      metadata.assign(descriptor.metadata().begin(), descriptor.metadata().end());
      for (const BufferInfo& info : descriptor.buffers()) buffers.push_back(allocate(context, info));
      if (!pipe.receive(std::move(descriptor), buffers).result.failure()) pipe.send(metadata, buffers);
      buffers.clear();
    }
  } catch (const Closed&) {
  } catch (const PeerLost&) {
  }
}

void echo_all(Context& context, Listener& listener, const std::string& dial) {
  std::vector<std::jthread> threads;
  if (!dial.empty()) threads.emplace_back(echo, std::ref(context), context.connect(dial));
  for (auto accepted = listener.accept(); !accepted.failure(); accepted = listener.accept()) {
    threads.emplace_back(echo, std::ref(context), std::move(accepted.get()));
  }
}

void run(const Settings& arguments) {
  bool conformance = false;
  std::string dial;
  Settings settings;
  for (const std::string& argument : arguments) {
    if (argument == "--conformance") {
      conformance = true;
    } else if (argument.starts_with("--dial=")) {
      dial = argument.substr(argument.find('=') + 1);
    } else if (argument == "--forbid-cma") {
      filter_system_calls({SYS_process_vm_readv}, SECCOMP_RET_ERRNO | EPERM);
    } else {
      settings.push_back(argument);
    }
  }

  Context context(builtin_registry(), make_config(settings));
  Listener listener = context.listen();
  std::cout << listener.url() << std::endl;
  const std::jthread server([&] {
    conformance ? conformance::serve(context, listener, builtin_registry())
                : echo_all(context, listener, dial);
  });
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  context.close();
}

}  // namespace
}  // namespace tensorway::test

int main(int argc, char** argv) {
  // A frozen peer cannot see stdin end.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    tensorway::test::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
