#pragma once

#include "tensorway/rpc/reference.h"

namespace tensorway::python {

/// Lets `Agent::collect_cycles` see into Python values. Takes the GIL itself.
rpc::Tracer python_tracer();

}  // namespace tensorway::python
