#include "host_buffers.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>

#include "tensorway/torch/detail/borrowing.h"

namespace tensorway::python {
namespace {

/// Pickle's opcodes for objects whose bytes follow: with a size of four bytes, and of eight.
constexpr char kBytes = 'B';
constexpr char kText = 'X';
constexpr char kLongBytes = '\x8e';
constexpr char kLongText = '\x8d';
constexpr char kByteArray = '\x96';
/// In place of an opcode: memory that a class has offered through a `PickleBuffer`.
constexpr char kBuffer = 0;
constexpr char kReadOnlyBuffer = 1;

/// A tensor's memory, from its first element to the end of its storage, for NumPy to make an array over.
struct TensorMemory {
  at::Tensor tensor;
  bool read_only = false;
  /// Whether the memory came in a message as plain bytes, so that no tensor of the user's shares it.
  bool owned_by_message = false;
};

/// The deleter of a storage that lies in a Python object's memory. Its context holds a `memoryview`.
void drop_view(void* view) { delete static_cast<GilSafeObject*>(view); }

at::Tensor tensor_over(const py::memoryview& view, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       c10::ScalarType dtype) {
  return at::for_blob(PyMemoryView_GET_BUFFER(view.ptr())->buf, sizes)
      .strides(strides)
      .context(new GilSafeObject(view), drop_view)
      .options(at::TensorOptions(at::kCPU).dtype(dtype))
      .target_device(at::kCPU)
      .make_tensor();
}

/// The strides of `array` are whole elements, and none is negative.
at::Tensor tensor_over_array(const py::buffer& array, c10::ScalarType dtype) {
  const py::memoryview view(array);
  const Py_buffer& memory = *PyMemoryView_GET_BUFFER(view.ptr());
  const c10::DimVector sizes(memory.shape, memory.shape + memory.ndim);
  c10::DimVector strides(memory.strides, memory.strides + memory.ndim);
  for (std::int64_t& stride : strides) stride = std::max<std::int64_t>(stride, 0) / memory.itemsize;
  return tensor_over(view, sizes, strides, dtype);
}

/// Decides whether memory needs a snapshot, by following views to its owner. It is unshared only if every
/// object on the way has a reference count of 1.
rpc::detail::CopyHint copy_hint_for(PyObject* object) {
  using rpc::detail::CopyHint;
  for (bool only_reference = true;;) {
    if (PyBytes_CheckExact(object))
      return only_reference && Py_REFCNT(object) == 1 ? CopyHint::kUnshared : CopyHint::kBorrowed;
    only_reference &= Py_REFCNT(object) == 1;
    if (PyMemoryView_Check(object)) {
      only_reference &= Py_REFCNT(reinterpret_cast<PyMemoryViewObject*>(object)->mbuf) == 1;
      object = PyMemoryView_GET_BUFFER(object)->obj;
      if (object == nullptr) return CopyHint::kNone;
    } else if (is_numpy_array(object) && !py::handle(object).attr("flags").attr("owndata").cast<bool>()) {
      // The array keeps its base alive.
      object = py::object(py::handle(object).attr("base")).ptr();
    } else {
      const bool owns =
          is_numpy_array(object) || PyByteArray_CheckExact(object) ||
          (py::isinstance<TensorMemory>(object) && py::cast<const TensorMemory&>(object).owned_by_message);
      return only_reference && owns ? CopyHint::kUnshared : CopyHint::kNone;
    }
  }
}

/// Asks for huge pages first, since faulting small ones in would take several times as long as the copy.
void fill_without_gil(char* target, const at::Tensor& bytes) {
  const NoGil no_gil;
  constexpr std::uintptr_t kHugePage = std::uintptr_t{2} << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(target);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes.nbytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(target + (begin - address), end - begin, MADV_HUGEPAGE);
  std::memcpy(target, bytes.const_data_ptr(), bytes.nbytes());
}

template <typename Size>
bool ends_with_size(std::string_view pickle, std::size_t size) {
  Size written = 0;
  if (pickle.size() <= sizeof written) return false;
  std::memcpy(&written, pickle.data() + pickle.size() - sizeof written, sizeof written);
  return written == size;
}

}  // namespace

bool is_numpy_array(py::handle object) {
  return std::strcmp(Py_TYPE(object.ptr())->tp_name, "numpy.ndarray") == 0;
}

at::Tensor take_out_of_pickle(std::string& pickle, py::handle data, std::size_t size, std::size_t index) {
  const std::size_t width = ends_with_size<std::uint64_t>(pickle, size) ? 8 : 4;
  if (width == 4 && !ends_with_size<std::uint32_t>(pickle, size)) return {};
  char opcode = pickle[pickle.size() - width - 1];
  if (opcode == kLongBytes) opcode = kBytes;
  if (opcode == kLongText) opcode = kText;
  if (opcode != kBytes && opcode != kText && opcode != kByteArray) return {};
  if (PyPickleBuffer_Check(data.ptr())) opcode = opcode == kBytes ? kReadOnlyBuffer : kBuffer;

  const auto number = static_cast<std::int32_t>(index);
  pickle.resize(pickle.size() - width - 1);
  // GLOBAL, BININT, BININT1, TUPLE2, TUPLE1 and REDUCE.
  pickle.append("ctensorway.rpc._native\nlarge_object\nJ");
  pickle.append(reinterpret_cast<const char*>(&number), sizeof number);
  pickle.append({'K', opcode, '\x86', '\x85', 'R'});
  at::Tensor bytes = tensor_over(py::reinterpret_borrow<py::object>(data), {static_cast<std::int64_t>(size)},
                                 {1}, at::kByte);
  // `bytes` is immutable, so it needs no snapshot.
  if (PyBytes_CheckExact(data.ptr())) rpc::detail::set_copy_hint(bytes, rpc::detail::CopyHint::kBorrowed);
  return bytes;
}

py::object large_object_from(const at::Tensor& arrived, int opcode) {
  if (!arrived.defined() || arrived.is_meta() || arrived.scalar_type() != at::kByte ||
      !arrived.is_contiguous())
    throw InvalidMessage("malformed message: the bytes of a large object are missing");
  // A device map may have taken them to a GPU.
  const at::Tensor bytes = arrived.cpu();
  const auto size = static_cast<Py_ssize_t>(bytes.nbytes());
  switch (static_cast<char>(opcode)) {
    case kText:
      return checked(
          PyUnicode_DecodeUTF8(static_cast<const char*>(bytes.const_data_ptr()), size, "surrogatepass"));
    case kBytes: {
      py::object made = checked(PyBytes_FromStringAndSize(nullptr, size));
      fill_without_gil(PyBytes_AS_STRING(made.ptr()), bytes);
      return made;
    }
    case kByteArray: {
      py::object made = checked(PyByteArray_FromStringAndSize(nullptr, size));
      fill_without_gil(PyByteArray_AS_STRING(made.ptr()), bytes);
      return made;
    }
    default:
      return py::memoryview(
          py::cast(TensorMemory{bytes, opcode == kReadOnlyBuffer, bytes.storage().resizable()}));
  }
}

void mark_unshared_arrays(std::span<const at::Tensor> tensors) {
  using rpc::detail::CopyHint;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !tensor.is_cpu() || tensor.key_set().has(c10::DispatchKey::Python) ||
        !tensor.has_storage())
      continue;
    auto* const view = tensor.storage().data_ptr().cast_context<GilSafeObject>(drop_view);
    if (view == nullptr) continue;
    if (const CopyHint hint = copy_hint_for(view->get().ptr()); hint != CopyHint::kNone)
      rpc::detail::set_copy_hint(tensor, hint);
  }
}

