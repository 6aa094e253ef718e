#include "memory.h"

#include <dlpack/dlpack.h>
#include <pybind11/stl.h>

#include <mutex>

namespace tensorway::python {
namespace {

using Ints = std::vector<std::int64_t>;

/// References that threads without the GIL have dropped. A thread that moves bytes must never wait for the
/// GIL.
struct DeferredDecrefs {
  std::mutex mutex;
  std::vector<PyObject*> objects;
};

/// Never destroyed, since threads may outlast `exit`. A forked child starts afresh.
DeferredDecrefs* deferred_decrefs = [] {
  pthread_atfork(nullptr, nullptr, [] { deferred_decrefs = new DeferredDecrefs; });
  return new DeferredDecrefs;
}();

/// Returns (buffer from the first element on, type code, bits, shape, strides in bytes or None, writable or
/// None if the capsule cannot say). The capsule is not consumed, so it frees its tensor when the buffer drops
/// it.
py::tuple read_capsule(const py::capsule& capsule, std::uintptr_t stream) {
  const DLTensor* tensor = nullptr;
  std::optional<bool> writable;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* managed = capsule.get_pointer<DLManagedTensorVersioned>();
    if (managed->version.major != DLPACK_MAJOR_VERSION)
      throw InvalidArgument("an array has a newer version of DLPack");
    writable = (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
    tensor = &managed->dl_tensor;
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    tensor = &capsule.get_pointer<DLManagedTensor>()->dl_tensor;
  } else {
    throw InvalidArgument("an array's __dlpack__ gave no DLPack capsule");
  }
  if (tensor->dtype.lanes != 1 || tensor->dtype.bits % 8 != 0)
    throw InvalidArgument("an array's elements are packed or vectors; view it as bytes");
  const std::int64_t width = tensor->dtype.bits / 8;
  const Ints shape(tensor->shape, tensor->shape + tensor->ndim);
  std::optional<Ints> strides;
  if (tensor->strides != nullptr) {
    for (std::int64_t& stride : strides.emplace(tensor->strides, tensor->strides + tensor->ndim))
      stride *= width;
  }
  Buffer buffer{static_cast<std::byte*>(tensor->data) + tensor->byte_offset, static_cast<std::size_t>(width),
                owner_of(capsule)};
  for (const std::int64_t size : shape) buffer.size *= size;
  if (tensor->device.device_type == kDLCUDA || tensor->device.device_type == kDLCUDAManaged) {
    buffer.device = cuda_or_cpu(tensor->device.device_id);
    buffer.stream.handle = pointer_at(stream);
  }
  return py::make_tuple(buffer, tensor->dtype.code, tensor->dtype.bits, shape, strides, writable);
}

/// The buffer of a memoryview or a NumPy array, from the first element on. Their memory stays in place after
/// the export is released. It asks for no format, since NumPy has none for some of its types. The buffer
/// keeps `owner` alive, which must keep the array alive; without an owner it keeps the array itself.
Buffer read_view(py::handle array, py::handle owner) {
  Py_buffer view{};
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw py::error_already_set();
  Buffer buffer{view.buf, static_cast<std::size_t>(view.len)};
  PyBuffer_Release(&view);
  buffer.owner = owner_of(owner.is_none() ? array : owner);
  return buffer;
}

/// An empty buffer with a given format, which makes NumPy work out its dtype for that format.
struct EmptyArray {
  std::string format;
  Py_ssize_t width;
};

/// A copy in row-major order.
Buffer pack(const Buffer& source, std::vector<Py_ssize_t> shape, std::vector<Py_ssize_t> strides,
            Py_ssize_t width) {
  Py_buffer view{};
  view.buf = source.data;
  view.len = static_cast<Py_ssize_t>(source.size);
  view.itemsize = width;
  view.ndim = static_cast<int>(shape.size());
  view.shape = shape.data();
  view.strides = strides.data();
  const auto copy = std::make_shared<std::vector<std::byte>>(source.size);
  if (PyBuffer_ToContiguous(copy->data(), &view, view.len, 'C') != 0) throw py::error_already_set();
  return {copy->data(), copy->size(), copy};
}

template <typename Managed>
py::capsule make_capsule(const Buffer& buffer, std::uint8_t code, std::uint8_t bits, Ints shape) {
  static constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* kName = kVersioned ? "dltensor_versioned" : "dltensor";
  struct Exported {
    Buffer buffer;
    Ints shape;
    Ints strides;
    Managed managed{};
  };
  auto* exported = new Exported{buffer, shape, Ints(shape.size(), 1)};
  for (std::size_t dim = shape.size(); dim-- > 1;)
    exported->strides[dim - 1] = exported->strides[dim] * shape[dim];
  Managed& managed = exported->managed;
  if constexpr (kVersioned) managed.version = {DLPACK_MAJOR_VERSION, 0};
  managed.manager_ctx = exported;
  managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->manager_ctx); };
  managed.dl_tensor = {buffer.data,
                       {buffer.device.is_cpu() ? kDLCPU : kDLCUDA, buffer.device.index},
                       static_cast<std::int32_t>(shape.size()),
                       {code, bits, 1},
                       exported->shape.data(),
                       exported->strides.data(),
                       0};
  return py::capsule(&managed, kName, [](PyObject* capsule) {
    // A consumer renames it.
    if (PyCapsule_IsValid(capsule, kName) == 0) return;
    auto* unconsumed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName));
    unconsumed->deleter(unconsumed);
  });
}

}  // namespace

