#include "protocol.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "agent_core.h"
#include "tensorway/backend/offload.h"

namespace tensorway::rpc::detail {
namespace {

/// Room for a header, details and one reference.
constexpr std::size_t kUsualMetadataBytes = 256;

/// `CallDetails` on the wire. The actor's id follows, if there is one, and then the two texts.
struct DetailsHeader {
  CallDetails::Role role;
  std::uint8_t streams;
  std::uint8_t function_bytes;
  std::uint8_t name_bytes;
};

CallDetails read_details(WireReader& metadata) {
  if ((metadata.get<Header>().flags & kDetails) == 0) return {};
  const auto fields = metadata.get<DetailsHeader>();
  if (fields.role > CallDetails::Role::kConstructor) throw InvalidMessage("a call has malformed details");
  const auto actor =
      fields.role != CallDetails::Role::kFunction ? metadata.get<ReferenceId>() : ReferenceId();
  return {chars_of(metadata.take(fields.function_bytes)), fields.role, actor,
          chars_of(metadata.take(fields.name_bytes)), fields.streams != 0};
}

}  // namespace

std::string printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  // Quotes and backslashes stay as they were, so that escaping twice changes nothing.
  std::string shown;
  for (std::size_t index = 1; index + 1 < quoted.size(); ++index) {
    if (quoted[index] == '\\' && (quoted[index + 1] == '"' || quoted[index + 1] == '\\')) ++index;
    shown += quoted[index];
  }
  return shown;
}

OutgoingMessage::OutgoingMessage(Message message, Lane lane, Traffic traffic,
                                 std::shared_ptr<StreamEvents> stream_events)
    : header{message.id, message.type, message.in_place && message.is_response() ? kInPlace : std::uint8_t{0},
             message.error},
      references(std::move(message.references)),
      private_bytes(message.private_bytes),
      lane_(lane, {}),
      traffic_(traffic),
      stream_events_(std::move(stream_events)) {
  buffers_.reserve(1 + message.tensors.size());
  auto payload = make_pooled<std::string>(std::move(message.payload));
  buffers_.push_back({payload->data(), payload->size(), payload});
  for (Buffer& tensor : message.tensors) buffers_.push_back(std::move(tensor));
  envelope().check();
}

void OutgoingMessage::attach(const CallDetails& details, const DeviceMap& map) {
  if (details.actor_name.size() > CallDetails::kMaxTextBytes) {
    throw InvalidArgument(fmt::format("an actor's name may have {} bytes, but this one has {}",
                                      CallDetails::kMaxTextBytes, details.actor_name.size()));
  }
  if (!details.function.empty() || details.role != CallDetails::Role::kFunction || details.streams) {
    const std::string_view function = details.function.substr(0, CallDetails::kMaxTextBytes);
    header.flags |= kDetails;
    long_metadata_.reserve(kUsualMetadataBytes);
    append_metadata(
        bytes_of(DetailsHeader{details.role, details.streams, static_cast<std::uint8_t>(function.size()),
                               static_cast<std::uint8_t>(details.actor_name.size())}));
    if (details.role != CallDetails::Role::kFunction) append_metadata(bytes_of(details.actor));
    append_metadata(std::as_bytes(std::span(function)));
    append_metadata(std::as_bytes(std::span(details.actor_name)));
  }
  if (details.role == CallDetails::Role::kMethod) lane_ = {kNoLane, details.actor};
  for (const auto& [source, target] : map) append_metadata(WireWriter().put(source).put(target).bytes());
}

void OutgoingMessage::append_metadata(Bytes more) {
  if (long_metadata_.empty()) long_metadata_.resize(sizeof header);
  long_metadata_.resize(long_metadata_.size() + more.size());
  std::ranges::copy(more, long_metadata_.end() - static_cast<std::ptrdiff_t>(more.size()));
}

tensorway::detail::Envelope OutgoingMessage::envelope() {
  if (long_metadata_.empty()) return {bytes_of(header), buffers_, lane_.first, traffic_, stream_events_};
  std::memcpy(long_metadata_.data(), &header, sizeof header);
  return {long_metadata_, buffers_, lane_.first, traffic_, stream_events_};
}

Header header_of(const Incoming& incoming) {
  if (incoming.metadata.size() < sizeof(Header) || incoming.buffers.empty() ||
      !incoming.buffers[0].target.is_cpu()) {
    throw InvalidMessage("it sends messages that are not an agent's");
  }
  const auto header = WireReader(incoming.metadata).get<Header>();
  if (header.error < ErrorKind::kTimedOut || header.error > ErrorKind::kCancelled) {
    throw InvalidMessage("a message has a malformed header");
  }
  return header;
}

Bytes manifest_of(const Incoming& incoming) {
  Bytes rest = incoming.metadata.subspan(sizeof(Header));
  if (rest.size() >= sizeof(std::uint32_t)) {
    const auto size = WireReader(rest.last(sizeof(std::uint32_t))).get<std::uint32_t>();
    rest = rest.first(rest.size() - sizeof size);
    if (size <= rest.size()) return rest.last(size);
  }
  throw InvalidMessage("a message's list of references is cut short");
}

