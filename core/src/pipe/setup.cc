#include "pipe/setup.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

enum class Proposal : std::uint8_t { kStay = 1, kMove = 2, kNone = 3 };

/// Random, and chosen when the library loads, so only this process and its forks know it.
const Nonce kProcessKey = random_nonce();

/// Unlike a process id, this cannot be claimed by another process, which would have us copy from its
/// addresses.
Digest prove_same_process(const HandshakeIo& io, bool dialling) {
  return prove(io, kProcessKey, fmt::format("process {} {} {}", getpid(), fork_generation(), dialling));
}

void put_names(WireWriter& writer, const std::vector<std::string>& names) {
  writer.put(static_cast<std::uint32_t>(names.size()));
  for (const std::string& name : names) writer.put_text(name);
}

std::vector<std::string> get_names(WireReader& reader) {
  std::vector<std::string> names;
  for (auto count = reader.get<std::uint32_t>(); count > 0; --count) names.push_back(reader.get_text());
  return names;
}

/// The names in both lists, in the dialler's order.
std::vector<std::string> common(const std::vector<std::string>& own, const std::vector<std::string>& other,
                                bool dialling) {
  std::vector<std::string> both;
  for (const std::string& name : dialling ? own : other) {
    const auto has = [&](const std::vector<std::string>& list) {
      return std::count(list.begin(), list.end(), name) > 0;
    };
    if (has(own) && has(other) && !has(both)) both.push_back(name);
  }
  return both;
}

}  // namespace

void SideConnector::invite(const Transport& transport, WireWriter& invitation, AuthListener::OnSide on_side) {
  // The address that was dialled is known to work, whatever translates it on the way.
  const bool same_listener = &transport == negotiated_.dialled;
  listener_ = same_listener ? negotiated_.listener : context_.side_listener(transport);
  token_ = listener_->invite(std::move(on_side));
  invitation.put(token_).put_text(same_listener ? "" : listener_->address());
}

void SideConnector::answer(const Transport& transport, Transport::Load load, WireReader& invitation,
                           AuthListener::OnSide on_side, Callback<void(const Error&)> on_failure) {
  const auto token = invitation.get<Token>();
  const std::string address = invitation.get_text();
  close();
  io_ = dial_side(context_.engine(), context_.config(), transport,
                  address.empty() ? negotiated_.dialled_address : address, load, token, std::move(on_side),
                  std::move(on_failure));
}

void SideConnector::close() {
  if (listener_) listener_->withdraw(token_);
  if (io_) io_->close();
  context_.engine().dispose(std::move(listener_));
  context_.engine().dispose(std::move(io_));
}

Setup::Setup(ContextCore& context, Negotiated& negotiated, std::shared_ptr<HandshakeIo> io, OnOpen on_open)
    : context_(context),
      negotiated_(negotiated),
      io_(std::move(io)),
      on_open_(std::move(on_open)),
      side_(context, negotiated) {}

void Setup::greet() {
  WireWriter greeting;
  greeting.put_text(context_.name()).put_text(context_.host_id());
  greeting.put(prove_same_process(*io_, negotiated_.dialling()));
  put_names(greeting, context_.config().transports);
  put_names(greeting, context_.config().channels);
  greeting.put(Limits::of(context_.config()));
  io_->write_message(greeting);
  io_->expect_message([this](WireReader& reader) { on_greeting(reader); });
}

// Later versions may add to a greeting, so what follows the known fields is ignored.
void Setup::on_greeting(WireReader& greeting) {
  const Config& config = context_.config();
  const std::string expected = std::exchange(negotiated_.peer_name, greeting.get_text());
  if (!expected.empty() && expected != negotiated_.peer_name) {
    throw PeerLost(fmt::format("that address now belongs to \"{}\"", negotiated_.peer_name));
  }
  const std::string host_id = greeting.get_text();
  if (!host_id.empty() && host_id == context_.host_id()) negotiated_.distance = Reach::kHost;
  const bool same_process =
      same_digest(greeting.get<Digest>(), prove_same_process(*io_, !negotiated_.dialling()));
  if (same_process && host_id == context_.host_id()) negotiated_.distance = Reach::kProcess;
  const std::vector<std::string> transports = get_names(greeting);
  const std::vector<std::string> channels = get_names(greeting);
  negotiated_.peer_limits = Limits::read(greeting);
  negotiated_.channels = common(config.channels, channels, negotiated_.dialling());
  if (negotiated_.channels.empty()) {
    throw InvalidArgument(
        fmt::format("no channel in common: this end has {}, the other {}; change TENSORWAY_CHANNELS",
                    fmt::join(config.channels, ", "), fmt::join(channels, ", ")));
  }
  if (negotiated_.dialling()) return await_proposal();

  obstacles_ = fmt::format("the dialling end has {}, the listening end {}", fmt::join(transports, ", "),
                           fmt::join(config.transports, ", "));
  for (const std::string& name : common(config.transports, transports, false)) {
    const Transport& transport = context_.registry().transport(name);
    if (transport.reach() >= negotiated_.distance) {
      candidates_.insert(candidates_.begin(), &transport);
    } else {
      obstacles_ += fmt::format("; {} does not reach another host", name);
    }
  }
  propose();
}

