#include "tensorway/error.h"

namespace tensorway {

void Error::raise() const {
  switch (kind_) {
    case ErrorKind::kTimedOut:
      throw TimedOut(what());
    case ErrorKind::kPeerLost:
      throw PeerLost(what());
    case ErrorKind::kOverloaded:
      throw Overloaded(what());
    case ErrorKind::kInvalidMessage:
      throw InvalidMessage(what());
    case ErrorKind::kClosed:
      throw Closed(what());
    case ErrorKind::kInvalidArgument:
      throw InvalidArgument(what());
    case ErrorKind::kCancelled:
      throw Cancelled(what());
    case ErrorKind::kRemote:
      break;
  }
  throw RemoteError(what());
}

}  // namespace tensorway
