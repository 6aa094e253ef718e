#pragma once

#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// The handler of `MESH_RELAY`: passes a batch on to its targets, and returns. It responds once all have
/// answered, or with an error as soon as one cannot. It needs neither the GIL nor any of this rank's streams.
void relay_batch(rpc::Agent& agent, const rpc::Message& request, rpc::Responder& responder);

}  // namespace tensorway::mesh
