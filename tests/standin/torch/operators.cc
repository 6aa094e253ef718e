// Just enough operators for the tests. Those that compute run later, in the current stream.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/add.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <thread>

#include "device.h"
#include "standin/standin.h"

namespace standin {
namespace {

/// What a kernel knows of a tensor. It keeps no memory of the device alive, since a real one cannot.
class Operand {
 public:
  explicit Operand(const at::Tensor& tensor)
      : data_(tensor.const_data_ptr()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        dtype_(tensor.scalar_type()),
        on_cpu_(tensor.is_cpu() ? tensor : at::Tensor()) {}

  [[nodiscard]] at::Tensor view() const {
    if (on_cpu_.defined()) return on_cpu_;
    const std::size_t bytes = at::detail::computeStorageNbytes(sizes_, strides_, c10::elementSize(dtype_));
    return at::from_blob(standin_host_address(data_, bytes), sizes_, strides_, dtype_);
  }

 private:
  const void* data_;
  c10::DimVector sizes_, strides_;
  c10::ScalarType dtype_;
  at::Tensor on_cpu_;
};

void launch(c10::Device device, std::function<void()> kernel) {
  using Kernel = std::function<void()>;
  const auto run = [](void* box) { (*std::unique_ptr<Kernel>(static_cast<Kernel*>(box)))(); };
  with_device(device, [&] {
    const int result =
        standin_launch_kernel(handle_of(current_stream(device)), run, new Kernel(std::move(kernel)));
    TORCH_CHECK(result == 0, "the device has failed");
  });
}

const c10::DispatchKey kKey = kType == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::PrivateUse1;
const c10::DispatchKeySet kKeys(kKey);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kType), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kType), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool /*non_blocking*/) {
  if (target.numel() == 0) return target;
  const c10::Device device = target.is_cpu() ? source.device() : target.device();
  launch(device,
         [from = Operand(source.is_cpu() ? source.detach().clone() : source),
          to = Operand(target.is_cpu() ? target.tensor_data() : target)] { to.view().copy_(from.view()); });
  if (target.is_cpu()) synchronize(current_stream(device));
  return target;
}

at::Tensor& fill(at::Tensor& target, const c10::Scalar& value) {
  if (target.numel() > 0) launch(target.device(), [to = Operand(target), value] { to.view().fill_(value); });
  return target;
}

at::Tensor add(const at::Tensor& left, const at::Tensor& right, const c10::Scalar& alpha) {
  at::Tensor sum = left.new_empty(left.sizes());
  launch(sum.device(), [a = Operand(left), b = Operand(right.is_cpu() ? right.clone() : right),
                        to = Operand(sum), alpha] { to.view().copy_(at::add(a.view(), b.view(), alpha)); });
  return sum;
}

const torch::Library kernels = [] {
  torch::Library library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_copy_from", copy_from);
  library.impl("fill_.Scalar", fill);
  library.impl("add.Tensor", add);
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });
  // For a device that it knows, torch would not ask `_copy_from`.
  if (kType == c10::kCUDA) {
    library.impl("copy_", [](at::Tensor& target, const at::Tensor& source, bool non_blocking) -> at::Tensor& {
      copy_from(source, target, non_blocking);
      return target;
    });
  }
  return library;
}();

}  // namespace

TORCH_LIBRARY(standin, library) {
  library.def("device_count", [] { return static_cast<std::int64_t>(device_count()); });
  library.def("set_device",
              [](c10::Device device) { c10::impl::getDeviceGuardImpl(kType)->setDevice(device); });
  library.def("is_pool_current", [](c10::Device device) { return current_stream(device).id() % 2 == 1; });
  library.def("synchronize", [] { with_device(current_device(), [] { check(cuCtxSynchronize()); }); });
  library.def("current_device", [] { return std::int64_t{current_device().index()}; });
  library.def("empty_cache", empty_cache);
  library.def("sleep", [](c10::Device device, double seconds) {
    launch(device, [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });
}

}  // namespace standin
