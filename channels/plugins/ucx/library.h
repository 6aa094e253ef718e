#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>
#include <string_view>

#include "tensorway/config.h"
#include "tensorway/error.h"

// What UCX keeps for the whole process. All of it may block, and any thread may use it, without the lock.
namespace tensorway::ucx {

/// Routes UCX's log through `LogCapture`, and removes the signal handlers and memory hooks that loading it
/// has installed. Comes once, before all else.
void configure_library();

/// While it lasts, UCX prints nothing on this thread unless its own variables ask for a log.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();

  /// Adds the first error that UCX would have printed, which says more than its status does.
  [[nodiscard]] std::string explain(std::string_view what, ucs_status_t status) const;
  /// Throws `InvalidArgument` unless `status` is a success.
  void check(std::string_view what, ucs_status_t status) const;

 private:
  mutable std::string first_error_;
  std::string* const outer_;
};

/// The UCP context for a peer at `peer_address`, as a `Connection` gives it. All pipes that take the same
/// way share one, and it ends with the last of them. Throws `InvalidArgument`.
std::shared_ptr<ucp_context> context_towards(const std::string& peer_address, const Config& config);

}  // namespace tensorway::ucx
