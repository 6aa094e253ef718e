#pragma once

#include "link.h"

namespace tensorway::rpc::detail {

/// Dials the members of an open group that this worker has lost or has only heard of. Nobody calls those, so
/// a group that was split would otherwise stay split. Owned by the progress lock.
class Scout {
 public:
  explicit Scout(AgentCore& agent) : agent_(agent) {}

  /// Tries with growing pauses until a pipe to `url` is admitted. Changes nothing if it is trying already.
  void seek(const std::string& url);
  /// Seeks all in an answer to `kMembers` that this worker has no contact with. Throws `InvalidMessage`.
  void hear_of(Bytes members);
  void forget(const std::string& url);
  void on_link_closed(const Link& link);
  void close();

 private:
  struct Search {
    int attempts = 0;
    /// It either pauses or dials.
    Engine::TimerId pause{};
    const Link* link = nullptr;
  };

  void pause(const std::string& url, Search& search);

  AgentCore& agent_;
  std::map<std::string, Search> searches_;
};

}  // namespace tensorway::rpc::detail
