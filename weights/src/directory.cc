#include "tensorway/weights/directory.h"

#include <algorithm>
#include <limits>

namespace tensorway::weights {
namespace {

Version last_of(const Report& report) { return report.versions.empty() ? 0 : report.versions.back(); }

}  // namespace

Directory::Directory(std::uint32_t world_size, Catalog own) : ranks_(world_size), catalogs_(world_size) {
  status_.run = random_id();
  add_catalog(0, std::move(own));
  update_status();
  announcer_ = std::thread([this] { announce_changes(); });
}

Directory::~Directory() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_one();
  announcer_.join();
}

Status Directory::report(const std::function<void(Report&)>& change) {
  const std::lock_guard lock(mutex_);
  change(ranks_[0].report);
  update_status();
  return status_;
}

Status Directory::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

Directory::Audience Directory::audience() const {
  const std::lock_guard lock(mutex_);
  Audience audience;
  for (const auto& [peer, client] : clients_) {
    if (client.rank) continue;
    ++audience.subscribers;
    audience.lag = std::max(audience.lag, status_.newest - client.version);
  }
  return audience;
}

bool Directory::handle(const Peer& peer, const Message& message) {
  if (message.kind == Kind::kJoin) {
    join(peer, message.as<Join>(), parse_catalog(message.body.bytes()));
  } else if (message.kind == Kind::kReport) {
    auto report = message.as<Report>();
    const std::lock_guard lock(mutex_);
    Client& client = clients_[peer];
    client.serial = report.serial;
    if (!client.rank) {
      client.version = report.run == status_.run ? std::max<Version>(last_of(report), 0) : 0;
      client.finished = report.finished_run == status_.run;
      if (std::exchange(client.received, report.received) != report.received) {
        ++status_.progress;
        unannounced_to_ranks_ = true;
      }
      update_awaited();
    } else if (RankState& rank = ranks_[*client.rank]; rank.peer == peer) {
      rank.report = std::move(report);
      update_status();
    }
    send_status(peer, client);
  } else if (message.kind == Kind::kGetCatalog) {
    const std::lock_guard lock(mutex_);
    if (status_.has_catalog == 0)
      throw PeerLost("the trainer has been restarted, and its ranks have yet to join");
    peer->send(CatalogReply{status_.run}, catalog_);
  } else {
    return false;
  }
  return true;
}

void Directory::forget(const Peer& peer) {
  const std::lock_guard lock(mutex_);
  const auto client = clients_.extract(peer);
  if (client.empty()) return;
  if (!client.mapped().rank) return update_awaited();
  RankState& rank = ranks_[*client.mapped().rank];
  if (rank.peer != peer) return;
  rank.peer.reset();
  rank.report = {};
  update_status();
}

void Directory::join(const Peer& peer, const Join& join, Catalog own) {
  const std::string name = "rank " + std::to_string(join.rank);
  const std::lock_guard lock(mutex_);
  if (join.run != 0 && join.run != status_.run)
    throw InvalidArgument("rank 0 has been restarted since " + name +
                          " joined it; make new publishers on all ranks");
  if (join.world_size != ranks_.size()) {
    throw InvalidArgument("the trainer's ranks disagree on world_size: it is " +
                          std::to_string(ranks_.size()) + " on rank 0, and " +
                          std::to_string(join.world_size) + " on " + name);
  }
  if (join.rank >= ranks_.size() || own.ranks.size() != 1 || own.ranks[0].id == 0 || clients_.contains(peer))
    throw InvalidMessage("a rank joins in an impossible way");
  RankState& rank = ranks_[join.rank];
  if (rank.id != 0 && (rank.id != own.ranks[0].id || join.rank == 0)) {
    throw InvalidArgument("another publisher has joined as " + name +
                          " already; give each its own rank. To start afresh, close all publishers, wait at "
                          "a barrier, and then make new ones");
  }
  if (rank.id == 0) add_catalog(join.rank, std::move(own));
  rank.peer = peer;
  clients_[peer].rank = join.rank;
  update_status();
}

void Directory::add_catalog(std::uint32_t rank, Catalog own) {
  constexpr std::size_t kMaxConflictBytes = 4096;
  ranks_[rank].id = own.ranks[0].id;
  catalogs_[rank] = std::move(own);
  if (std::ranges::count(ranks_, 0, &RankState::id) > 0) return;
  try {
    catalog_ = body_of(encode(merge_catalogs(std::exchange(catalogs_, {}))));
    status_.has_catalog = 1;
  } catch (const InvalidArgument& conflict) {
    status_.conflict = std::string(conflict.what()).substr(0, kMaxConflictBytes);
  }
  unannounced_ = true;
}

