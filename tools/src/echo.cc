#include "echo.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>

#include "settings.h"
#include "tensorway/backend/wire.h"

namespace tensorway::tools {
namespace {

/// Allows for a link as slow as 1 MB/s.
Clock::duration timeout_for(const Context& context, std::size_t size) {
  return context.config().connect_timeout + std::chrono::microseconds(size);
}

// Limits the wait and not the operation, whose timer would be a part of what is measured.
template <typename T>
Future<T> await(Future<T> future, Clock::duration timeout) {
  if (!future.wait_for(timeout)) {
    throw TimedOut(
        fmt::format("the peer has not answered for {:.1f} s; if it is only slow, raise "
                    "TENSORWAY_CONNECT_TIMEOUT_S",
                    std::chrono::duration<double>(timeout).count()));
  }
  return future;
}

void echo_until_closed(Context& context, Pipe& pipe) {
  Buffer buffer = context.allocate(0);
  std::optional<Exposure> exposure;
  // Between two requests the peer may be filling a buffer whose size we cannot know yet.
  constexpr std::size_t kAssumedBytes = 64 << 20;
  for (;;) {
    Future<Descriptor> next = await(pipe.next(), timeout_for(context, std::max(buffer.size, kAssumedBytes)));
    if (next.failure() && next.failure()->kind() == ErrorKind::kClosed) return;
    Descriptor request = std::move(next).get();
    if (request.buffers().size() != 1) throw InvalidMessage("the peer is not `tensorway bench --connect`");
    if (const BufferInfo& wanted = request.buffers()[0];
        wanted.size != buffer.size || wanted.target != buffer.device) {
      check_fits_memory(wanted.size);
      buffer = allocate_on(wanted.target, context, wanted.size);
      exposure.reset();
    }
    if (!exposure && !request.metadata().empty()) exposure = context.expose({buffer});
    buffer.target = request.buffers()[0].source;
    const Clock::duration timeout = timeout_for(context, buffer.size);
    const Operation<void> received = pipe.receive(std::move(request), {&buffer, 1});
    await(received.result, timeout).get();
    const Operation<void> sent = pipe.send({}, {&buffer, 1});
    await(sent.result, timeout).get();
    await(received.released, timeout).get();
    await(sent.released, timeout).get();
  }
}

}  // namespace

void serve_echoes(Context& context, Pipe& pipe) {
  try {
    echo_until_closed(context, pipe);
  } catch (const Error& error) {
    const auto text = std::as_bytes(std::span(std::string_view(error.what())));
    pipe.send(text.first(std::min(text.size(), kMaxMetadataBytes)), {}, {.timeout = std::chrono::seconds(1)})
        .result.wait();
    throw;
  }
}

EchoClient::EchoClient(Context& context, Pipe& pipe, std::size_t size, Device device, Device peer_device,
                       bool exposed)
    : pipe_(pipe),
      timeout_(timeout_for(context, size)),
      source_(context, device, size),
      target_(context, device, size) {
  source_.buffer.target = peer_device;
  if (exposed) exposure_ = context.expose({source_.buffer});
}

Clock::duration EchoClient::timed_round() {
  if (!source_.buffer.device.is_cpu()) return echo();
  ++round_;
  const std::size_t count = std::min(sizeof round_, source_.buffer.size);
  const std::size_t tail = source_.buffer.size - count;
  const auto stamp = std::as_bytes(std::span(&round_, 1)).first(count);
  std::ranges::copy(stamp, source_.on_host.bytes().begin());
  std::ranges::copy(stamp, source_.on_host.bytes().subspan(tail).begin());
  const Clock::duration elapsed = echo();
  compare(0, count);
  compare(tail, count);
  return elapsed;
}

void EchoClient::checked_round() {
  // No word repeats within a buffer, so a misplaced piece shows as well as a stale one.
  constexpr std::uint64_t kOddStep = 0x9e3779b97f4a7c15;
  std::uint64_t word = ++round_;
  std::byte* const bytes = source_.on_host.bytes().data();
  std::size_t offset = 0;
  for (; offset + sizeof word <= source_.buffer.size; offset += sizeof word, word += kOddStep) {
    std::memcpy(bytes + offset, &word, sizeof word);
  }
  for (; offset < source_.buffer.size; ++offset) bytes[offset] = static_cast<std::byte>(++word);
  source_.upload();
  echo();
  target_.download();
  compare(0, source_.buffer.size);
}

Clock::duration EchoClient::echo() {
  const Clock::time_point start = Clock::now();
  const Operation<void> sent = pipe_.send(exposure_ ? bytes_of(round_) : Bytes(), {&source_.buffer, 1});
  await(sent.result, timeout_).get();
  Descriptor reply = await(pipe_.next(), timeout_).get();
  if (reply.buffers().empty()) {
    const std::span<const std::byte> text = reply.metadata();
    throw RemoteError("the peer failed: " + std::string(chars_of(text)));
  }
  const Operation<void> received = pipe_.receive(std::move(reply), {&target_.buffer, 1});
  await(received.result, timeout_).get();
  await(sent.released, timeout_).get();
  await(received.released, timeout_).get();
  return Clock::now() - start;
}

void EchoClient::compare(std::size_t offset, std::size_t count) const {
  const auto sent = source_.on_host.bytes().subspan(offset, count);
  const auto echoed = target_.on_host.bytes().subspan(offset, count);
  if (count == 0 || std::memcmp(sent.data(), echoed.data(), count) == 0) return;
  const auto difference = std::ranges::mismatch(sent, echoed).in1 - sent.begin();
  throw InvalidMessage(fmt::format("the echo of {} bytes differs from what was sent at byte {}",
                                   source_.buffer.size, offset + difference));
}

}  // namespace tensorway::tools
