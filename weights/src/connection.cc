#include "tensorway/weights/connection.h"

#include <algorithm>
#include <cstdlib>

#include "tensorway/network.h"
#include "tensorway/weights/chunk.h"

namespace tensorway::weights {
namespace {

/// Of a catalog or a selection, which take about 100 bytes for each shard or slice.
constexpr std::size_t kMaxBodyBytes = std::size_t{4} << 30;

}  // namespace

Buffer body_of(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return {owner->data(), owner->size(), owner};
}

Buffer allocate_body(Context& context, std::size_t size) {
  // The context's cache keeps freed blocks of each size apart, and deltas come in all sizes. So it gets only
  // chunks that are full, or nearly so.
  if (size <= kMaxChunkBytes && size > kMaxChunkBytes / 16 * 15) return context.allocate(size);
  const std::shared_ptr<void> memory(std::malloc(std::max<std::size_t>(size, 1)), std::free);
  if (!memory) throw Overloaded("out of memory for " + std::to_string(size) + " bytes of weights");
  return {memory.get(), size, memory};
}

std::string host_in(std::string_view url) {
  std::string host = Url::parse(url).host;
  if (host.empty())
    throw InvalidArgument("\"" + std::string(url) + "\" is not a URL like tcp://trainer0:29700");
  return host;
}

bool is_wildcard(std::string_view host) { return host == "0.0.0.0" || host == "::"; }

std::string own_address(const Config& config, std::string_view url) {
  return config.interface.empty() ? address_towards(host_in(url)) : interface_address(config.interface);
}

std::string own_host(const Config& config, std::string_view url) {
  return config.host_id + "/" + own_address(config, url);
}

void Connection::send_bytes(std::string_view metadata, const Buffer& body) {
  const SendOptions options{
      .wait_for_room = [](const Future<void>& /*room*/) { throw Overloaded("no room"); }};
  try {
    const Future<void> sent =
        pipe_.send(std::as_bytes(std::span(metadata)), std::span(&body, body.size > 0 ? 1 : 0), options)
            .result;
    if (sent.done() && sent.failure() && sent.failure()->kind() == ErrorKind::kOverloaded) pipe_.close();
  } catch (const Overloaded&) {
    pipe_.close();
  }
}

Future<Descriptor>& Connection::next() {
  if (!next_.valid()) next_ = pipe_.next();
  return next_;
}

void Connection::start_receives() {
  while (next().done() && !next_.failure()) {
    Descriptor descriptor = std::exchange(next_, {}).take();
    ++announced_;
    Message message = Message::parse(descriptor.metadata());
    const std::span<const BufferInfo> bodies = descriptor.buffers();
    if (bodies.size() > 1 ||
        (!bodies.empty() && (bodies[0].size > kMaxBodyBytes || !bodies[0].target.is_cpu())))
      throw InvalidMessage("a message about weights has more than one body, of up to 4 GiB, on the CPU");
    if (message.kind == Kind::kPong) continue;
    const std::span targets(&message.body, bodies.size());
    if (!bodies.empty()) message.body = allocate_body(context_, bodies[0].size);
    const Future<void> received = pipe_.receive(std::move(descriptor), targets).result;
    arrivals_.push_back({std::move(message), received});
  }
}

std::optional<Message> Connection::poll(Clock::duration patience) {
  const auto ends_in_time = [&](const auto& future) {
    return patience > Clock::duration::zero() ? future.wait_for(patience) : future.done();
  };
  for (start_receives(); arrivals_.empty(); start_receives()) {
    if (!ends_in_time(next_)) return std::nullopt;
    if (next_.failure()) next_.failure()->raise();
  }
  if (!ends_in_time(arrivals_.front().received)) return std::nullopt;
  arrivals_.front().received.get();
  Message message = std::move(arrivals_.front().message);
  arrivals_.pop_front();
  if (message.kind != Kind::kRefusal) return message;
  const auto refusal = message.as<Refusal>();
  Error(std::clamp(refusal.kind, ErrorKind::kPeerLost, ErrorKind::kInvalidArgument), refusal.reason).raise();
}

Message Connection::receive(const StopCheck& check) {
  for (;;) {
    if (std::optional<Message> message = poll(kCheckInterval)) return std::move(*message);
    check();
  }
}

void Connection::on_ready(std::function<void()> callback) {
  const auto call = [callback = std::move(callback)](const auto& /*future*/) { callback(); };
  arrivals_.empty() ? next().on_done(call) : arrivals_.front().received.on_done(call);
}

bool Connection::lost() { return next().done() && next_.failure(); }

}  // namespace tensorway::weights
