#include "tensorway/channels.h"
#include "tensorway/tensorway.h"
#include "tensorway/transports.h"

namespace tensorway {

Registry builtin_registry() {
  Registry registry;
  const std::shared_ptr<const Transport> shm = transports::shm();
  registry.add(shm);
  registry.add(transports::tcp());
  registry.add(channels::local());
  registry.add(channels::cma(shm));
  registry.add(channels::shm(shm));
  registry.add(channels::basic());
  return registry;
}

}  // namespace tensorway
