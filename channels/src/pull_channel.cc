#include "pull_channel.h"

#include "tensorway/backend/process.h"

namespace tensorway::channels {
namespace {

// Values of a generation word. That of an offer in force has the top bit set.
constexpr std::uint64_t kClosed = 0;
constexpr std::uint64_t kRevoked = 1;
constexpr std::uint64_t kInForce = std::uint64_t{1} << 63U;

}  // namespace

void PullChannel::Generation::check(std::uint64_t seen) const {
  if (seen == kRevoked) revoked().raise();
  if (seen != value) throw Closed("the sender closed the pipe during the transfer");
}

PullChannel::PullChannel(ChannelHost& host)
    : host_(host),
      engine_(host.engine()),
      first_generation_(WireReader(random_nonce()).get<std::uint64_t>()) {}

void PullChannel::on_control(Bytes message) {
  WireReader reader(message);
  const auto word = reader.get<Word>();
  if (word == Word::kSetup) return on_setup(reader);
  const auto id = reader.get<TransferId>();
  if (word == Word::kOffer) return on_offer(id, reader);
  sends_.remove(sends_.at(id)->id(), word == Word::kDone
                                         ? Failure()
                                         : InvalidArgument("the receiver failed: " + reader.get_text()));
}

void PullChannel::abort(const Error& reason) {
  for (const auto& entry : sends_.entries()) take_back(entry.second, kClosed);
  sends_.abort(reason);
  receives_.abort(reason);
}

// The sender.

void PullChannel::send(TransferId id, Ranges source, Completion done) {
  const std::shared_ptr<Offer> offer = sends_.add(id, source, std::move(done));
  offer->generation = (first_generation_ + id) | kInForce;
  WireWriter message;
  message.put(Word::kOffer).put(id).put(Generation{&offer->generation, offer->generation});
  for (const Range& range : source) message.put(range.data).put(range.size);
  host_.send_control(message.bytes());
}

void PullChannel::revoke(TransferId id) {
  if (const std::shared_ptr<Offer> offer = sends_.find(id)) take_back(offer, kRevoked);
  sends_.end(id, revoked());
}

void PullChannel::take_back(const std::shared_ptr<Offer>& offer, std::uint64_t new_generation) {
  const std::uint64_t generation = offer->generation.exchange(new_generation);
  if (offer->live()) await_readers(offer, generation);
}

// The receiver.

void PullChannel::on_offer(TransferId id, WireReader& reader) {
  if (receives_.find(id)) throw InvalidMessage("it offers a transfer twice");
  const std::shared_ptr<Pull> pull = receives_.find_or_add(id);
  pull->generation = reader.get<Generation>();
  while (!reader.rest().empty())
    pull->offered.push_back({reader.get<std::byte*>(), reader.get<std::size_t>()});
}

void PullChannel::recv(TransferId id, Ranges target, Completion done) {
  // The sender may free its memory at the answer, so that too waits until no copy is under way.
  const auto pull = receives_.add(id, target, [this, id, done = std::move(done)](const Failure& outcome) {
    answer(id, outcome);
    done(outcome);
  });
  if (!std::ranges::equal(pull->offered, target, {}, &Range::size, &Range::size))
    return host_.fail(InvalidMessage("its offer does not match its descriptor"));
  pull->remote = Cursor(pull->offered);
  pull->local = Cursor(target);
  start(pull);
}

bool PullChannel::stop_receiving(TransferId id) {
  receives_.end(id, receive_stopped());
  return true;
}

void PullChannel::start(const std::shared_ptr<Pull>& pull) {
  const std::size_t threads =
      std::min(host_.config().copy_threads, pull->local.remaining() / kBytesPerThread);
  for (std::size_t helper = 1; helper < threads; ++helper) {
    engine_.post(Engine::Queue::kCopies, [self = shared_from_this(), pull] {
      while (self->copy_next(*pull)) {
      }
    });
  }
  post_step(pull);
}

// One copy to a step, so that the polling thread serves other transfers and small messages in between.
void PullChannel::post_step(std::shared_ptr<Pull> pull) {
  engine_.post_step([self = shared_from_this(), pull = std::move(pull)] {
    if (!self->copy_next(*pull)) return;
    const Engine::Lock lock(self->engine_);
    self->post_step(pull);
  });
}

PullChannel::Pieces PullChannel::Pull::claim(std::size_t most_bytes) {
  Pieces pieces;
  remote.take(most_bytes, IOV_MAX, pieces.remote);
  local.take(most_bytes, IOV_MAX, pieces.local);
  begin_copy();
  if (local.remaining() == 0) end(std::nullopt);
  return pieces;
}

bool PullChannel::copy_next(Pull& pull) {
  Pieces pieces;
  {
    const Engine::Lock lock(engine_);
    if (!pull.live()) return false;
    pieces = pull.claim(kStepBytes);
  }
  const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] { copy(pieces, pull.generation); });
  const Engine::Lock lock(engine_);
  pull.end_copy(failure);
  return pull.live();
}

void PullChannel::answer(TransferId id, const Failure& outcome) {
  if (receives_.aborted()) return;
  receives_.remove(id);
  // Before the completion, so that the user gets the pipe's error, which names the peer.
  if (outcome && outcome->kind() == ErrorKind::kPeerLost) return host_.fail(*outcome);
  // A receive that has timed out counts as discarded.
  const bool failed = outcome && outcome->kind() != ErrorKind::kTimedOut;
  WireWriter message;
  message.put(failed ? Word::kFailed : Word::kDone).put(id);
  if (failed) message.put_text(outcome->what());
  host_.send_control(message.bytes());
}

}  // namespace tensorway::channels
