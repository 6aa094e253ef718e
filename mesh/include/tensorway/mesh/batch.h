#pragma once

#include <bit>
#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tensorway/backend/wire.h"

// How a batch of commands reaches its ranks, and how they answer.
//
// A rank runs a batch that it gets as `MESH_COMMANDS`, and responds with an `Answer`. For several ranks of a
// host, the controller may instead send one `MESH_RELAY` to one of them, the relay. That sends
// `MESH_COMMANDS` to each, itself included, and responds with their merged answers. If all ranks of one mesh
// answer while others are still busy, it also posts the answers so far as `MESH_PROGRESS`.
//
// If a relay fails, the controller sends the batch to the ranks directly. So a rank may get a batch twice or
// out of order, and its `BatchQueue` restores the order.

namespace tensorway::mesh {

using StreamId = std::uint32_t;
/// Batches are numbered from 1, over all streams, in the order of their commands.
using BatchId = std::uint64_t;
/// Bit `i` stands for the rank `i` after a host's first one.
using RankMask = std::uint64_t;

/// Some of one host's ranks. A host with more than `kCapacity` ranks counts as several.
struct RankSet {
  static constexpr std::uint32_t kCapacity = 64;

  [[nodiscard]] std::uint32_t lowest() const { return host + std::countr_zero(mask); }
  [[nodiscard]] std::vector<std::uint32_t> ranks() const;
  [[nodiscard]] RankMask bit_of(std::uint32_t rank) const { return RankMask{1} << (rank - host); }

  /// The host's first rank.
  std::uint32_t host = 0;
  RankMask mask = 0;
};

/// The ranks of a mesh, with one set for each of its hosts, in rising order.
using RanksByHost = std::vector<RankSet>;

/// Zero if there are none on that host.
RankMask mask_on(const RanksByHost& ranks, std::uint32_t host);

/// What goes with a batch's commands to one host.
struct BatchHeader {
  /// Throws `InvalidMessage`.
  static BatchHeader read(Bytes bytes);
  [[nodiscard]] std::string write() const;
  [[nodiscard]] bool needs_relay() const { return previous.size() > 1; }
  /// The header with which `rank`, one of the targets, gets the batch.
  [[nodiscard]] BatchHeader for_rank(std::uint32_t rank) const;

  BatchId batch = 0;
  StreamId stream = 0;
  /// The host has answered all of this stream's batches before this one, so they will not be sent again.
  BatchId oldest_unanswered = 0;
  RankSet targets{};
  /// For each target in rising order, the batch of this stream that it must run just before, or 0.
  std::vector<BatchId> previous{};
  /// For a relay: the targets in each mesh that the batch has commands for.
  std::vector<RankMask> meshes{};
  /// For each local tensor that travels with the batch, the ranks that get it.
  std::vector<RankMask> constants{};
};

/// What a rank says about one command. Most commands succeed without any report.
struct Report {
  enum class Kind : std::uint8_t {
    kError,          ///< `data` is the error's text.
    kPoisonedInput,  ///< Only of a `kSend`, which thereby hands on an earlier failure.
    kValue,          ///< `data` is a small result for the command's future.
  };

  auto operator<=>(const Report&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0

  std::uint64_t command = 0;
  Kind kind = Kind::kError;
  std::string data{};
};

/// Says that some ranks of a host have run a batch.
struct Answer {
  /// Throws `InvalidMessage`.
  static Answer read(Bytes bytes);
  [[nodiscard]] std::string write() const;
  /// `other` is for the same batch and host.
  void merge(const Answer& other);

  BatchId batch = 0;
  RankSet ranks{};
  /// Each with the ranks that have made it.
  std::map<Report, RankMask> reports{};
};

}  // namespace tensorway::mesh
