#pragma once

#include "tensorway/weights/connection.h"

namespace tensorway::weights {

using Peer = std::shared_ptr<Connection>;

/// Accepts pipes, answers pings, and hands other messages to its handlers. They run on the context's threads,
/// never in Python, and one at a time for each peer. Close the context before destroying the server or what
/// its handlers use.
class Server {
 public:
  struct Handlers {
    /// An `Error` that it throws goes to the peer as a `Refusal`, and ends the pipe.
    std::function<void(const Peer&, const Message&)> on_message;
    std::function<void(const Peer&)> on_closed{};
  };

  Server(Context& context, std::string_view url) : context_(context), listener_(context.listen(url)) {}

  [[nodiscard]] const std::string& url() const { return listener_.url(); }
  void start(Handlers handlers);

 private:
  void accept();
  void serve(const Peer& peer);

  Context& context_;
  Listener listener_;
  Handlers handlers_;
};

}  // namespace tensorway::weights
