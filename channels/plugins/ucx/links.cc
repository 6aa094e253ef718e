#include "links.h"

#include "rdma.h"
#include "tensorway/backend/process.h"

namespace tensorway::ucx {
namespace {

constexpr std::pair<Device, Device> kHosts{};
constexpr std::size_t kTrialBytes = std::size_t{128} << 10;

std::unique_ptr<Worker> make_worker(const std::string& peer_address, const Config& config,
                                    const Registry& registry, Device device) {
  std::shared_ptr<ucp_context> context = context_towards(peer_address, config);
  // First, so that a device that UCX cannot use is never touched.
  if (!device.is_cpu()) Worker::require_cuda(*context);
  return std::make_unique<Worker>(std::move(context),
                                  device.is_cpu() ? nullptr : &registry.driver(device.type), device);
}

/// Once for the process, and only if somebody would see it.
void warn_of_unused_ports(const Engine& engine, const Config& config) {
  static std::atomic<bool> warned = false;
  if (config.log > LogLevel::kWarning || warned.exchange(true)) return;
  if (const std::string warning = rdma_warning(); !warning.empty())
    engine.log_now(LogLevel::kWarning, "channel ucx: " + warning);
}

Buffer allocate_trial(const Registry& registry, Device device) {
  constexpr std::size_t kSize = 2 * kTrialBytes;
  if (!device.is_cpu())
    return registry.driver(device.type)
        .allocate(device, kSize, registry.driver(device.type).copy_stream(device));
  const auto bytes = std::make_shared<std::vector<std::byte>>(kSize);
  return {bytes->data(), kSize, bytes};
}

}  // namespace

WireWriter Links::message(Word word, const Key& key) {
  WireWriter writer;
  // As the other end sees it.
  writer.put(word).put(key.second).put(key.first);
  return writer;
}

void Links::open() {
  host_.open_side({}, Transport::Load::kNone, [this](std::unique_ptr<Connection> side) {
    side_ = std::move(side);
    peer_address_ = side_->peer_address();
    side_->close();
    begin(kHosts);
  });
}

void Links::probe(Device here, Device there) {
  const Key key{here, there};
  Link& link = begin(key);
  link.probed = true;
  if (link.up || link.failure) link.answer = engine_.start_timer({}, [this, key] { answer(key); });
}

// A pump calls back only until it is closed, which is before this object goes.
Links::Link& Links::begin(const Key& key) {
  Link& link = links_[key];
  if (link.pump || link.failure || !peer_address_) return link;
  link.trial_tag = WireReader(random_nonce()).get<ucp_tag_t>();
  link.pump = std::make_shared<Pump>(engine_, host_.config().spin,
                                     [this, key](const Error& reason) { on_broken(key, reason); });
  link.pump->open(
      [address = *peer_address_, config = host_.config(), registry = host_.registry(), device = key.first,
       memory = link.trial_memory, &engine = engine_] {
        auto worker = make_worker(address, config, registry, device);
        warn_of_unused_ports(engine, config);
        *memory = allocate_trial(registry, device);
        return worker;
      },
      [this, key, &link](Bytes address) {
        link.has_worker = true;
        host_.send_control(message(Word::kAddress, key).put(link.trial_tag).append(address).bytes());
        connect_if_ready(key);
      });
  return link;
}

void Links::on_control(Word word, WireReader& message) {
  const Key key{message.get<Device>(), message.get<Device>()};
  if (std::max(key.first.type, key.second.type) > DeviceType::kCuda || (key != kHosts && !links_[kHosts].up))
    throw InvalidMessage("it links devices out of turn");
  if (word == Word::kUnlinked) {
    Link& link = links_[key];
    const bool lasting = message.get<ErrorKind>() == ErrorKind::kInvalidArgument;
    const Error reason(lasting ? ErrorKind::kInvalidArgument : ErrorKind::kPeerLost,
                       "at the other end, " + message.get_text());
    if (link.failure) return;
    link.failure = reason;
    if (link.pump) link.pump->close();
    return link.up ? end_pipe_soon(reason) : answer(key);
  }
  Link& link = begin(key);
  if (link.failure) return;
  if (word == Word::kLinked) {
    if (std::exchange(link.peer_linked, true)) throw InvalidMessage("it confirms a link twice");
    return come_up_if_ready(key);
  }
  link.peer_trial_tag = message.get<ucp_tag_t>();
  if (!link.peer_address.empty() || message.rest().empty())
    throw InvalidMessage("its UCX address is out of turn");
  link.peer_address.assign(message.rest().begin(), message.rest().end());
  connect_if_ready(key);
}

void Links::connect_if_ready(const Key& key) {
  Link& link = links_.at(key);
  if (link.has_worker && !link.peer_address.empty() && !link.pump->closed())
    link.pump->connect(link.peer_address, [this, key] { start_trial(key); });
}

void Links::start_trial(const Key& key) {
  Link& link = links_.at(key);
  link.pump->hold();
  const std::shared_ptr<Buffer> memory = std::move(link.trial_memory);
  engine_.dispose(memory);
  for (const Message::Way way : {Message::Way::kIn, Message::Way::kOut}) {
    const Segment segment{
        memory->bytes().data() + (way == Message::Way::kIn ? 0 : kTrialBytes), kTrialBytes, {}, key.first};
    auto done = [this, key, &link, &pump = *link.pump, memory](bool whole) {
      if (pump.closed() || !whole || ++link.trials_passed < 2) return;
      host_.send_control(message(Word::kLinked, key).bytes());
      come_up_if_ready(key);
    };
    link.pump->post(
        {way, way == Message::Way::kIn ? link.trial_tag : link.peer_trial_tag, segment, std::move(done)});
  }
}

void Links::come_up_if_ready(const Key& key) {
  Link& link = links_.at(key);
  if (link.trials_passed < 2 || !link.peer_linked) return;
  link.up = true;
  link.pump->release();
  answer(key);
}

void Links::on_broken(const Key& key, const Error& reason) {
  Link& link = links_.at(key);
  link.failure = reason;
  // A peer that has closed the pipe may still be delivering its last messages, so an idle link ends nothing.
  if (link.up) return link.pump->held() ? end_pipe_soon(reason) : void();
  host_.send_control(message(Word::kUnlinked, key).put(reason.kind()).put_text(reason.what()).bytes());
  answer(key);
}

void Links::answer(const Key& key) {
  const Link& link = links_.at(key);
  if (key == kHosts) {
    if (link.failure) return host_.fail(*link.failure);
    engine_.dispose(std::move(side_));
    return host_.opened(std::nullopt);
  }
  if (link.probed) host_.probed(key.first, key.second, link.failure);
}

Pump* Links::find(const Range& range) {
  const auto found = links_.find({range.device, range.peer_device});
  return found != links_.end() && found->second.up ? found->second.pump.get() : nullptr;
}

bool Links::works(const Pump& pump) {
  if (!pump.closed()) return true;
  for (const auto& [key, link] : links_) {
    if (link.pump.get() == &pump) end_pipe_soon(*link.failure);
  }
  return false;
}

void Links::end_pipe_soon(const Error& reason) {
  if (ending_.serial == 0) ending_ = engine_.start_timer(kPatience, [this, reason] { host_.fail(reason); });
}

void Links::close() {
  engine_.cancel_timer(ending_);
  for (auto& [key, link] : links_) {
    engine_.cancel_timer(link.answer);
    if (link.pump) link.pump->close();
  }
}

}  // namespace tensorway::ucx
