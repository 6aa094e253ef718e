#include "tensorway/pipe.h"

#include "pipe/pipe_impl.h"
#include "tensorway/detail/handle.h"

namespace tensorway {

using detail::alive;

Descriptor::Descriptor(std::shared_ptr<detail::PipeImpl> impl, std::shared_ptr<detail::Incoming> incoming)
    : impl_(std::move(impl)), incoming_(std::move(incoming)) {}

Descriptor::Descriptor(Descriptor&& other) noexcept = default;

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  Descriptor taken(std::move(other));
  std::swap(impl_, taken.impl_);
  std::swap(incoming_, taken.incoming_);
  return *this;
}

Descriptor::~Descriptor() {
  if (impl_ && !impl_->engine().inherited()) impl_->discard(incoming_);
}

std::span<const std::byte> Descriptor::metadata() const { return alive(incoming_).metadata; }
std::span<const BufferInfo> Descriptor::buffers() const { return alive(incoming_).buffers; }
Lane Descriptor::lane() const { return alive(incoming_).lane; }

Pipe::Pipe(std::shared_ptr<detail::PipeImpl> impl) : impl_(std::move(impl)) {}

Pipe::Pipe(Pipe&& other) noexcept = default;

Pipe& Pipe::operator=(Pipe&& other) noexcept {
  Pipe taken(std::move(other));
  std::swap(impl_, taken.impl_);
  return *this;
}

Pipe::~Pipe() {
  if (impl_ && !impl_->engine().inherited()) close();
}

Future<void> Pipe::connected() const {
  alive(impl_).engine().refuse_if_inherited();
  return impl_->connected();
}

Operation<void> Pipe::send(std::span<const std::byte> metadata, std::span<const Buffer> buffers,
                           const SendOptions& options) {
  return alive(impl_).send({metadata, buffers, options.lane}, options);
}

Future<Descriptor> Pipe::next(Timeout timeout) { return alive(impl_).next(timeout); }

Operation<void> Pipe::receive(Descriptor&& descriptor, std::span<const Buffer> targets, Timeout timeout) {
  return alive(impl_).receive(descriptor, targets, timeout);
}

void Pipe::stop_receiving(const Future<void>& result) { alive(impl_).stop_receiving(result); }

void Pipe::close() {
  if (!impl_) return;
  // Unlocking runs deleters, and one of them may own this very handle.
  const std::shared_ptr<detail::PipeImpl> impl = impl_;
  const Engine::Lock lock(impl->engine());
  impl->close_locked();
}

PipeInfo Pipe::info() const { return alive(impl_).info(); }

}  // namespace tensorway
