#include "pipe/fixtures.h"

#include <array>

namespace tensorway::test {

std::string text_of(const Descriptor& descriptor) {
  return {reinterpret_cast<const char*>(descriptor.metadata().data()), descriptor.metadata().size()};
}

std::string describe(const Failure& failure) {
  static constexpr std::array kKinds{"TimedOut", "PeerLost",        "Overloaded", "InvalidMessage",
                                     "Closed",   "InvalidArgument", "RemoteError"};
  if (!failure) return "ok";
  return std::string(kKinds.at(static_cast<std::size_t>(failure->kind()) - 1)) + ": " + failure->what();
}

Link::Link(const Settings& dialling, const Settings& listening)
    : client_context(make_context(dialling)),
      server_context(make_context(listening)),
      listener(server_context.listen()),
      client(client_context.connect(listener.url())),
      server(await(listener.accept())) {
  await(client.connected());
}

void cross(Pipe& from, Pipe& to, std::size_t size) {
  const Payload source({size});
  const Payload target({size}, 1);
  source.fill(size);
  const auto sent = from.send({}, source.buffers());
  await(to.receive(await(to.next()), target.buffers()).result);
  await(sent.result);
  if (const std::string found = target.differences(size); !found.empty()) throw std::runtime_error(found);
}

ChannelUse use_of(const Pipe& pipe, std::string_view channel) {
  for (const ChannelUse& use : pipe.info().channels) {
    if (use.name == channel) return use;
  }
  throw std::runtime_error("the pipe has no channel " + std::string(channel));
}

}  // namespace tensorway::test
