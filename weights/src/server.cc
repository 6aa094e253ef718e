#include "tensorway/weights/server.h"

namespace tensorway::weights {

void Server::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  accept();
}

void Server::accept() {
  listener_.accept().on_done([this](const Future<Pipe>& accepted) {
    if (accepted.failure()) return;
    accept();
    serve(std::make_shared<Connection>(context_, accepted.take()));
  });
}

void Server::serve(const Peer& peer) {
  constexpr std::size_t kMaxReasonBytes = 4096;
  try {
    while (const std::optional<Message> message = peer->poll({}))
      message->kind == Kind::kPing ? peer->send(Pong{}) : handlers_.on_message(peer, *message);
    return peer->on_ready([this, peer] { serve(peer); });
  } catch (const Error& error) {
    peer->send(Refusal{error.kind(), std::string(error.what()).substr(0, kMaxReasonBytes)});
  } catch (const std::bad_alloc&) {
    peer->send(Refusal{ErrorKind::kOverloaded, "the source of the weights is out of memory"});
  }
  peer->pipe().close();
  if (handlers_.on_closed) handlers_.on_closed(peer);
}

}  // namespace tensorway::weights
