#pragma once

#include "hello.h"
#include "worker_table.h"

namespace tensorway::rpc::detail {

/// What one worker of an open group tells another about a third.
struct MemberRecord {
  enum class State : std::uint8_t { kAlive, kLeft, kLost, kLeaving };

  WorkerInfo info;
  Seniority seniority;
  State state = State::kAlive;
  /// As in `Peer`.
  std::string loss_reason;
  std::string fatal_error;

  static void write(WireWriter& out, const Peer& peer) {
    const State state = peer.present               ? (peer.left ? State::kLeaving : State::kAlive)
                        : peer.loss_reason.empty() ? State::kLeft
                                                   : State::kLost;
    out.put_text(peer.info.name).put(peer.info.id).put_text(peer.info.url).put(peer.seniority()).put(state);
    out.put_text(peer.loss_reason).put_text(peer.fatal_error);
  }

  /// Throws `InvalidMessage`, or `InvalidArgument` for a malformed name.
  static std::vector<MemberRecord> read_all(std::string_view bytes) {
    std::vector<MemberRecord> records;
    for (WireReader in(std::as_bytes(std::span(bytes))); !in.rest().empty();) {
      const MemberRecord& record =
          records.emplace_back(MemberRecord{{in.get_text(), in.get<WorkerId>(), in.get_text()},
                                            in.get<Seniority>(),
                                            in.get<State>(),
                                            in.get_text(),
                                            in.get_text()});
      check_worker_name(record.info.name);
      if (record.seniority.incarnation == 0 || record.state > State::kLeaving ||
          record.info.url.size() > kMaxUrlBytes ||
          (record.state == State::kLost) == record.loss_reason.empty())
        throw InvalidMessage("its list of members is malformed");
    }
    return records;
  }
};

}  // namespace tensorway::rpc::detail
