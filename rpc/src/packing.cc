#include "packing.h"

#include <fmt/format.h>

#include <cstring>

namespace tensorway::rpc::detail {

Packed::Packed(Message message, Lane lane, Traffic traffic)
    : header{.id = message.id, .type = message.type}, lane_(lane), traffic_(traffic) {
  buffers_.reserve(1 + message.tensors.size());
  auto payload = make_pooled<std::string>(std::move(message.payload));
  buffers_.push_back({payload->data(), payload->size(), payload});
  for (Buffer& tensor : message.tensors) buffers_.push_back(std::move(tensor));
  envelope().check();
}

Header header_of(const Incoming& incoming) {
  if (incoming.metadata.size() < sizeof(Header) || incoming.buffers.empty() ||
      !incoming.buffers[0].target.is_cpu()) {
    throw InvalidMessage("it sends messages that are not an agent's");
  }
  const auto header = WireReader(incoming.metadata).get<Header>();
  if (header.error < ErrorKind::kTimedOut || header.error > ErrorKind::kRemote) {
    throw InvalidMessage("a message has a malformed header");
  }
  return header;
}

Message unpack(ContextCore& context, const Incoming& incoming, const Header& header) try {
  Message message{.type = header.type, .id = header.id};
  const std::size_t payload_size = incoming.buffers[0].size;
  if (const std::byte* payload = incoming.inline_data[0]) {
    message.payload.assign(reinterpret_cast<const char*>(payload), payload_size);
  } else {
    message.payload.resize(payload_size);
  }
  message.tensors.reserve(incoming.buffers.size() - 1);
  for (std::size_t i = 1; i < incoming.buffers.size(); ++i) {
    const BufferInfo& info = incoming.buffers[i];
    if (!info.target.is_cpu())
      throw InvalidArgument("this worker has no memory on " + to_string(info.target));
    const Buffer& tensor = message.tensors.emplace_back(context.allocate(info.size));
    if (incoming.inline_data[i] != nullptr) std::memcpy(tensor.data, incoming.inline_data[i], info.size);
  }
  return message;
} catch (const std::bad_alloc&) {
  throw Overloaded(fmt::format("out of memory for a payload of {} bytes", incoming.buffers[0].size));
}

void fetch(const std::shared_ptr<ContextCore>& context, std::shared_ptr<PipeEnd> pipe,
           std::shared_ptr<Incoming> incoming, const Header& header,
           Callback<void(Message*, const Failure&)> done) {
  Engine& engine = context->engine();
  engine.defer([&engine, context, pipe = std::move(pipe), incoming = std::move(incoming), header,
                done = std::move(done)]() mutable {
    std::shared_ptr<Message> message;
    try {
      message = make_pooled<Message>(unpack(*context, *incoming, header));
    } catch (const Error& error) {
      const Engine::Lock lock(engine);
      pipe->discard(incoming);
      return done(nullptr, error);
    }
    if (incoming->bulk_bytes == 0) {
      const Engine::Lock lock(engine);
      return done(message.get(), std::nullopt);
    }
    Vector<Buffer> targets;
    targets.reserve(incoming->buffers.size());
    targets.push_back({message->payload.data(), message->payload.size(), message});
    targets.insert(targets.end(), message->tensors.begin(), message->tensors.end());
    const Engine::Lock lock(engine);
    pipe->receive(incoming, targets, nullptr,
                  [&engine, message, done = std::move(done)](const Failure& failure) mutable {
                    done(failure ? nullptr : message.get(), failure);
                    // Both may hold tensors, and this is destroyed under the lock.
                    engine.defer([message = std::move(message), done = std::move(done)] {});
                  });
  });
}

}  // namespace tensorway::rpc::detail
