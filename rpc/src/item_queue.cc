#include "item_queue.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// Credit goes back once this share of either window has been read.
constexpr std::size_t kCreditsPerWindow = 4;
/// A stream may be on its way to another thread, so its last reader counts as its only one after this long.
constexpr std::chrono::seconds kReaderPatience{2};

}  // namespace

ItemStream::Next ItemStream::next() const { return queue_ ? queue_->next() : Next(); }

void ItemStream::stop_waiting() const {
  if (queue_) queue_->stop_waiting();
}

void ItemStream::close() const {
  if (queue_) queue_->close();
}

ItemQueue::ItemQueue(std::shared_ptr<Link> link, MessageId call, Timeout timeout)
    : link_(std::move(link)),
      call_(call),
      timeout_(timeout),
      reader_(Waiter::current(link_->agent())),
      last_read_(Clock::now()) {}

ItemStream::Next ItemQueue::next() {
  std::shared_ptr<Slot> slot;
  {
    const Engine::Lock lock(link_->engine());
    reader_ = Waiter::current(link_->agent());
    last_read_ = Clock::now();
    if (slots_.empty() && call_ended_) return {};
    if (slots_.empty() || !slots_.front()->arrived) return {.ready = begin_wait()};
    slot = pop();
  }
  if (slot->failure) slot->failure->raise();
  return {slot->incoming ? unpack(link_->agent(), *slot->incoming, slot->header) : std::move(*slot->message)};
}

std::shared_ptr<ItemQueue::Slot> ItemQueue::pop() {
  std::shared_ptr<Slot> slot = std::move(slots_.front());
  slots_.pop_front();
  ++owed_.items;
  owed_.bytes += slot->bytes;
  if (!call_ended_ && (owed_.items >= ItemStream::kWindowItems / kCreditsPerWindow ||
                       owed_.bytes >= ItemStream::kWindowBytes / kCreditsPerWindow)) {
    link_->send_control_in_metadata(kStreamCredit, bytes_of(std::exchange(owed_, {})), 0, call_);
  }
  return slot;
}

void ItemQueue::stop_waiting() {
  const Engine::Lock lock(link_->engine());
  end_wait();
}

void ItemQueue::close() {
  if (link_->engine().inherited()) return;
  const Engine::Lock lock(link_->engine());
  drop_items();
  if (!call_ended_) link_->give_up(call_, Cancelled("the stream was closed"));
  end_wait();
}

void ItemQueue::add(std::shared_ptr<Incoming> incoming, const Header& header,
                    std::shared_ptr<ReceivedReferences> received) {
  if (slots_.size() >= ItemStream::kWindowItems)
    throw InvalidMessage("it streams more than it has credit for");
  const std::shared_ptr<Slot>& slot = slots_.emplace_back(make_pooled<Slot>());
  slot->bytes = total_size(incoming->buffers);
  if (incoming->bulk_bytes == 0 && !received) {
    slot->header = header;
    slot->incoming = std::move(incoming);
    slot->arrived = true;
    if (slots_.size() == 1) end_wait();
    return;
  }
  auto on_item = [self = shared_from_this(), slot](Message* item, const Failure& failure) {
    if (item != nullptr) slot->message = std::move(*item);
    if (failure) slot->failure = self->link_->lost_response(*failure);
    slot->arrived = true;
    if (!self->slots_.empty() && self->slots_.front() == slot) self->end_wait();
  };
  receive_message(link_->agent(), link_->shared_pipe(), std::move(incoming), header,
                  with_references(std::move(received), std::move(on_item)));
}

void ItemQueue::on_call_ended() {
  call_ended_ = true;
  if (slots_.empty()) end_wait();
}

Future<void> ItemQueue::begin_wait() {
  if (ready_.pending()) return ready_.future();
  ready_ = Promise<void>(link_->engine());
  link_->begin_work(epoch_ = link_->agent().current_epoch());
  // Capturing `this` is safe: the call, or an item that is being received, keeps the queue until it ends the
  // wait.
  if (timeout_) deadline_ = link_->engine().start_timer(*timeout_, [this] { on_time_out(); });
  return ready_.future();
}

void ItemQueue::end_wait() {
  if (!ready_.pending()) return;
  link_->engine().cancel_timer(deadline_);
  ready_.succeed();
  link_->end_work(epoch_);
}

void ItemQueue::on_time_out() {
  link_->engine().dispose(shared_from_this());
  drop_items();
  if (link_->time_out(call_, *timeout_)) return;
  // The call has succeeded, but one of its items is missing.
  slots_.push_back(make_pooled<Slot>(
      Slot{.arrived = true, .failure = link_->timed_out(*timeout_, "has not finished sending an item")}));
  end_wait();
}

void ItemQueue::drop_items() {
  for (std::shared_ptr<Slot>& slot : std::exchange(slots_, {})) link_->engine().dispose(std::move(slot));
}

const Waiter* ItemQueue::stalled_reader() const {
  return !ready_.pending() && Clock::now() - last_read_ >= kReaderPatience ? &reader_ : nullptr;
}

}  // namespace tensorway::rpc::detail