void Directory::check_versions_agree() {
  if (!status_.conflict.empty()) return;
  const auto last = [](const RankState& rank) { return last_of(rank.report); };
  const auto behind = std::ranges::min_element(ranks_, {}, last);
  const auto skipped = std::ranges::find_if(ranks_, [&](const RankState& rank) {
    return rank.report.previous < last(*behind) && last(*behind) < last(rank);
  });
  if (skipped == ranks_.end()) return;
  status_.conflict = "the trainer's ranks disagree on the version: rank " +
                     std::to_string(behind - ranks_.begin()) + " has published " +
                     std::to_string(last(*behind)) + ", and rank " +
                     std::to_string(skipped - ranks_.begin()) + " has gone from " +
                     std::to_string(skipped->report.previous) + " to " + std::to_string(last(*skipped)) +
                     "; pass the same numbers on all ranks";
  unannounced_ = true;
}

void Directory::update_last_version() {
  constexpr Version kNoLimit = std::numeric_limits<Version>::max();
  Version limit = kNoLimit;
  Version slowest = kNoLimit;
  bool closing = false;
  bool broken = !status_.conflict.empty();
  for (const RankState& rank : ranks_) {
    slowest = std::min(slowest, last_of(rank.report));
    broken |= &rank != ranks_.data() && rank.id != 0 && !rank.peer;
    if (rank.report.closing == 0) continue;
    closing = true;
    limit = std::min(limit, last_of(rank.report));
  }
  // Other ranks may still be publishing the version with which the closing ones have ended.
  const bool settled = slowest >= limit;
  last_version_ = !closing || broken ? 0 : settled ? status_.newest : limit;
  const std::uint8_t is_last = settled && last_version_ > 0 ? 1 : 0;
  if (std::exchange(status_.is_last, is_last) != is_last) unannounced_ = true;
}

void Directory::update_awaited() {
  const auto lacks_it = [&](const auto& entry) {
    const Client& client = entry.second;
    return !client.rank && !client.finished && client.version < last_version_;
  };
  const std::uint8_t awaits = last_version_ > 0 && std::ranges::any_of(clients_, lacks_it) ? 1 : 0;
  if (std::exchange(status_.awaits_subscribers, awaits) != awaits) unannounced_to_ranks_ = true;
  if (unannounced_ || unannounced_to_ranks_) changed_.notify_one();
}

void Directory::update_status() {
  check_versions_agree();
  Version newest = 0;
  for (const Version version : ranks_[0].report.versions) {
    const auto holds = [&](const RankState& rank) {
      return std::ranges::count(rank.report.versions, version) > 0;
    };
    if (status_.has_catalog != 0 && std::ranges::all_of(ranks_, holds)) newest = std::max(newest, version);
  }
  if (std::exchange(status_.newest, newest) != newest) unannounced_ = true;
  update_last_version();
  update_awaited();

  // How far a rank has come: -2 before it joins, -1 while it is lost, and else its last version.
  const auto progress = [&](const RankState& rank) -> Version {
    if (&rank != ranks_.data() && !rank.peer) return rank.id == 0 ? -2 : -1;
    return last_of(rank.report);
  };
  const auto last = std::ranges::min_element(ranks_, {}, progress);
  const Version reached = progress(*last);
  status_.laggard = "rank " + std::to_string(last - ranks_.begin()) +
                    (reached > 0     ? " has last published version " + std::to_string(reached)
                     : reached == 0  ? " has published nothing"
                     : reached == -1 ? " has been lost"
                                     : " has not joined");
}

void Directory::send_status(const Peer& peer, const Client& client) const {
  Status status = status_;
  status.serial = client.serial;
  peer->send(status);
}

void Directory::announce_changes() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return unannounced_ || unannounced_to_ranks_ || closed_; });
    if (closed_) return;
    for (const auto& [peer, client] : clients_) {
      if (unannounced_ || client.rank) send_status(peer, client);
    }
    unannounced_ = unannounced_to_ranks_ = false;
  }
}

}  // namespace tensorway::weights
