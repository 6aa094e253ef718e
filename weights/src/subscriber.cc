#include "tensorway/weights/subscriber.h"

#include <algorithm>

#include "tensorway/detail/storage_hold.h"
#include "tensorway/network.h"
#include "tensorway/weights/overlap.h"
#include "tensorway/weights/planner.h"

namespace tensorway::weights {
namespace {

ChunkStore::Targets checked_targets(std::vector<Array> targets) {
  check_arrays(targets);
  check_no_overlap(targets);
  return std::make_shared<const std::vector<Array>>(std::move(targets));
}

/// Whether the trainer may have moved on, or come back, by the next attempt.
bool is_transient(const Error& error) {
  return error.kind() == ErrorKind::kPeerLost || error.kind() == ErrorKind::kClosed ||
         error.kind() == ErrorKind::kCancelled;
}

/// The URL at which this subscriber reaches a rank, given that of the directory.
std::string reachable_url(const Rank& rank, std::size_t index, const std::string& directory_url) {
  if (index == 0) return directory_url;
  const Url url = Url::parse(rank.url);
  return is_wildcard(url.host) ? Url::of(url.scheme, host_in(directory_url), url.port).text() : rank.url;
}

}  // namespace

Subscriber::Subscriber(Context& context, std::string url, std::vector<Array> targets, bool in_place)
    : context_(context),
      url_(std::move(url)),
      in_place_(in_place),
      targets_(checked_targets(std::move(targets))),
      directory_(context, url_,
                 {.on_lost = [this] { unmap_snapshots(); },
                  .on_last_version = [this](std::uint64_t run) { on_last_version(run); }}) {}

Subscriber::~Subscriber() {
  closed_ = true;
  {
    const std::lock_guard lock(last_fetch_mutex_);
    if (last_fetch_.valid()) last_fetch_.wait();
  }
  context_.close();
}

void Subscriber::set_targets(std::vector<Array> targets, const StopCheck& check) {
  ChunkStore::Targets checked = checked_targets(std::move(targets));
  const auto lock = lock_checking(mutex_, check);
  drop_plan();
  targets_ = std::move(checked);
  set_version(0, 0);
}

Version Subscriber::update(Version wanted, Timeout timeout, const StopCheck& check) {
  struct Counted {
    std::atomic<int>& count;
    ~Counted() { --count; }
  } const counted{updates_};
  ++updates_;
  return advance(wanted, /*commits=*/true, timeout, check);
}

Version Subscriber::prefetch(Version wanted, const StopCheck& check) {
  return advance(wanted, /*commits=*/false, {}, check);
}

Version Subscriber::advance(Version wanted, bool commits, Timeout timeout, const StopCheck& interrupt) {
  const Clock::time_point began = Clock::now();
  // Why the last attempt failed.
  std::string setback;
  // When to stop trying to reach a rank that is in touch with the directory.
  constexpr Clock::time_point kNever = Clock::time_point::max();
  Clock::time_point give_up = kNever;
  const StopCheck check = [&] {
    interrupt();
    if (!timeout || Clock::now() - began < *timeout) return;
    const DirectoryClient::State state = directory_.state();
    const std::string cause = state.failure                                        ? state.failure->what()
                              : state.status.run == 0                              ? "it has not answered"
                              : state.status.newest < std::max<Version>(wanted, 1) ? state.status.laggard
                              : setback.empty() ? "the update was still under way"
                                                : setback;
    throw TimedOut("timed out waiting for weights from " + url_ + ": " + cause);
  };
  // With a version at hand, a trainer that is frozen or cut off is not waited for.
  const bool can_answer = staged_ >= std::max<Version>(wanted, 1) || (wanted == 0 && version_ != 0);
  Clock::duration patience = context_.config().peer_timeout / 10;
  if (timeout) patience = std::min<Clock::duration>(patience, *timeout / 2);
  directory_.synchronize(can_answer ? Timeout(patience) : Timeout(), check);
  const std::uint64_t writes_before = writes_begun_;
  for (;; check()) {
    const std::uint64_t generation = directory_.state().generation;
    bool left_mixed = false;
    try {
      const auto lock = lock_checking(mutex_, check);
      if (const std::optional<Version> version = try_advance({wanted, commits, check, interrupt}))
        return *version;
      give_up = kNever;
      left_mixed = commits && writes_begun_ != writes_before && version_ == 0;
    } catch (const Error& error) {
      if (!is_transient(error)) throw;
      interrupt();
      ++traffic_.retries;
      setback = error.what();
      if (error.kind() == ErrorKind::kCancelled) {
        give_up = kNever;
      } else if (give_up == kNever) {
        give_up = Clock::now() + context_.config().connect_timeout;
      } else if (Clock::now() > give_up) {
        throw PeerLost("a rank of the trainer at " + url_ + " is running, but cannot be reached from here (" +
                       setback + "); set TENSORWAY_INTERFACE there");
      }
    }
    if (left_mixed)
      throw PeerLost("the trainer at " + url_ + " was lost during an update in place: " + setback);
    directory_.wait_for_change(generation);
  }
}

std::optional<Version> Subscriber::try_advance(const Request& request) {
  const DirectoryClient::State state = directory_.state();
  state.raise_if_refused();
  const Status& status = state.status;
  // A plan for an earlier run goes, with what it has staged, as soon as there is a later one.
  if (plan_ && status.run != 0 && status.run != plan_->run) drop_plan();
  if (!plan_ && status.has_catalog != 0) make_plan(status.run, request.check);

  // The number that the targets have counts only within the run that the directory vouches for.
  const Version held = status.run == run_ ? version_.load() : 0;
  const Version staged = staged_;
  const Version best = std::max({status.newest, held, staged});
  if (best < std::max<Version>(request.wanted, 1))
    return request.wanted == 0 && version_ != 0 ? std::optional(version_.load()) : std::nullopt;
  if (best == held || (in_place_ && !request.commits)) return best;
  if (best != staged) stage(best, request.check);
  if (request.commits) commit(request);
  return best;
}

void Subscriber::make_plan(std::uint64_t run, const StopCheck& check) {
  Connection connection(context_, url_);
  connection.send(GetCatalog{});
  const Message reply = connection.receive(check);
  if (reply.as<CatalogReply>().run != run) throw Cancelled("the trainer has been restarted");
  Catalog catalog = parse_catalog(reply.body.bytes());
  for (std::size_t rank = 0; rank < catalog.ranks.size(); ++rank)
    catalog.ranks[rank].url = reachable_url(catalog.ranks[rank], rank, url_);
  const auto store = std::make_shared<ChunkStore>(
      context_, targets_, plan_fetch(catalog, *targets_, own_host(context_.config(), url_)), in_place_,
      traffic_);
  plan_ = std::make_unique<Plan>(Plan{run, store});
  // Each subscriber starts at another rank, so that all ranks send from the start.
  for (std::size_t step = 0, first = random_id() / 2; step < catalog.ranks.size(); ++step) {
    const std::uint32_t rank = (first + step) % catalog.ranks.size();
    if (!store->selection(rank).empty())
      plan_->fetchers.emplace_back(context_, rank, catalog.ranks[rank], *store, traffic_);
  }
  const std::lock_guard lock(shared_mutex_);
  relayed_store_ = store;
}

void Subscriber::drop_plan() {
  plan_.reset();
  staged_ = 0;
  const std::lock_guard lock(shared_mutex_);
  relayed_store_.reset();
}

void Subscriber::stage(Version version, const StopCheck& check) {
  std::vector<RankFetcher*> remote;
  bool writes = false;
  try {
    for (RankFetcher& fetcher : plan_->fetchers) fetcher.request(version);
    std::string warning;
    Failure gone;
    for (RankFetcher& fetcher : plan_->fetchers) {
      try {
        fetcher.acquire(check, warning);
      } catch (const Cancelled& error) {
        // The other ranks' answers are read too, so that their connections can be kept.
        gone = error;
      }
    }
    if (gone) gone->raise();
    // Only now, so that a prefetched version can still be written if a rank does not answer.
    staged_ = 0;
    for (RankFetcher& fetcher : plan_->fetchers) {
      fetcher.replace_pin();
      if (!fetcher.pinned()) remote.push_back(&fetcher);
    }
    warn(warning);
    const Select self = remote.empty() ? Select{} : describe_relay();
    if (in_place_ && !remote.empty()) {
      wait_for_streams(*targets_, context_.registry(), check);
      writes = true;
      begin_writing();
    }
    // At most 16 chunks are under way, or 6 in place, which bounds the memory for them here and at relays.
    const std::size_t threads = in_place_ ? 3 : kMaxFetchThreads;
    const std::size_t window = remote.size() > threads / 2 ? 2 : 4;
    parallel_for(remote.size(), threads, check,
                 [&](std::size_t index, const StopCheck& stop) { remote[index]->fetch(self, window, stop); });
  } catch (...) {
    for (RankFetcher& fetcher : plan_->fetchers) {
      fetcher.abandon();
      if (staged_ == 0) fetcher.unpin();
    }
    if (writes) note_writes();
    throw;
  }
  staged_ = version;
}

void Subscriber::commit(const Request& request) {
  wait_for_streams(*targets_, context_.registry(), request.check);
  std::vector<std::pair<const RankFetcher*, std::uint32_t>> chunks;
  for (const RankFetcher& fetcher : plan_->fetchers) {
    if (in_place_ && !fetcher.pinned()) continue;
    for (std::uint32_t chunk = 0; chunk < fetcher.chunk_count(); ++chunk)
      chunks.emplace_back(&fetcher, chunk);
  }
  // The last chance to stop. From here on only a GPU that fails can keep the version from being whole.
  request.interrupt();
  begin_writing();
  parallel_for(chunks.size(), context_.config().copy_threads,
               [&](std::size_t index) { chunks[index].first->commit(chunks[index].second, *targets_); });
  note_writes();
  for (RankFetcher& fetcher : plan_->fetchers) fetcher.unpin();
  set_version(plan_->run, staged_.exchange(0));
}

void Subscriber::begin_writing() {
  ++writes_begun_;
  version_ = 0;
  note_writes();
}

void Subscriber::note_writes() const {
  for (const Array& target : *targets_) detail::note_write(target.memory.owner);
}

void Subscriber::set_version(std::uint64_t run, Version version) {
  run_ = run;
  version_ = version;
  directory_.report([&](Report& report) {
    report.versions = {version};
    report.run = run;
  });
}

void Subscriber::on_last_version(std::uint64_t run) {
  const std::lock_guard lock(last_fetch_mutex_);
  if (closed_ || std::exchange(last_fetch_run_, run) == run) return;
  last_fetch_ = std::async(std::launch::async, [this, run] { fetch_last_version(run); });
}

void Subscriber::fetch_last_version(std::uint64_t run) {
  constexpr std::chrono::milliseconds kProgressInterval{200};
  Clock::time_point reported = Clock::now();
  const StopCheck check = [&] {
    const Status status = directory_.state().status;
    if (closed_ || status.run != run || status.is_last == 0) throw Closed("the trainer has closed");
    if (Clock::now() - reported < kProgressInterval) return;
    reported = Clock::now();
    directory_.report([&](Report& report) { report.received = traffic_.bytes_received; });
  };
  try {
    // In place, only an `update` may write.
    for (; in_place_ && updates_ > 0; check()) std::this_thread::sleep_for(kCheckInterval);
    if (!in_place_) prefetch(directory_.state().status.newest, check);
  } catch (const std::exception&) {
    // The trainer must not wait for a subscriber that cannot fetch.
  }
  directory_.report([&](Report& report) { report.finished_run = run; });
}

Select Subscriber::describe_relay() {
  const Config& config = context_.config();
  if (!server_) {
    host_ = own_host(config, url_);
    server_.emplace(context_, listen_url(config, own_address(config, url_)));
    server_->start(
        {.on_message = [this](const Peer& peer, const Message& message) { relay(peer, message); }});
  }
  using enum RelayTree::Reach;
  const std::string address = host_in(server_->url());
  const bool on_loopback = address.starts_with("127.") || address == "::1";
  return {{server_->url()}, host_, !plan_->store->can_relay() ? kNobody : on_loopback ? kLoopback : kAnyHost};
}

void Subscriber::relay(const Peer& peer, const Message& message) {
  const auto request = message.as<Fetch>();
  std::unique_lock lock(shared_mutex_);
  const std::shared_ptr<ChunkStore> store = relayed_store_;
  lock.unlock();
  store ? store->serve(peer, request) : peer->send(Gone{});
}

void Subscriber::unmap_snapshots() {
  // If an update is under way, the next attempt to dial the directory comes here again.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !plan_) return;
  for (RankFetcher& fetcher : plan_->fetchers) fetcher.unmap();
}

void Subscriber::warn(const std::string& warning) {
  const std::lock_guard lock(shared_mutex_);
  if (!warning.empty() && !std::exchange(warned_, true)) warning_ = warning;
}

std::string Subscriber::take_warning() {
  const std::lock_guard lock(shared_mutex_);
  return std::exchange(warning_, {});
}

std::map<std::string, std::int64_t> Subscriber::metrics() const {
  const Status status = directory_.state().status;
  const Version held = status.run == run_ ? version_.load() : 0;
  return {{"version", version_},
          {"newest_version", status.newest},
          {"lag", std::max<Version>(status.newest - held, 0)},
          {"bytes_received", traffic_.bytes_received},
          {"bytes_from_relays", traffic_.bytes_from_relays},
          {"bytes_from_shared_memory", traffic_.bytes_from_shared_memory},
          {"bytes_relayed", traffic_.bytes_relayed},
          {"bytes_saved", traffic_.bytes_saved},
          {"retries", traffic_.retries}};
}

}  // namespace tensorway::weights
