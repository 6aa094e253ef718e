#include "tensorway/pipe.h"

#include "pipe/inbox.h"
#include "tensorway/detail/handle.h"

namespace tensorway {

using detail::alive;

Descriptor::Descriptor(std::shared_ptr<detail::Inbox> inbox, std::shared_ptr<detail::Incoming> incoming)
    : inbox_(std::move(inbox)), incoming_(std::move(incoming)) {}

Descriptor::Descriptor(Descriptor&& other) noexcept = default;

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  Descriptor taken(std::move(other));
  std::swap(inbox_, taken.inbox_);
  std::swap(incoming_, taken.incoming_);
  return *this;
}

Descriptor::~Descriptor() {
  if (inbox_ && !inbox_->engine().inherited()) inbox_->discard(incoming_);
}

std::span<const std::byte> Descriptor::metadata() const { return alive(incoming_).metadata; }
std::span<const BufferInfo> Descriptor::buffers() const { return alive(incoming_).buffers; }
Lane Descriptor::lane() const { return alive(incoming_).lane; }

Pipe::Pipe(std::shared_ptr<detail::Inbox> inbox) : inbox_(std::move(inbox)) {}

Pipe::Pipe(Pipe&& other) noexcept = default;

Pipe& Pipe::operator=(Pipe&& other) noexcept {
  Pipe taken(std::move(other));
  std::swap(inbox_, taken.inbox_);
  return *this;
}

Pipe::~Pipe() {
  if (inbox_ && !inbox_->engine().inherited()) close();
}

Future<void> Pipe::connected() const {
  alive(inbox_).engine().refuse_if_inherited();
  return inbox_->connected();
}

Operation<void> Pipe::send(std::span<const std::byte> metadata, std::span<const Buffer> buffers,
                           const SendOptions& options) {
  return alive(inbox_).send({metadata, buffers, options.lane}, options);
}

Future<Descriptor> Pipe::next(Timeout timeout) { return alive(inbox_).next(timeout); }

Operation<void> Pipe::receive(Descriptor&& descriptor, std::span<const Buffer> targets, Timeout timeout) {
  return alive(inbox_).receive(descriptor, targets, timeout);
}

void Pipe::stop_receiving(const Future<void>& result) { alive(inbox_).stop_receiving(result); }

void Pipe::close() {
  if (!inbox_) return;
  // Unlocking runs deleters, and one of them may own this very handle.
  const std::shared_ptr<detail::Inbox> inbox = inbox_;
  const Engine::Lock lock(inbox->engine());
  inbox->close_locked();
}

PipeInfo Pipe::info() const { return alive(inbox_).info(); }

}  // namespace tensorway
