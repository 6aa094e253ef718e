#include "tensorway/weights/overlap.h"

#include <queue>
#include <set>

#include "strided.h"
#include "tensorway/error.h"

namespace tensorway::weights {
namespace {

/// The bytes of a target, as runs of adjacent ones in the order of their addresses.
class Runs {
 public:
  explicit Runs(const Array& target)
      : target_(&target),
        start_(reinterpret_cast<std::intptr_t>(target.memory.data)),
        run_bytes_(target.tensor.type.width) {
    std::int64_t reach = run_bytes_;
    for (Axis axis : simplest_axes(target.box.shape, target.strides, reach, target.strides, reach)) {
      if (axis.stride < 0) start_ += (axis.length - 1) * axis.stride;
      axis.stride = std::abs(axis.stride);
      if (axis.stride < reach) {
        throw InvalidArgument("the elements of the target of " + label(target.tensor) +
                              " overlap, as those of an expanded view do; give each its own memory");
      }
      if (axis.stride == run_bytes_) {
        run_bytes_ *= axis.length;
      } else {
        axes_.push_back(axis);
        count_ *= axis.length;
      }
      reach += (axis.length - 1) * axis.stride;
    }
    end_ = start_ + reach;
  }

  [[nodiscard]] const Array& target() const { return *target_; }
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t run_bytes() const { return run_bytes_; }
  /// Where the first run starts, and where the last one ends.
  [[nodiscard]] std::pair<Device, std::int64_t> start() const { return {target_->memory.device, start_}; }
  [[nodiscard]] std::pair<Device, std::int64_t> end() const { return {target_->memory.device, end_}; }

  [[nodiscard]] std::int64_t address_of(std::int64_t run) const {
    std::int64_t address = start_;
    for (const Axis& axis : axes_) {
      address += run % axis.length * axis.stride;
      run /= axis.length;
    }
    return address;
  }

 private:
  const Array* target_;
  std::int64_t start_;
  std::int64_t end_;
  std::int64_t run_bytes_;
  std::int64_t count_ = 1;
  std::vector<Axis> axes_;
};

/// Merges the runs of targets whose address ranges meet.
void check_interleaved(std::span<const Runs> targets) {
  // The address of a run, the index of its target, and its own index.
  using Cursor = std::tuple<std::int64_t, std::size_t, std::int64_t>;
  std::priority_queue<Cursor, std::vector<Cursor>, std::greater<>> cursors;
  for (std::size_t index = 0; index < targets.size(); ++index)
    cursors.emplace(targets[index].address_of(0), index, 0);
  const Runs* previous = nullptr;
  std::int64_t previous_end = 0;
  while (!cursors.empty()) {
    const auto [address, index, run] = cursors.top();
    cursors.pop();
    const Runs& runs = targets[index];
    if (previous != nullptr && address < previous_end) {
      throw InvalidArgument("the targets of " + label(previous->target().tensor) + " and " +
                            label(runs.target().tensor) + " overlap; give each its own memory");
    }
    previous = &runs;
    previous_end = address + runs.run_bytes();
    if (run + 1 < runs.count()) cursors.emplace(runs.address_of(run + 1), index, run + 1);
  }
}

}  // namespace

void check_no_overlap(std::span<const Array> targets) {
  std::set<ViewKey> seen;
  std::vector<Runs> all;
  for (const Array& target : targets) {
    if (!target.box.empty() && seen.insert(view_key(target)).second) all.emplace_back(target);
  }
  std::ranges::sort(all, {}, &Runs::start);
  for (std::size_t first = 0, last = 0; first < all.size(); first = last) {
    auto end = all[first].end();
    for (; last < all.size() && all[last].start() < end; ++last) end = std::max(end, all[last].end());
    if (last - first > 1) check_interleaved(std::span(all).subspan(first, last - first));
  }
}

}  // namespace tensorway::weights
