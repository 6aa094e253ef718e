#include "pull_channel.h"

#include "tensorway/backend/process.h"

namespace tensorway::channels {
namespace {

// Every generation that stands has its top bit set.
constexpr std::uint64_t kClosed = 0;
constexpr std::uint64_t kRevoked = 1;

bool needs_a_device(const Range& range) { return !range.device.is_cpu() || !range.peer_device.is_cpu(); }

}  // namespace

void PullChannel::Generation::check(std::uint64_t seen) const {
  if (seen == kRevoked) revoked().raise();
  if (seen != value) throw Closed("the sender closed the pipe during the transfer");
}

PullChannel::PullChannel(ChannelHost& host)
    : host_(host),
      engine_(host.engine()),
      first_generation_(WireReader(random_nonce()).get<std::uint64_t>()) {}

void PullChannel::send_setup(Bytes message) {
  host_.send_control(WireWriter().put(Word::kSetup).append(message).bytes());
}

void PullChannel::send(TransferId id, Ranges source, Completion done) {
  Offer& offer = offers_[id];
  const Generation generation{&offer.generation, generation_of(id)};
  offer.generation = generation.value;
  offer.done = std::move(done);
  offer.by_device = needs_a_device(source.front());
  WireWriter message;
  message.put(Word::kOffer).put(id).put(generation);
  for (const Range& range : source) message.put(range.data).put(range.size);
  host_.send_control(message.bytes());
}

void PullChannel::revoke(TransferId id) {
  Offer& offer = offers_.at(id);
  offer.generation = kRevoked;
  shut_out_readers(false);
  take_back(id, offer, revoked());
}

void PullChannel::take_back(TransferId id, Offer& offer, const Error& reason) {
  Completion done = std::move(offer.done);
  if (!done) return;
  if (!offer.by_device) return done(reason);
  after_devices(generation_of(id), [done = std::move(done), reason] { done(reason); });
}

void PullChannel::on_control(Bytes message) {
  WireReader reader(message);
  const auto word = reader.get<Word>();
  if (word == Word::kSetup) return on_setup(reader);
  const auto id = reader.get<TransferId>();
  if (word == Word::kOffer) return on_offer(id, reader);

  const Failure outcome =
      word == Word::kDone ? Failure() : InvalidArgument("the receiver failed: " + reader.get_text());
  const auto sent = offers_.extract(id);
  if (sent.empty()) throw InvalidMessage("it answers a transfer that is not under way");
  if (sent.mapped().done) sent.mapped().done(outcome);
}

void PullChannel::on_offer(TransferId id, WireReader& reader) {
  auto transfer = detail::make_pooled<Pull>();
  transfer->id = id;
  transfer->generation = reader.get<Generation>();
  while (!reader.rest().empty())
    transfer->offered.push_back({reader.get<std::byte*>(), reader.get<std::size_t>()});
  if (!pulls_.emplace(id, std::move(transfer)).second) throw InvalidMessage("it offers a transfer twice");
}

void PullChannel::discard(TransferId id) {
  pulls_.erase(id);
  host_.send_control(WireWriter().put(Word::kDone).put(id).bytes());
}

void PullChannel::recv(TransferId id, Ranges target, Completion done) {
  const auto found = pulls_.find(id);
  const auto same_size = [](const Range& left, const Range& right) { return left.size == right.size; };
  if (found == pulls_.end() || !std::ranges::equal(found->second->offered, target, same_size)) {
    const InvalidMessage error("its offer does not match its descriptor");
    done(error);
    return host_.fail(error);
  }
  const std::shared_ptr<Pull> transfer = found->second;
  transfer->remote = Cursor(transfer->offered);
  transfer->local = Cursor(target);
  transfer->done = std::move(done);
  if (needs_a_device(target.front())) return step_by_device(transfer, target.front());

  const std::size_t threads =
      std::min(host_.config().copy_threads, transfer->local.remaining() / kBytesPerThread);
  for (std::size_t helper = 1; helper < threads; ++helper) {
    engine_.post(Engine::Queue::kCopies, [self = shared_from_this(), transfer] {
      while (self->copy_some(*transfer)) {
      }
    });
  }
  step(transfer);
}

bool PullChannel::stop_receiving(TransferId id) {
  const std::shared_ptr<Pull> transfer = pulls_.at(id);
  transfer->stopped = !transfer->failure;
  if (transfer->stopped) transfer->failure = receive_stopped();
  finish_if_over(*transfer);
  return true;
}

void PullChannel::step(std::shared_ptr<Pull> transfer) {
  // One piece per step, so that the poller sees to other transfers and small messages in between.
  engine_.post_step([self = shared_from_this(), transfer = std::move(transfer)] {
    if (!self->copy_some(*transfer)) return;
    const Engine::Lock lock(self->engine_);
    self->step(transfer);
  });
}

bool PullChannel::copy_some(Pull& transfer) {
  detail::Vector<iovec> remote;
  detail::Vector<iovec> local;
  {
    const Engine::Lock lock(engine_);
    if (transfer.failure || transfer.local.remaining() == 0) return false;
    transfer.remote.take(kStepBytes, IOV_MAX, remote);
    transfer.local.take(kStepBytes, IOV_MAX, local);
    ++transfer.copiers;
  }
  const Failure failure =
      attempt(ErrorKind::kInvalidArgument, [&] { pull(remote, local, transfer.generation); });
  const Engine::Lock lock(engine_);
  --transfer.copiers;
  if (!transfer.failure) transfer.failure = failure;
  finish_if_over(transfer);
  return !transfer.failure && transfer.local.remaining() > 0;
}

void PullChannel::step_by_device(const std::shared_ptr<Pull>& transfer, const Range& target) {
  // A copy to or from the CPU keeps its thread busy.
  const std::size_t most = target.device.is_cpu() || target.peer_device.is_cpu() ? kStepBytes : SIZE_MAX;
  detail::Vector<iovec> remote;
  detail::Vector<iovec> local;
  transfer->remote.take(most, IOV_MAX, remote);
  transfer->local.take(most, IOV_MAX, local);
  ++transfer->copiers;
  engine_.watch(pull_by_device(remote, local, target, transfer->generation),
                [self = shared_from_this(), transfer, target](const Failure& failure) {
                  --transfer->copiers;
                  if (!transfer->failure) transfer->failure = failure;
                  if (!transfer->failure && transfer->local.remaining() > 0)
                    return self->step_by_device(transfer, target);
                  self->finish_if_over(*transfer);
                });
}

void PullChannel::finish_if_over(Pull& transfer) {
  if (transfer.copiers > 0 || (!transfer.failure && transfer.local.remaining() > 0)) return;
  if (!aborted_) {
    // The pipe's end comes back here, with a reason that names the peer.
    if (transfer.failure && transfer.failure->kind() == ErrorKind::kPeerLost)
      return host_.fail(Error(*transfer.failure));
    WireWriter answer;
    const bool failed = transfer.failure && !transfer.stopped;
    answer.put(failed ? Word::kFailed : Word::kDone).put(transfer.id);
    if (failed) answer.put_text(transfer.failure->what());
    host_.send_control(answer.bytes());
  }
  pulls_.erase(transfer.id);
  if (const Completion done = std::move(transfer.done)) done(transfer.failure);
}

void PullChannel::abort(const Error& reason) {
  aborted_ = reason;
  for (auto& [id, offer] : offers_) offer.generation = kClosed;
  shut_out_readers(true);
  for (auto& [id, offer] : std::exchange(offers_, {})) take_back(id, offer, reason);
  for (const auto& [id, transfer] : std::exchange(pulls_, {})) {
    transfer->failure = reason;
    finish_if_over(*transfer);
  }
}

}  // namespace tensorway::channels
