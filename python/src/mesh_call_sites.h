#pragma once

#include <map>
#include <vector>

#include "interpreter.h"

namespace tensorway::python {

/// Gives an id to each Python stack that issues commands, so that a traceback is formatted only when a
/// command fails. Under the GIL.
class CallSites {
 public:
  std::uint32_t current() {
    stack_.clear();
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame && stack_.size() < kMaxFrames) {
      auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      // The frame keeps its code alive.
      const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
      stack_.emplace_back(code.ptr(), last_instruction(raw));
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    const auto [entry, fresh] = numbers_.try_emplace(stack_, static_cast<std::uint32_t>(stacks_.size()));
    if (fresh) {
      for (const Frame& kept : stack_) Py_INCREF(kept.first);
      stacks_.push_back(&entry->first);
    }
    return entry->second;
  }

  /// The (code, line) of each frame, innermost first.
  [[nodiscard]] py::list frames(std::uint32_t call_site) const {
    py::list frames;
    for (const auto& [code, offset] : *stacks_.at(call_site))
      frames.append(
          py::make_tuple(py::handle(code), PyCode_Addr2Line(reinterpret_cast<PyCodeObject*>(code), offset)));
    return frames;
  }

 private:
  using Frame = std::pair<PyObject*, int>;
  static constexpr std::size_t kMaxFrames = 64;

  /// The instruction's offset in bytes. Finding its line instead would take time in proportion to the
  /// function's length.
  static int last_instruction(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
    return PyFrame_GetLasti(frame);
#else
    return frame->f_lasti * static_cast<int>(sizeof(_Py_CODEUNIT));
#endif
  }

  std::vector<Frame> stack_;
  std::map<std::vector<Frame>, std::uint32_t> numbers_;
  std::vector<const std::vector<Frame>*> stacks_;
};

}  // namespace tensorway::python
