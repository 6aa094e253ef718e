#include "redialler.h"

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// The pauses double from a tenth of the peer time-out up to the time-out itself.
constexpr int kFirstPausesPerTimeout = 10;

}  // namespace

void Redialler::redial(const std::string& url, const std::string& name) {
  if (agent_.closed() || url == agent_.url()) return;
  const auto [target, added] = targets_.try_emplace(url);
  target->second.name = name;
  if (added) schedule(url, target->second);
}

void Redialler::schedule(const std::string& url, Target& target) {
  if (target.attempts == kMaxAttempts) return stop(url);
  const Clock::duration timeout = agent_.context()->config().peer_timeout;
  const int doubled = std::min(1 << std::min(target.attempts++, 4), kFirstPausesPerTimeout);
  target.link = nullptr;
  target.timer = agent_.engine().start_timer(timeout / kFirstPausesPerTimeout * doubled, [this, url] {
    targets_.at(url).timer = {};
    const Link* link = nullptr;
    if (attempt(ErrorKind::kPeerLost,
                [&] { link = &agent_.membership().link_to(url, targets_.at(url).name); }) ||
        link->admitted())
      return stop(url);
    targets_.at(url).link = link;
  });
}

void Redialler::stop(const std::string& url) {
  if (auto target = targets_.extract(url)) agent_.engine().cancel_timer(target.mapped().timer);
}

void Redialler::on_link_closed(const Link& link) {
  const auto found = std::ranges::find(targets_, &link, [](const auto& entry) { return entry.second.link; });
  if (found != targets_.end()) schedule(std::string(found->first), found->second);
}

void Redialler::close() {
  for (auto& [url, target] : std::exchange(targets_, {})) agent_.engine().cancel_timer(target.timer);
}

}  // namespace tensorway::rpc::detail
