#pragma once

#include "interpreter.h"
#include "tensorway/torch/detail/reply.h"

// Serves the calls whose functions return a generator or a coroutine. All under the GIL, in the handler. Both
// functions move from `reply`, unless they throw.

namespace tensorway::python {

bool is_coroutine(py::handle object);

/// Runs `coroutine` on the worker's event loop, and answers with its result. `by_name` is as for `answer`.
void serve_coroutine(rpc::detail::Reply& reply, py::handle coroutine, bool by_name);

/// Streams the items of an iterator or an async iterator. Raises `TypeError` for anything else.
void serve_stream(rpc::detail::Reply& reply, py::handle items);

void bind_resumable(py::module_& module);

}  // namespace tensorway::python