CallDetails details_in(const Incoming& incoming) {
  WireReader metadata(incoming.metadata);
  return read_details(metadata);
}

DeviceMap response_map_of(const Incoming& incoming) {
  Bytes metadata = incoming.metadata;
  if ((header_of(incoming).flags & kReferences) != 0)
    metadata = metadata.first(metadata.size() - sizeof(std::uint32_t) - manifest_of(incoming).size());
  DeviceMap inverse;
  WireReader entries(metadata);
  for (read_details(entries); !entries.rest().empty();) {
    const auto source = entries.get<Device>();
    inverse[entries.get<Device>()] = source;
  }
  return inverse;
}

Message unpack(const AgentCore& agent, const Incoming& incoming, const Header& header,
               std::span<const Buffer> targets) try {
  Message message{.type = header.type, .id = header.id};
  const std::size_t payload_size = incoming.buffers[0].size;
  if (const std::byte* payload = incoming.inline_data[0]) {
    message.payload.assign(reinterpret_cast<const char*>(payload), payload_size);
  } else {
    message.payload.resize(payload_size);
  }
  message.tensors.reserve(incoming.buffers.size() - 1);
  for (std::size_t i = 1; i < incoming.buffers.size() - targets.size(); ++i) {
    const BufferInfo& info = incoming.buffers[i];
    if (!info.target.is_cpu()) {
      message.tensors.push_back(agent.placement().allocate(info.target, info.size));
      continue;
    }
    const Buffer& tensor = message.tensors.emplace_back(agent.context()->allocate(info.size));
    if (incoming.inline_data[i] != nullptr) std::memcpy(tensor.data, incoming.inline_data[i], info.size);
  }
  message.tensors.insert(message.tensors.end(), targets.begin(), targets.end());
  message.in_place = !targets.empty();
  return message;
} catch (const std::bad_alloc&) {
  throw Overloaded(fmt::format("out of memory for a payload of {} bytes", incoming.buffers[0].size));
}

void receive_message(const AgentCore& agent, std::shared_ptr<PipeEnd> pipe,
                     std::shared_ptr<Incoming> incoming, const Header& header,
                     Callback<void(Message*, const Failure&)> done,
                     std::shared_ptr<const ReceiveTargets> given_targets) {
  Engine& engine = agent.engine();
  const bool large_payload = incoming->buffers[0].size > kSmallMessage;
  auto work = [&engine, &agent, pipe = std::move(pipe), incoming = std::move(incoming), header,
               done = std::move(done), given_targets = std::move(given_targets)]() mutable {
    std::shared_ptr<Message> message;
    std::shared_ptr<StreamEvents> stream_events;
    try {
      const auto given = given_targets ? std::span(given_targets->targets) : std::span<const Buffer>();
      message = make_pooled<Message>(unpack(agent, *incoming, header, given));
      // The allocating stream may still have work queued for the memory's previous owner, which the copy must
      // wait for.
      const auto allocated = std::span(message->tensors).first(message->tensors.size() - given.size());
      stream_events = agent.placement().record_events(allocated);
      if (given_targets)
        stream_events = StreamEvents::both(std::move(stream_events), given_targets->stream_events);
    } catch (const Error& error) {
      const Engine::Lock lock(engine);
      pipe->discard(incoming);
      return done(nullptr, error);
    }
    if (incoming->bulk_bytes == 0 && !given_targets) {
      const Engine::Lock lock(engine);
      return done(message.get(), std::nullopt);
    }
    Vector<Buffer> targets;
    targets.reserve(incoming->buffers.size());
    targets.push_back({message->payload.data(), message->payload.size(), message});
    targets.insert(targets.end(), message->tensors.begin(), message->tensors.end());
    if (given_targets) {
      const auto whole = std::make_shared<ReceiveTargets>(
          ReceiveTargets{{targets.begin(), targets.end()}, stream_events, given_targets->on_written});
      const Engine::Lock lock(engine);
      return receive_into(engine, pipe, incoming, whole,
                          [message, done = std::move(done)](const Failure& failure) {
                            done(failure ? nullptr : message.get(), failure);
                          });
    }
    const Engine::Lock lock(engine);
    pipe->receive(incoming, targets, stream_events,
                  [&engine, message, done = std::move(done)](const Failure& failure) mutable {
                    done(failure ? nullptr : message.get(), failure);
                    // Both may hold tensors, and this is destroyed under the lock.
                    engine.defer([message = std::move(message), done = std::move(done)] {});
                  });
  };
  // Deferred work runs on the thread that polls, and making room for a large payload would hold up every
  // peer.
  large_payload ? run_blocking(engine, std::move(work), [](const Failure& /*none*/) {})
                : engine.defer(std::move(work));
}

}  // namespace tensorway::rpc::detail
