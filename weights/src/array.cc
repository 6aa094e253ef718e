#include "tensorway/weights/array.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "tensorway/error.h"

namespace tensorway::weights {

bool Box::empty() const { return std::ranges::count(shape, 0) > 0; }

bool Box::fits(const Dims& whole) const {
  if (offset.size() != whole.size() || shape.size() != whole.size()) return false;
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    if (offset[dim] < 0 || shape[dim] < 0 || shape[dim] > whole[dim] - offset[dim]) return false;
  }
  return true;
}

bool TensorSpec::valid() const {
  return type.valid() && type == ElementType::named(dtype, type.width) && shape.size() <= kMaxDims &&
         checked_bytes(shape, type.width);
}

void check_arrays(std::span<const Array> arrays) {
  for (const Array& array : arrays) {
    const TensorSpec& tensor = array.tensor;
    if (!tensor.valid()) {
      throw InvalidArgument(label(tensor) + " cannot be " + describe(tensor) +
                            ": the limits are 64 dimensions, 64 TiB, and 1 byte to 64 KiB for an element");
    }
    if (!array.box.fits(tensor.shape)) {
      throw InvalidArgument("the shard of " + label(tensor) + ", of shape " + describe(array.box.shape) +
                            " at offset " + describe(array.box.offset) + ", does not lie within its shape " +
                            describe(tensor.shape));
    }
  }
}

ViewKey view_key(const Array& array) {
  Dims strides = array.strides;
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    if (array.box.shape[dim] == 1) strides[dim] = 0;
  }
  const ElementType type = array.tensor.type;
  return {array.memory.device, array.memory.data, type.format,
          type.width,          array.box.shape,   std::move(strides)};
}

std::optional<std::int64_t> checked_bytes(std::span<const std::int64_t> shape, std::int64_t width) {
  // Empty dimensions are left out of the product, so that the strides of an empty tensor cannot overflow.
  std::int64_t bytes = width;
  for (const std::int64_t length : shape) {
    if (length < 0 || length > kMaxBytes / bytes) return std::nullopt;
    bytes *= std::max<std::int64_t>(length, 1);
  }
  return element_count(shape) * width;
}

std::int64_t element_count(std::span<const std::int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

Dims row_major_strides(std::span<const std::int64_t> shape, std::int64_t width) {
  Dims strides(shape.size());
  for (std::size_t dim = shape.size(); dim-- > 0;) strides[dim] = std::exchange(width, width * shape[dim]);
  return strides;
}

std::string describe(const Dims& dims) {
  std::string text;
  for (const std::int64_t number : dims) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

std::string describe(const TensorSpec& tensor) { return tensor.dtype + describe(tensor.shape); }

std::string label(const TensorSpec& tensor) { return "tensor \"" + tensor.name + "\""; }

}  // namespace tensorway::weights