at::Tensor tensor_behind(py::handle source) {
  if (THPVariable_Check(source.ptr())) return THPVariable_Unpack(source.ptr());
  if (!is_numpy_array(source)) return {};
  const py::object base = source.attr("base");
  return py::isinstance<TensorMemory>(base) ? base.cast<const TensorMemory&>().tensor : at::Tensor();
}

void bind_host_buffers(py::module_& module) {
  py::class_<TensorMemory>(module, "TensorMemory", py::buffer_protocol(), py::is_final())
      .def(py::init([](const at::Tensor& tensor) {
        if (!tensor.is_cpu())
          throw InvalidArgument("a NumPy array cannot land on a GPU; map the CPU to the CPU");
        return TensorMemory{tensor};
      }))
      .def_buffer([](const TensorMemory& memory) {
        const at::Tensor& tensor = memory.tensor;
        const std::size_t size =
            tensor.numel() == 0 ? 0 : tensor.storage().nbytes() - tensor.storage_offset() * tensor.itemsize();
        static std::uint8_t nothing = 0;
        return py::buffer_info(size == 0 ? &nothing : static_cast<std::uint8_t*>(tensor.data_ptr()),
                               static_cast<Py_ssize_t>(size), memory.read_only);
      });
  module.def("tensor_over", tensor_over_array);
}

}  // namespace tensorway::python
