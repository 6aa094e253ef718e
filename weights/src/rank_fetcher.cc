#include "tensorway/weights/rank_fetcher.h"

#include <algorithm>
#include <set>

namespace tensorway::weights {
namespace {

Cancelled version_gone(Version version) {
  return Cancelled("version " + std::to_string(version) + " was replaced before all of it had arrived");
}

}  // namespace

void RankFetcher::request(Version version) {
  version_ = version;
  if (!connection_ || connection_->lost()) {
    connection_.emplace(context_, rank_.url);
    selected_ = false;
  }
  connection_->send(Acquire{rank_.id, version});
  leased_ = busy_ = true;
}

void RankFetcher::acquire(const StopCheck& check, std::string& warning) {
  const Message answer = connection_->receive(check);
  busy_ = false;
  if (answer.kind == Kind::kGone) throw version_gone(version_);
  const auto lease = answer.as<Acquired>();
  if (!may_share_memory()) return;
  try {
    pin(lease);
  } catch (const InvalidArgument& error) {
    warning = "rank " + std::to_string(index_) +
              " of the trainer is on this host, but its weights go through a " +
              "pipe, which is slower: " + error.what();
    return;
  }
  connection_->send(Release{});
  leased_ = false;
}

bool RankFetcher::may_share_memory() {
  return connection_->pipe().info().transport == "shm" &&
         std::ranges::count(context_.config().channels, "shm") > 0;
}

void RankFetcher::pin(const Acquired& lease) {
  const std::uint64_t id = lease.memory.id;
  if (!mapped_.contains(id))
    mapped_.emplace(id, std::make_shared<SharedMemory>(lease.memory, rank_.snapshot_bytes));
  if (!mapped_[id]->try_pin(version_)) throw version_gone(version_);
  next_pinned_ = mapped_[id];
}

void RankFetcher::replace_pin() {
  unpin();
  pinned_ = std::exchange(next_pinned_, nullptr);
}

void RankFetcher::fetch(Select self, std::size_t window, const StopCheck& check) {
  window_ = window;
  busy_ = true;
  self.relay.store = store_.id(index_);
  if (!std::exchange(selected_, true)) connection_->send(self, body_of(encode(store_.selection(index_))));
  // Before the rank learns of it, and sends others here.
  store_.expect(index_, version_);
  for (;;) {
    connection_->send(Locate{base_});
    const auto source = receive_from_rank(check).as<Source>();
    if (source.url.empty()) {
      fetch_missing(
          *connection_, 0, [&] { return receive_from_rank(check); }, check);
      break;
    }
    // The rank has yet to forget this subscriber's last connection. Asking again rules that one out.
    if (source.url == self.relay.url) continue;
    try {
      fetch_from_relay(source, check);
      break;
    } catch (const Error&) {
      // Whatever is wrong with a relay, the rank has another source.
      relay_.reset();
      check();
      ++traffic_.retries;
    }
  }
  base_ = version_;
  connection_->send(Release{});
  leased_ = false;
}

void RankFetcher::fetch_from_relay(const Source& source, const StopCheck& check) {
  if (!relay_ || relay_url_ != source.url || relay_->lost())
    relay_.emplace(context_, relay_url_ = source.url);
  const auto receive = [&] {
    Message message = receive_from_relay(check);
    traffic_.bytes_from_relays += static_cast<std::int64_t>(message.body.size);
    return message;
  };
  fetch_missing(*relay_, source.store, receive, check);
}

void RankFetcher::fetch_missing(Connection& source, std::uint64_t store,
                                const std::function<Message()>& receive, const StopCheck& check) {
  std::set<std::uint32_t> requested;
  const auto request = [&](std::uint32_t chunk) {
    const Version held = store_.version_of(index_, chunk);
    if (held == version_) return;
    source.send(Fetch{store, index_, chunk, version_, held});
    requested.insert(chunk);
  };
  for (std::uint32_t next = 0;;) {
    while (next < chunk_count() && requested.size() < window_) request(next++);
    if (requested.empty()) return;
    Message message = receive();
    check();
    const auto payload = message.as<Payload>();
    if (requested.erase(payload.chunk) == 0)
      throw InvalidMessage("a source sends a chunk that was not asked for");
    if (!store_.accept(index_, payload, std::move(message.body))) request(payload.chunk);
  }
}

Message RankFetcher::receive_from_rank(const StopCheck& check) {
  Message message = connection_->receive(check);
  if (message.kind == Kind::kGone) throw version_gone(version_);
  return message;
}

Message RankFetcher::receive_from_relay(const StopCheck& check) {
  // A relay that waits for its own source answers pings, so only the one next to a frozen relay moves.
  // Silence is counted in polls, not by the clock, so that this process's own pauses are not held against it.
  const std::int64_t patience =
      std::max<std::int64_t>(context_.config().peer_timeout / 10 / kCheckInterval, 5);
  std::uint64_t announced = relay_->announced();
  for (std::int64_t silent_polls = 0; silent_polls < patience; ++silent_polls) {
    if (std::optional<Message> message = relay_->poll(kCheckInterval)) {
      if (message->kind == Kind::kGone) throw version_gone(version_);
      return std::move(*message);
    }
    check();
    if (std::exchange(announced, relay_->announced()) != relay_->announced()) silent_polls = 0;
    if (silent_polls == patience / 5) relay_->send(Ping{});
  }
  throw PeerLost("the relay at " + relay_url_ + " does not answer");
}

void RankFetcher::commit(std::uint32_t chunk, std::span<const Array> targets) const {
  if (!pinned_) return store_.commit(index_, chunk);
  const Chunk& planned = store_.selection(index_)[chunk];
  copy_to_arrays(planned, Form::kSnapshot, pinned_->data(), targets, context_.registry());
  traffic_.bytes_from_shared_memory += static_cast<std::int64_t>(planned.packed_bytes());
}

void RankFetcher::unpin() {
  if (pinned_) std::exchange(pinned_, nullptr)->unpin();
  std::erase_if(mapped_, [](const auto& entry) { return entry.second->discarded(); });
}

void RankFetcher::abandon() {
  if (next_pinned_) std::exchange(next_pinned_, nullptr)->unpin();
  if (!std::exchange(leased_, false)) return;
  if (!busy_) return connection_->send(Release{});
  store_.abandon(index_);
  connection_.reset();
  relay_.reset();
}

}  // namespace tensorway::weights
