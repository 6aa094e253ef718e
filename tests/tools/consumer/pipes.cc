#include <tensorway/tensorway.h>

#include <algorithm>
#include <array>

int main() {
  tensorway::Context context(tensorway::builtin_registry());
  tensorway::Listener listener = context.listen();
  tensorway::Pipe client = context.connect(listener.url());
  const std::array metadata{std::byte{4}, std::byte{2}};
  client.send(metadata);
  tensorway::Pipe server = listener.accept().get();
  const tensorway::Descriptor message = server.next().get();
  return std::ranges::equal(message.metadata(), metadata) ? 0 : 1;
}
