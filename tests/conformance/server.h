#pragma once

#include <thread>

#include "tensorway/conformance/suite.h"
#include "tensorway/tensorway.h"

namespace tensorway::test {

/// Serves the conformance suite on a thread of this process.
class Server {
 public:
  explicit Server(Context& context)
      : listener_(context.listen()),
        thread_([this, &context] { conformance::serve(context, listener_, builtin_registry()); }) {}
  ~Server() { listener_.close(); }

  [[nodiscard]] const std::string& url() const { return listener_.url(); }

 private:
  Listener listener_;
  std::jthread thread_;
};

}  // namespace tensorway::test
