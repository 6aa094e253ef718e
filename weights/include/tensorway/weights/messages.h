#pragma once

#include "tensorway/weights/codec.h"
#include "tensorway/weights/relay_tree.h"
#include "tensorway/weights/shared_memory.h"

// The protocol. A message is one of these structs in a pipe's metadata, and at most one buffer: its body.
//
//   rank       -> directory  Join, then Report after each change    <- Status, also unasked when it changes
//   subscriber -> directory  Report                                 <- the same
//                            GetCatalog                             <- CatalogReply
//   subscriber -> rank       Acquire                                <- Acquired or Gone
//                            Select, once; Locate                   <- Source
//                            Release
//   subscriber -> source     Fetch, several at a time               <- Payload or Gone, in any order
//                            Ping                                   <- Pong
//
// Any request may get a Refusal. A subscriber that gives up on a request closes the pipe.
//
// A rank that closes says so in a Report. Status then names the last version, each subscriber fetches that
// unasked, and the rank goes once Status awaits no subscriber.

namespace tensorway::weights {

/// The first four bytes of every message. The last changes with the protocol.
inline constexpr std::uint32_t kProtocol = 0x02'57'57'54;

enum class Kind : std::uint8_t {
  kRefusal,
  kJoin,
  kReport,
  kStatus,
  kGetCatalog,
  kCatalogReply,
  kAcquire,
  kAcquired,
  kGone,
  kSelect,
  kLocate,
  kSource,
  kRelease,
  kFetch,
  kPayload,
  kPing,
  kPong,
};

template <Kind TheKind>
struct Signal {
  static constexpr Kind kKind = TheKind;
};
using GetCatalog = Signal<Kind::kGetCatalog>;
/// The source does not have that version, or no longer.
using Gone = Signal<Kind::kGone>;
/// Ends the lease of an `Acquire`. After a `Locate` it also says that the subscriber has all chunks.
using Release = Signal<Kind::kRelease>;
using Ping = Signal<Kind::kPing>;
using Pong = Signal<Kind::kPong>;

struct Refusal {
  static constexpr Kind kKind = Kind::kRefusal;
  ErrorKind kind = ErrorKind::kInvalidMessage;
  std::string reason;
  static auto fields(auto& self) { return std::tie(self.kind, self.reason); }
};

/// The body is the rank's own catalog.
struct Join {
  static constexpr Kind kKind = Kind::kJoin;
  std::uint32_t rank = 0;
  std::uint32_t world_size = 0;
  /// The run that it has joined before, or 0.
  std::uint64_t run = 0;
};

/// The versions that a rank holds, or the one that a subscriber's arrays have.
struct Report {
  static constexpr Kind kKind = Kind::kReport;
  std::uint64_t serial = 0;
  /// Oldest first.
  std::vector<Version> versions{};
  /// Of a rank: the version that it published before its last.
  Version previous = 0;
  /// Of a subscriber: the run that its version is of.
  std::uint64_t run = 0;
  /// Of a rank: whether it will publish no more.
  std::uint8_t closing = 0;
  /// Of a subscriber that fetches the last version: the bytes that it has received, which show progress.
  std::int64_t received = 0;
  /// Of a subscriber: the run from which it needs nothing more.
  std::uint64_t finished_run = 0;
  static auto fields(auto& self) {
    return std::tie(self.serial, self.versions, self.previous, self.run, self.closing, self.received,
                    self.finished_run);
  }
};

struct Status {
  static constexpr Kind kKind = Kind::kStatus;
  /// Of the last `Report` that the directory has had from this peer.
  std::uint64_t serial = 0;
  /// Random for each directory. Versions of different runs have nothing to do with each other.
  std::uint64_t run = 0;
  /// The newest version that every rank holds.
  Version newest = 0;
  /// Whether all ranks have joined and agree, so that there is a catalog.
  std::uint8_t has_catalog = 0;
  /// What the ranks disagree on, if anything.
  std::string conflict;
  /// Which rank is furthest behind, for the message of a time-out.
  std::string laggard;
  /// Whether `newest` is the run's last version, because a rank is closing.
  std::uint8_t is_last = 0;
  /// For a rank that is closing: whether a subscriber has yet to fetch the last version, and a count that
  /// rises while one does.
  std::uint8_t awaits_subscribers = 0;
  std::uint64_t progress = 0;
  static auto fields(auto& self) {
    return std::tie(self.serial, self.run, self.newest, self.has_catalog, self.conflict, self.laggard,
                    self.is_last, self.awaits_subscribers, self.progress);
  }
};

/// The body is the catalog.
struct CatalogReply {
  static constexpr Kind kKind = Kind::kCatalogReply;
  std::uint64_t run = 0;
};

/// Leases a version: the rank keeps it until `Release`, if its bound on memory allows.
struct Acquire {
  static constexpr Kind kKind = Kind::kAcquire;
  std::uint64_t rank_id = 0;
  Version version = 0;
};

struct Acquired {
  static constexpr Kind kKind = Kind::kAcquired;
  SharedMemory::Address memory;
};

/// Where to fetch chunks.
struct Source {
  static constexpr Kind kKind = Kind::kSource;
  /// Of a relay. Empty for the rank itself.
  std::string url;
  /// The relay's `ChunkStore::id` for this rank.
  std::uint64_t store = 0;
  static auto fields(auto& self) { return std::tie(self.url, self.store); }
};

/// The body is the subscriber's selection, and the rest says how it relays.
struct Select {
  static constexpr Kind kKind = Kind::kSelect;
  Source relay;
  std::string host;
  RelayTree::Reach reach = RelayTree::Reach::kNobody;
  static auto fields(auto& self) { return std::tie(self.relay, self.host, self.reach); }
};

/// Asks for a source of the leased version. See `RelayTree::assign`.
struct Locate {
  static constexpr Kind kKind = Kind::kLocate;
  Version base = 0;
};

struct Fetch {
  static constexpr Kind kKind = Kind::kFetch;
  std::uint64_t store = 0;
  std::uint32_t rank = 0;
  std::uint32_t chunk = 0;
  Version version = 0;
  /// The version of this chunk that the subscriber has.
  Version base = 0;
};

/// The body is a delta from `base`, or if that is 0 the packed chunk.
struct Payload {
  static constexpr Kind kKind = Kind::kPayload;
  std::uint32_t chunk = 0;
  Version base = 0;
  /// Of the packed chunk, as the rank computed it.
  std::uint64_t checksum = 0;
  static auto fields(auto& self) { return std::tie(self.chunk, self.base, self.checksum); }
};

/// One that has arrived.
struct Message {
  /// Throws `InvalidMessage` if it is of another protocol.
  static Message parse(Bytes metadata) {
    WireReader in(metadata);
    if (metadata.size() <= sizeof kProtocol || in.get<std::uint32_t>() != kProtocol)
      throw InvalidMessage("the peer does not speak this release's protocol for weights");
    const auto kind = in.get<Kind>();
    return {kind, {in.rest().begin(), in.rest().end()}};
  }

  /// Throws `InvalidMessage` if it is anything else.
  template <typename T>
  [[nodiscard]] T as() const {
    if (kind != T::kKind) throw InvalidMessage("a message about weights has come out of turn");
    return decode<T>(fields);
  }

  Kind kind;
  std::vector<std::byte> fields;
  Buffer body{};
};

template <typename T>
std::string metadata_of(const T& message) {
  return encode(kProtocol) + encode(T::kKind) + encode(message);
}

}  // namespace tensorway::weights