std::shared_ptr<void> owner_of(py::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (Py_IsInitialized() == 0) return;
            if (PyGILState_Check() != 0) return Py_DECREF(held);
            const std::lock_guard lock(deferred_decrefs->mutex);
            deferred_decrefs->objects.push_back(held);
            if (deferred_decrefs->objects.size() == 1)
              Py_AddPendingCall([](void*) { return run_deferred_decrefs(), 0; }, nullptr);
          }};
}

void run_deferred_decrefs() {
  std::vector<PyObject*> objects;
  {
    const std::lock_guard lock(deferred_decrefs->mutex);
    objects.swap(deferred_decrefs->objects);
  }
  for (PyObject* object : objects) Py_DECREF(object);
}

void bind_memory(py::module_& module) {
  py::class_<Buffer>(module, "Buffer", py::buffer_protocol())
      .def_buffer([](const Buffer& buffer) {
        if (!buffer.device.is_cpu()) throw py::buffer_error("it is on a GPU");
        return py::buffer_info(static_cast<std::uint8_t*>(buffer.data), static_cast<Py_ssize_t>(buffer.size));
      })
      .def_readonly("size", &Buffer::size)
      .def_property_readonly("gpu",
                             [](const Buffer& buffer) {
                               return buffer.device.is_cpu() ? std::nullopt
                                                             : std::optional(buffer.device.index);
                             })
      .def_property_readonly("span",
                             [](const Buffer& buffer) {
                               return std::tuple(buffer.device.is_cpu() ? -1 : buffer.device.index,
                                                 reinterpret_cast<std::uintptr_t>(buffer.data), buffer.size);
                             })
      .def("with_target",
           [](Buffer buffer, Gpu gpu) {
             buffer.target = cuda_or_cpu(gpu);
             return buffer;
           })
      .def("pack", pack)
      .def("capsule", make_capsule<DLManagedTensor>)
      .def("versioned_capsule", make_capsule<DLManagedTensorVersioned>);
  py::class_<EmptyArray>(module, "EmptyArray", py::buffer_protocol())
      .def(py::init<std::string, Py_ssize_t>())
      .def_buffer([](EmptyArray& array) { return py::buffer_info(&array, array.width, array.format, 0); });
  module.def("read_capsule", read_capsule);
  module.def("read_view", read_view, py::arg("array"), py::arg("owner") = py::none());
}

}  // namespace tensorway::python
