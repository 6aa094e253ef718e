#include "link/frame_link.h"

#include <fmt/format.h>

#include <cstring>

#include "engine/reactor.h"
#include "tensorway/detail/engine_core.h"

namespace tensorway::detail {
namespace {

/// The largest block that the pool keeps.
constexpr std::size_t kDefaultBufferBytes = std::size_t{128} << 10;
/// Room in the output queue for replies, which `max_queued_bytes` does not hold back.
constexpr std::size_t kReplyAllowance = std::size_t{16} << 20;

constexpr std::size_t kMaxBatchedFrames = 32;
constexpr std::size_t kMaxBatchedBytes = std::size_t{16} << 10;

}  // namespace

FrameLink::FrameLink(Engine& engine, const Config& config, Handler& handler)
    : engine_(engine),
      handler_(handler),
      max_frame_bytes_(config.max_frame_bytes),
      max_unflushed_(4 * (config.max_queued_bytes + config.max_frame_bytes) + kReplyAllowance) {}

FrameLink::CoalescedWrite::~CoalescedWrite() {
  if (--link_.coalescing_ > 0) return;
  link_.flush();
  link_.update_wants();
}

void FrameLink::attach(std::unique_ptr<Connection> connection) {
  connection_ = std::move(connection);
  connection_->observe(*this);
  input_.resize(kDefaultBufferBytes);
  update_wants();
}

void FrameLink::close() {
  writable_ = false;
  set_pollable(false);
  if (!connection_) return;
  EngineCore::of(engine_).reactor().forget_reader(*this);
  connection_->close();
  engine_.dispose(std::move(connection_));
}

void FrameLink::send(FrameType type, std::uint16_t slot, Bytes body) {
  std::array pieces{iovec{}, piece_of(body)};
  send_pieces(type, slot, pieces);
}

void FrameLink::send_pieces(FrameType type, std::uint16_t slot, std::span<iovec> pieces) {
  FrameHeader header{0, type, slot};
  for (const iovec& piece : pieces.subspan(1)) header.size += piece.iov_len;
  pieces[0] = piece_of(bytes_of(header));
  queued_ += sizeof header + header.size;

  const bool batches = type == FrameType::kMessage && coalescing_ == 0 && connection_ && writable_ &&
                       (output_.empty() || batched_ > 0) && batched_ < kMaxBatchedFrames &&
                       output_.size() + header.size <= kMaxBatchedBytes &&
                       EngineCore::of(engine_).should_batch();
  if (output_.empty() && coalescing_ == 0 && !batches) write(pieces);
  if (pieces.empty() || !writable_) return;
  for (const iovec& piece : pieces) {
    const std::size_t size = output_.size();
    output_.resize(size + piece.iov_len);
    if (piece.iov_len > 0) std::memcpy(output_.data() + size, piece.iov_base, piece.iov_len);
  }
  if (batches) {
    ++batched_;
    return set_pollable(true);
  }
  if (coalescing_ > 0) return;
  if (batched_ > 0) flush();
  update_wants();
}

void FrameLink::set_pollable(bool pollable) {
  if (std::exchange(pollable_, pollable) == pollable) return;
  pollable ? add_pollable(engine_, *this) : remove_pollable(engine_, *this);
}

void FrameLink::end_batch() {
  if (!pollable_) return;
  set_pollable(false);
  on_ready({.write = true});
}

bool FrameLink::poll() {
  end_batch();
  return true;
}

void FrameLink::write(std::span<iovec>& pieces) {
  if (!connection_ || !writable_) return;
  writable_ = !attempt(ErrorKind::kPeerLost, [&] {
    const std::size_t written = connection_->write(pieces);
    flushed_ += written;
    consume(pieces, written);
  });
}

void FrameLink::flush() {
  batched_ = 0;
  if (output_.empty()) return;
  std::array rest{piece_of(Bytes(output_).subspan(output_begin_))};
  std::span<iovec> pieces = rest;
  const std::uint64_t before = flushed_;
  write(pieces);
  output_begin_ += flushed_ - before;
  if (output_begin_ < output_.size() / 2) return;
  output_.erase(output_.begin(), output_.begin() + static_cast<std::ptrdiff_t>(output_begin_));
  output_begin_ = 0;
  if (output_.empty() && output_.capacity() > 2 * kDefaultBufferBytes) output_ = Vector<std::byte>();
}

void FrameLink::update_wants() {
  if (connection_) connection_->want({.read = true, .write = writable_ && !output_.empty() && batched_ == 0});
}

void FrameLink::on_ready(Readiness ready) {
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    if (ready.write) {
      flush();
      update_wants();
      handler_.on_flushed();
    }
    if (ready.read && connection_) receive();
  });
  if (failure) handler_.on_broken(*failure);
}

bool FrameLink::try_read() {
  const std::uint64_t before = received_;
  on_ready({.read = true});
  return received_ != before || !connection_;
}

void FrameLink::receive() {
  EngineCore::of(engine_).reactor().note_reader(*this);
  // Checked here, because only replies to the peer can take the queue past `max_queued_bytes`.
  if (writable_ && queued_ - flushed_ > max_unflushed_) {
    throw InvalidMessage(fmt::format("it sends but does not read; {} bytes wait for it (max_queued_bytes)",
                                     queued_ - flushed_));
  }
  const std::size_t size = connection_->read(std::array{piece_of(Bytes(input_).subspan(filled_))});
  filled_ += size;
  received_ += size;
  std::size_t needed = kDefaultBufferBytes;
  while (connection_ && filled_ - consumed_ >= sizeof(FrameHeader)) {
    const Bytes rest = unconsumed();
    const auto header = WireReader(rest).get<FrameHeader>();
    if (header.size > max_frame_bytes_) {
      throw InvalidMessage(fmt::format("a frame of {} bytes is over the limit of {} (max_frame_bytes)",
                                       header.size, max_frame_bytes_));
    }
    const std::size_t whole = sizeof header + header.size;
    if (rest.size() < whole) {
      needed = std::max(needed, whole);
      break;
    }
    consumed_ += whole;
    handler_.on_frame(header, rest.subspan(sizeof header, header.size));
  }
  const Bytes rest = unconsumed();
  if (!rest.empty() && consumed_ > 0) std::memmove(input_.data(), rest.data(), rest.size());
  filled_ -= std::exchange(consumed_, 0);
  if (needed > input_.size()) input_.resize(needed);
}

Vector<std::byte> FrameLink::take_input(Bytes body) {
  if (2 * body.size() <= input_.capacity()) return {};
  const Bytes rest = unconsumed();
  Vector<std::byte> fresh(std::max(kDefaultBufferBytes, rest.size()));
  std::ranges::copy(rest, fresh.begin());
  filled_ -= std::exchange(consumed_, 0);
  return std::exchange(input_, std::move(fresh));
}

}  // namespace tensorway::detail