void Setup::propose() {
  WireWriter proposal;
  if (candidates_.empty()) {
    const std::string text =
        fmt::format("no usable transport in common: {}; change TENSORWAY_TRANSPORTS", obstacles_);
    io_->write_message(proposal.put(Proposal::kNone).put_text(text));
    return io_->expect(0, [text](Bytes) { throw InvalidArgument(text); });
  }
  negotiated_.transport = candidates_.back();
  candidates_.pop_back();
  if (negotiated_.transport == negotiated_.dialled) {
    io_->write_message(proposal.put(Proposal::kStay));
    return io_->expect(0, [this](Bytes) { finish(); });
  }
  try {
    proposal.put(Proposal::kMove).put_text(negotiated_.transport->name());
    side_.invite(*negotiated_.transport, proposal,
                 [this](std::unique_ptr<Connection> side) { moved_ = std::move(side); });
  } catch (const Error& error) {
    return decline(error);
  }
  io_->write_message(proposal);
  io_->expect_message([this](WireReader& answer) { on_answer(answer); });
}

// The answer is why the dialler could not connect, and empty if it did.
void Setup::on_answer(WireReader& answer) {
  const std::string obstacle = answer.get_text();
  if (!obstacle.empty()) return decline(PeerLost(obstacle));
  if (!moved_) throw InvalidMessage("it claims a connection that never came");
  finish();
}

void Setup::await_proposal() {
  io_->expect_message([this](WireReader& proposal) { on_proposal(proposal); });
}

void Setup::on_proposal(WireReader& proposal) {
  const auto kind = proposal.get<Proposal>();
  if (kind != Proposal::kStay && kind != Proposal::kMove) throw InvalidArgument(proposal.get_text());
  negotiated_.transport =
      kind == Proposal::kStay ? negotiated_.dialled : &context_.registry().transport(proposal.get_text());
  const std::vector<std::string>& configured = context_.config().transports;
  if (std::count(configured.begin(), configured.end(), negotiated_.transport->name()) == 0) {
    throw InvalidMessage("it proposes a transport that this end did not offer");
  }
  if (kind == Proposal::kStay) return finish();
  try {
    side_.answer(
        *negotiated_.transport, Transport::Load::kControl, proposal,
        [this](std::unique_ptr<Connection> side) {
          moved_ = std::move(side);
          io_->write_message(WireWriter().put_text(""));
          io_->expect(0, [this](Bytes) { finish(); });
        },
        [this](const Error& error) { decline(error); });
  } catch (const Error& error) {
    decline(error);
  }
}

void Setup::decline(const Error& reason) {
  const std::string_view name = negotiated_.transport->name();
  passed_over_.emplace_back(
      name, fmt::format("transport {} is unusable with {}, so the next configured one takes over: {}", name,
                        io_->peer_address(), reason.what()));
  side_.close();
  drop_moved();
  if (negotiated_.dialling()) {
    io_->write_message(WireWriter().put_text(reason.what()));
    return await_proposal();
  }
  obstacles_ += fmt::format("; {}: {}", name, reason.what());
  propose();
}

void Setup::finish() {
  // Logged only now: until here, a transport may have failed just because the peer was going away.
  for (const auto& [name, text] : passed_over_)
    context_.log_once(LogLevel::kWarning, "transport " + name, text);
  std::unique_ptr<Connection> control = moved_ ? std::move(moved_) : io_->release();
  close();
  on_open_(std::move(control));
}

void Setup::drop_moved() {
  if (moved_) moved_->close();
  context_.engine().dispose(std::move(moved_));
}

void Setup::close() {
  side_.close();
  io_->close();
  drop_moved();
}

}  // namespace tensorway::detail
