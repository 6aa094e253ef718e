#include "redialler.h"

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// The pauses double from a tenth of the peer time-out up to the time-out itself. By default that makes an
/// hour in all where the address refuses at once, and longer where it is silent.
constexpr int kMostAttempts = 360;
constexpr int kFirstPausesPerTimeout = 10;

}  // namespace

void Scout::seek(const std::string& url) {
  if (agent_.closed() || url == agent_.url()) return;
  if (const auto [search, added] = searches_.try_emplace(url); added) pause(url, search->second);
}

void Scout::hear_of(Bytes members) {
  std::set<std::string_view> known;
  for (const auto& link : agent_.membership().links()) {
    if (link->admitted()) known.insert(link->hello()->url);
  }
  for (WireReader reader(members); !reader.rest().empty();) {
    if (const std::string url = reader.get_text(); !known.contains(url)) seek(url);
  }
}

void Scout::pause(const std::string& url, Search& search) {
  if (search.attempts == kMostAttempts) return forget(url);
  const Clock::duration timeout = agent_.context()->config().peer_timeout;
  const int doubled = std::min(1 << std::min(search.attempts++, 4), kFirstPausesPerTimeout);
  search.link = nullptr;
  search.pause = agent_.engine().start_timer(timeout / kFirstPausesPerTimeout * doubled, [this, url] {
    searches_.at(url).pause = {};
    const Link* link = nullptr;
    if (attempt(ErrorKind::kPeerLost, [&] { link = &agent_.membership().link_to(url); }) || link->admitted())
      return forget(url);
    searches_.at(url).link = link;
  });
}

void Scout::forget(const std::string& url) {
  if (auto search = searches_.extract(url)) agent_.engine().cancel_timer(search.mapped().pause);
}

void Scout::on_link_closed(const Link& link) {
  const auto found = std::ranges::find(searches_, &link, [](const auto& entry) { return entry.second.link; });
  if (found != searches_.end()) pause(std::string(found->first), found->second);
}

void Scout::close() {
  for (auto& [url, search] : std::exchange(searches_, {})) agent_.engine().cancel_timer(search.pause);
}

}  // namespace tensorway::rpc::detail
