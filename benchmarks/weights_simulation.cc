// Simulates one update of 1,024 subscribers to a model of 1 TB, with the real planner and choice of relays.
//
// No bytes move. Each host has a full-duplex link, of which each of its transfers gets an equal share, used
// or not. A relay stays a chunk and a round trip behind its source. CPUs, memory and switches never limit.

#include <algorithm>
#include <cstdio>
#include <deque>
#include <list>

#include "tensorway/weights/planner.h"
#include "tensorway/weights/rank_fetcher.h"

namespace tensorway::weights {
namespace {

constexpr double kLinkBytesPerSecond = 400e9 / 8;
constexpr double kRoundTripSeconds = 100e-6;
constexpr double kStepSeconds = 0.005;
constexpr std::int64_t kLayers = 186;
constexpr std::int64_t kHidden = 16'384;
constexpr std::size_t kRanks = 128;
constexpr std::size_t kRanksPerHost = 8;
constexpr std::size_t kSubscribers = 1024;

/// Part `index` of `parts` of each of the model's matrices: by rows for FSDP, and as Megatron cuts them for
/// tensor parallelism.
std::vector<Array> model_part(std::int64_t index, std::int64_t parts, bool tensor_parallel) {
  std::vector<Array> arrays;
  const auto add = [&](std::int64_t rows, std::int64_t columns, std::size_t parallel_dim) {
    const std::size_t dim = tensor_parallel ? parallel_dim : 0;
    Box box{{0, 0}, {rows, columns}};
    box.shape[dim] /= parts;
    box.offset[dim] = index * box.shape[dim];
    // The planner only compares addresses.
    const Buffer memory{reinterpret_cast<void*>(arrays.size() + 1)};
    arrays.push_back({{std::to_string(arrays.size()), "bfloat16", {Format::kBFloat16, 2}, {rows, columns}},
                      box,
                      memory,
                      row_major_strides(box.shape, 2)});
  };
  for (std::int64_t layer = 0; layer < kLayers; ++layer) {
    for (const std::size_t dim : {0, 0, 0, 1}) add(kHidden, kHidden, dim);
    for (int projection = 0; projection < 2; ++projection) add(2 * kHidden, kHidden, 0);
    add(kHidden, 2 * kHidden, 1);
  }
  return arrays;
}

/// Engines of `parallelism` subscribers, one engine to a host.
class Simulation {
 public:
  Simulation(const Catalog& catalog, std::size_t parallelism)
      : parallelism_(parallelism), hosts_(kSubscribers / parallelism), progress_(kSubscribers * kRanks) {
    for (std::size_t part = 0; part < parallelism; ++part) {
      for (const Selection& selection :
           plan_fetch(catalog, model_part(part, parallelism, true), "elsewhere")) {
        Group& group = groups_.emplace_back(Group{RelayTree(groups_.size() + 1)});
        for (const Chunk& chunk : selection) group.bytes += chunk.packed_bytes();
        model_bytes_ += group.bytes;
        for (std::size_t host = 0; host < hosts_; ++host)
          group.tree.add(host * parallelism + part, std::to_string(host), RelayTree::Reach::kAnyHost);
      }
    }
  }

  void run() {
    std::mt19937 random(1);
    for (std::size_t subscriber = 0; subscriber < kSubscribers; ++subscriber) {
      const std::size_t first = random();
      for (std::size_t step = 0; step < kRanks; ++step)
        ranks_left_[subscriber].push_back((first + step) % kRanks);
    }
    for (std::size_t thread = 0; thread < kMaxFetchThreads; ++thread) {
      for (std::size_t subscriber = 0; subscriber < kSubscribers; ++subscriber) start_next(subscriber);
    }
    double seconds = 0;
    for (; !transfers_.empty(); seconds += kStepSeconds) step();
    const double bound = model_bytes_ / kLinkBytesPerSecond;
    std::printf("%5zu %11zu %10.1f %8.1f %15.0f %14.2f\n", hosts_, parallelism_, seconds, bound,
                bound * hosts_ * kRanksPerHost / kRanks, published_bytes_ / model_bytes_);
  }

 private:
  /// The subscribers with one selection from one rank.
  struct Group {
    RelayTree tree;
    double bytes = 0;
  };

  struct Transfer {
    std::size_t subscriber;
    std::size_t rank;
    std::optional<RelayTree::Id> relay;
    std::size_t from_host;
    std::size_t to_host;
  };

  Group& group_of(std::size_t subscriber, std::size_t rank) {
    return groups_[subscriber % parallelism_ * kRanks + rank];
  }

  void start_next(std::size_t subscriber) {
    std::deque<std::size_t>& left = ranks_left_[subscriber];
    if (left.empty()) return;
    const std::size_t rank = left.front();
    left.pop_front();
    const std::optional<RelayTree::Id> relay = group_of(subscriber, rank).tree.assign(subscriber, 1, 0);
    if (!relay) published_bytes_ += group_of(subscriber, rank).bytes;
    transfers_.push_back({subscriber, rank, relay,
                          relay ? *relay / parallelism_ : hosts_ + rank / kRanksPerHost,
                          subscriber / parallelism_});
  }

  void step() {
    std::vector<int> sending(hosts_ + kRanks / kRanksPerHost);
    std::vector<int> receiving(hosts_);
    for (const Transfer& transfer : transfers_) {
      ++sending[transfer.from_host];
      ++receiving[transfer.to_host];
    }
    std::vector<std::size_t> idle;
    // A relay's transfer began before those that it serves, so it moves first.
    transfers_.remove_if([&](const Transfer& transfer) {
      Group& group = group_of(transfer.subscriber, transfer.rank);
      const double rate =
          kLinkBytesPerSecond / std::max(sending[transfer.from_host], receiving[transfer.to_host]);
      double& progress = progress_[transfer.subscriber * kRanks + transfer.rank];
      double reached = progress + rate * kStepSeconds;
      if (transfer.relay) {
        const double at_relay = progress_[*transfer.relay * kRanks + transfer.rank];
        if (at_relay < group.bytes)
          reached = std::min(reached, at_relay - kMaxChunkBytes - rate * kRoundTripSeconds);
      }
      progress = std::max(progress, reached);
      if (progress < group.bytes) return false;
      group.tree.finish(transfer.subscriber);
      idle.push_back(transfer.subscriber);
      return true;
    });
    for (const std::size_t subscriber : idle) start_next(subscriber);
  }

  const std::size_t parallelism_;
  const std::size_t hosts_;
  /// By part of the model, then by rank.
  std::vector<Group> groups_;
  /// Bytes that have arrived, by subscriber, then by rank.
  std::vector<double> progress_;
  std::vector<std::deque<std::size_t>> ranks_left_{kSubscribers};
  std::list<Transfer> transfers_;
  double model_bytes_ = 0;
  double published_bytes_ = 0;
};

}  // namespace
}  // namespace tensorway::weights

int main() {
  using namespace tensorway::weights;
  std::vector<Catalog> by_rank;
  for (std::size_t rank = 0; rank < kRanks; ++rank)
    by_rank.push_back(catalog_of(model_part(rank, kRanks, false)));
  const Catalog catalog = merge_catalogs(by_rank);
  std::printf("SIMULATED: 1 TB from %zu FSDP ranks on %zu hosts to %zu subscribers, on links of 400 Gb/s\n",
              kRanks, kRanks / kRanksPerHost, kSubscribers);
  std::puts("hosts parallelism expected_s  bound_s without_relay_s trainer_copies");
  for (const std::size_t parallelism : {8, 1}) Simulation(catalog, parallelism).run();
}
