// Sends one buffer through a pipe. Both ends are in this process, but either could be anywhere.

#include <tensorway/tensorway.h>

#include <cstring>
#include <iostream>
#include <vector>

using namespace tensorway;

int main() {
  Context context(builtin_registry());
  Listener listener = context.listen();
  Pipe client = context.connect(listener.url());
  Pipe server = listener.accept().get();

  auto weights = std::make_shared<std::vector<float>>(1 << 20, 0.5F);
  const Buffer source{weights->data(), weights->size() * sizeof(float), weights};
  const Operation<void> sent = client.send(std::as_bytes(std::span("layer 1")), {&source, 1});

  Descriptor descriptor = server.next().get();
  const Buffer target = context.allocate(descriptor.buffers()[0].size);
  server.receive(std::move(descriptor), {&target, 1}).result.get();
  sent.released.wait();  // From here on, `weights` may be written again.

  const bool equal = std::memcmp(source.data, target.data, source.size) == 0;
  std::cout << target.size << " bytes arrived " << (equal ? "intact" : "damaged") << "\n";
  return equal ? 0 : 1;
}
