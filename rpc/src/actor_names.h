#pragma once

#include <map>

#include "references/ledger.h"

namespace tensorway::rpc::detail {

class AgentCore;

/// The actors that this worker keeps alive under a name. Owned by the progress lock.
class ActorNames {
 public:
  using Table = std::map<std::string, Reference, std::less<>>;

  explicit ActorNames(AgentCore& agent) : agent_(agent) {}

  /// Returns false if another actor has the name. One whose constructor has failed gives way.
  bool claim(std::string_view name, const RecordPtr& actor);
  /// Null if there is none.
  [[nodiscard]] const Reference* find(std::string_view name) const;
  bool release(std::string_view name);
  void close();

  [[nodiscard]] const Table& table() const { return table_; }

 private:
  AgentCore& agent_;
  Table table_;
};

/// The error for the actor that could not claim `name`.
Error name_taken(std::string_view name, std::string_view worker);

}  // namespace tensorway::rpc::detail
