#include "tensorway/weights/publisher.h"

#include <algorithm>
#include <limits>

#include "tensorway/network.h"
#include "tensorway/weights/planner.h"

namespace tensorway::weights {
namespace {

Catalog checked_catalog(std::span<const Array> sources) {
  check_arrays(sources);
  Catalog own = catalog_of(sources);
  own.ranks[0].id = random_id();
  return own;
}

/// Where this rank listens.
std::string server_url(const Config& config, const Publisher::Options& options) {
  constexpr std::uint32_t kMaxWorldSize = 1 << 20;
  if (options.rank >= options.world_size || options.world_size > kMaxWorldSize)
    throw InvalidArgument("rank must be below world_size, and that at most 1,048,576");
  if (options.rank == 0) return options.url;
  if (options.url.empty()) throw InvalidArgument("every rank but 0 needs the URL at which rank 0 listens");
  // With a wildcard, this rank is on rank 0's host, and is reached at whichever address that is.
  const std::string host = host_in(options.url);
  return listen_url(config,
                    is_wildcard(host) && config.interface.empty() ? host : own_address(config, options.url));
}

}  // namespace

Publisher::Publisher(Context& context, std::vector<Array> sources, const Options& options)
    : context_(context),
      sources_(std::move(sources)),
      catalog_(checked_catalog(sources_)),
      copies_(plan_snapshot(catalog_, sources_)),
      store_(catalog_.ranks[0].snapshot_bytes),
      snapshot_server_(context, store_, catalog_.ranks[0].id),
      server_(context, server_url(context.config(), options)) {
  url_ = options.rank == 0 ? server_.url() : options.url;
  catalog_.ranks[0].url = server_.url();
  catalog_.ranks[0].host = own_host(context.config(), url_);
  if (options.rank == 0) {
    directory_.emplace(options.world_size, catalog_);
  } else {
    const auto join = [options, body = body_of(encode(catalog_))](Connection& connection, std::uint64_t run) {
      connection.send(Join{options.rank, options.world_size, run}, body);
    };
    directory_client_.emplace(context, url_, DirectoryClient::Hooks{.on_connect = join});
  }
  server_.start({.on_message =
                     [this](const Peer& peer, const Message& message) {
                       if (!directory_ || !directory_->handle(peer, message))
                         snapshot_server_.handle(peer, message);
                     },
                 .on_closed =
                     [this](const Peer& peer) {
                       if (directory_) directory_->forget(peer);
                       snapshot_server_.forget(peer);
                     }});
}

Publisher::~Publisher() { context_.close(); }

void Publisher::set_sources(std::vector<Array> sources, const StopCheck& check) {
  const Catalog own = checked_catalog(sources);
  const auto lock = lock_checking(mutex_, check);
  const auto [given, first] = std::ranges::mismatch(own.tensors, catalog_.tensors);
  if (given != own.tensors.end() || first != catalog_.tensors.end()) {
    throw InvalidArgument(
        "the tensors are no longer those that the publisher was made for, from " +
        label((given != own.tensors.end() ? given : first)->spec) +
        " on; their names, order, types, shapes and ties must stay, so make a new publisher");
  }
  copies_ = plan_snapshot(own, sources);
  sources_ = std::move(sources);
}

Version Publisher::publish(std::optional<Version> version, const StopCheck& check) {
  const auto lock = lock_checking(mutex_, check);
  const Version last = published_;
  if (version ? *version <= last : last == std::numeric_limits<Version>::max()) {
    throw InvalidArgument("a version must be above the last one, which is " + std::to_string(last) +
                          ": got " + std::to_string(version.value_or(last)));
  }
  if (!version) version = last + 1;
  report(check);
  wait_for_streams(sources_, context_.registry(), check);
  store_.add(*version, complete_, [&](std::byte* snapshot) {
    parallel_for(copies_.size(), context_.config().copy_threads, [&](std::size_t index) {
      copy_from_arrays(copies_[index], Form::kSnapshot, snapshot, sources_, context_.registry());
    });
  });
  previous_ = last;
  published_ = *version;
  report(check);
  return *version;
}

void Publisher::finish(const StopCheck& check) {
  if (published_ == 0) return;
  Status seen = tell_directory([](Report& report) { report.closing = 1; }, check).status;
  Clock::time_point progressed = Clock::now();
  while (seen.awaits_subscribers != 0 && Clock::now() - progressed < context_.config().peer_timeout) {
    std::this_thread::sleep_for(kCheckInterval);
    check();
    const Status before = std::exchange(seen, status());
    if (seen.progress != before.progress || seen.newest != before.newest) progressed = Clock::now();
  }
}

DirectoryClient::State Publisher::tell_directory(const std::function<void(Report&)>& change,
                                                 const StopCheck& check) {
  if (directory_) return {directory_->report(change), {}};
  directory_client_->report(change);
  directory_client_->synchronize(context_.config().peer_timeout, check);
  return directory_client_->state();
}

Status Publisher::status() const {
  return directory_ ? directory_->status() : directory_client_->state().status;
}

void Publisher::report(const StopCheck& check) {
  const std::vector<Version> versions = store_.versions();
  const auto set_held = [&](Report& report) {
    report.versions = versions;
    report.previous = previous_;
  };
  const DirectoryClient::State state = tell_directory(set_held, check);
  state.raise_if_refused();
  complete_ = std::max(complete_, state.status.newest);
}

std::map<std::string, std::int64_t> Publisher::metrics() const {
  std::map<std::string, std::int64_t> metrics{{"version", published_},
                                              {"newest_version", status().newest},
                                              {"snapshot_bytes", store_.bytes()},
                                              {"bytes_sent", snapshot_server_.bytes_sent},
                                              {"bytes_saved", snapshot_server_.bytes_saved}};
  if (directory_) {
    const Directory::Audience audience = directory_->audience();
    metrics["subscribers"] = static_cast<std::int64_t>(audience.subscribers);
    metrics["lag"] = audience.lag;
  }
  return metrics;
}

}  // namespace tensorway::weights
