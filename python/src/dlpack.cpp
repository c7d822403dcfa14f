// warmfuse/_dlpack.py speaks the protocol; this converts its capsules.

#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <vector>

#include "binding.h"
#include "jit/backend.h"
#include "jit/executable.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/placement.h"
#include "warmfuse/shared_memory.h"

namespace warmfuse::python {
namespace {

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = dtype == DType::Bool       ? Code::Bool
                    : dtype == DType::UInt8    ? Code::UInt
                    : dtype == DType::BFloat16 ? Code::Bfloat
                    : is_floating(dtype)       ? Code::Float
                                               : Code::Int;
  return {.code = static_cast<std::uint8_t>(code), .bits = static_cast<std::uint8_t>(8 * size_of(dtype)), .lanes = 1};
}

DType dtype_from(nb::dlpack::dtype given) {
  for (int i = 0; i <= static_cast<int>(DType::Float64); ++i) {
    if (dlpack_dtype(static_cast<DType>(i)) == given) return static_cast<DType>(i);
  }
  constexpr std::array<const char*, 6> kinds = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  throw nb::type_error(fmt::format("warmfuse has no dtype {}{}",
                                   given.code < kinds.size() ? kinds.at(given.code) : "like this float", given.bits)
                           .c_str());
}

using AnyArray = nb::ndarray<nb::ro>;

Device device_of(const AnyArray& array) {
  const int type = array.device_type();
  if (type == nb::device::cuda::value) return Device::cuda(array.device_id());
  if (type != nb::device::cpu::value && type != nb::device::cuda_host::value)
    throw nb::buffer_error("from_dlpack: only the memory of the CPU or of a CUDA GPU can be shared");
  return Device::cpu();
}

/// The start of DLPack's DLManagedTensorVersioned.
struct Versioned {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*deleter)(void*);
  std::uint64_t flags;
};
constexpr std::uint64_t is_copied = 2;

/// Null if it is of the older kind, or has been used.
Versioned* versioned_in(nb::handle capsule) {
  constexpr const char* name = "dltensor_versioned";
  return PyCapsule_IsValid(capsule.ptr(), name) != 0
             ? static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), name))
             : nullptr;
}

void* own_stream(Device device) { return exec::backend_of(device).context().stream; }

SharedMemory consume(const nb::capsule& capsule) {
  nb::ndarray<> writable;
  AnyArray array;
  const bool is_writable = nb::try_cast(capsule, writable, false);
  if (is_writable) {
    array = AnyArray(writable);
  } else if (!nb::try_cast(capsule, array, false)) {
    throw nb::buffer_error("from_dlpack: this capsule holds no tensor; each can be used only once");
  }
  const Device device = device_of(array);
  // The engine keeps to `read_only`.
  return {.data = const_cast<void*>(array.data()),
          .dtype = dtype_from(array.dtype()),
          .shape = Shape(std::span(array.shape_ptr(), array.ndim())),
          .strides = Shape(std::span(array.stride_ptr(), array.ndim())),
          .read_only = !is_writable,
          .owner = guard(std::move(array)),
          .device = device};
}

/// If it is `ordered`, its producer has had this GPU's stream wait for the elements.
Tensor from_capsule(const nb::capsule& capsule, std::optional<bool> copy, bool read_only, bool ordered) {
  if (const Versioned* const header = versioned_in(capsule);
      copy == false && header != nullptr && (header->flags & is_copied) != 0)
    throw nb::buffer_error("from_dlpack: the other library has copied the elements, and copy is False");
  SharedMemory memory = consume(capsule);
  memory.read_only = memory.read_only || read_only;
  if (ordered) memory.stream = own_stream(memory.device);
  if (copy != true && can_share(memory)) {
    const Unlocked unlocked(!memory.device.is_cpu());
    return from_memory(memory);
  }
  if (copy == false) throw nb::buffer_error("from_dlpack: the elements are not aligned, so they must be copied");
  const Unlocked unlocked;
  const DeviceScope in_place(memory.device);
  Tensor copied = copy_from_memory(memory);
  // A write that was meant for the other side must not get lost.
  if (copy != true) copied.impl()->storage->unwritable = "a copy of shared memory that is not aligned";
  return copied;
}

/// `arrays` are a NumPy array whose capsule the tensor has taken, and its bases down to the one that owns the memory.
/// Once each is held only by the one before, nothing else can write there.
void watch_arrays(const Tensor& tensor, const nb::list& arrays) {
  exec::Buffer& buffer = *tensor.impl()->storage->array.buffer;
  if (!buffer.is_shared()) return;
  struct Held {
    PyObject* array;  // The buffer keeps it alive.
    PyObject* const* weak_references;
  };
  std::vector<Held> held;
  for (const nb::handle array : arrays) {
    const auto* const bytes = reinterpret_cast<const std::byte*>(array.ptr());
    const auto offset = nb::cast<std::ptrdiff_t>(array.type().attr("__weakrefoffset__"));
    held.push_back({.array = array.ptr(), .weak_references = reinterpret_cast<PyObject* const*>(bytes + offset)});
  }
  buffer.set_abandonment_test([held = std::move(held)] {
    return has_gil() && std::ranges::all_of(held, [](const Held& each) {
             return Py_REFCNT(each.array) == 1 && *each.weak_references == nullptr;
           });
  });
}

template <class... Access>
nb::object exported(const SharedMemory& memory) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule owner(new Owner(memory.owner), [](void* pointer) noexcept { delete static_cast<Owner*>(pointer); });
  std::array<std::size_t, max_rank> shape{};
  std::ranges::copy(memory.shape, shape.begin());
  // The engine gives a dimension of size 1 the stride 0, which other libraries take for a broadcast.
  Shape strides = memory.strides;
  for (int axis = strides.size() - 1; axis >= 0; --axis) {
    if (memory.shape[axis] == 1)
      strides[axis] = axis + 1 < strides.size() ? std::abs(strides[axis + 1]) * memory.shape[axis + 1] : 1;
  }
  const bool on_cpu = memory.device.is_cpu();
  return nb::ndarray<nb::array_api, Access...>(
             memory.data, memory.shape.size(), shape.data(), owner, strides.begin(), dlpack_dtype(memory.dtype),
             on_cpu ? nb::device::cpu::value : nb::device::cuda::value, on_cpu ? 0 : memory.device.index())
      .cast(nb::rv_policy::reference);
}

/// The array, and whether it is a copy. A `stream` of -1 asks for no order. Some consumers, PyTorch among them, abort
/// on a negative stride.
nb::tuple share(const Tensor& tensor, std::optional<bool> copy, Device device, std::intptr_t stream) {
  SharedMemory memory;
  const auto shared = [&](const Tensor& source) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the protocol gives the stream as a number.
    return share_memory(source, stream == -1 ? own_stream(device) : reinterpret_cast<void*>(stream));
  };
  {
    const Unlocked unlocked(copy == true || !device.is_cpu() || tensor.impl()->storage->is_pending());
    if (copy != true) memory = shared(tensor);
  }
  const bool runs_backwards = std::ranges::any_of(memory.strides, [](std::int64_t stride) { return stride < 0; });
  if (runs_backwards && copy == false)
    throw nb::buffer_error("__dlpack__: the elements run backwards, so they must be copied");
  if (copy == true || runs_backwards) {
    const Unlocked unlocked;
    memory = shared(runtime::make_tensor(runtime::array_of("__dlpack__", tensor).on(device).dense_copy()));
    memory.read_only = copy != true;
  }
  return nb::make_tuple(memory.read_only ? exported<nb::ro>(memory) : exported<>(memory),
                        copy == true || runs_backwards);
}

}  // namespace

Tensor borrow_steady(const nb::capsule& capsule) {
  Tensor tensor = from_capsule(capsule, std::nullopt, false, false);
  exec::Buffer& buffer = *tensor.impl()->storage->array.buffer;
  if (buffer.is_shared()) buffer.set_sharing(exec::Sharing::Steady);
  return tensor;
}

nb::object capsule_of(const SharedMemory& memory) { return exported<>(memory).attr("__dlpack__")(); }

void bind_dlpack(nb::module_& core, TensorClass& tensor) {
  core.def("from_capsule", &from_capsule, "capsule"_a, "copy"_a = nb::none(), "read_only"_a = false,
           "ordered"_a = false,
           nb::sig("def from_capsule(capsule: object, copy: bool | None = None, read_only: bool = False, "
                   "ordered: bool = False) -> Tensor"));
  core.def("watch_arrays", &watch_arrays, nb::sig("def watch_arrays(tensor: Tensor, arrays: object, /) -> None"));
  core.def("stream_of_gpu", [](int index) {
    const Unlocked unlocked;
    return reinterpret_cast<std::uintptr_t>(own_stream(Device::cuda(index)));
  });
  core.def("is_versioned", [](nb::handle capsule) { return versioned_in(capsule) != nullptr; });
  core.def("mark_as_copied", [](nb::handle capsule) {
    if (Versioned* const header = versioned_in(capsule)) header->flags |= is_copied;
  });
  tensor.def("_share", &share, "copy"_a.none(), "device"_a, "stream"_a,
             nb::sig("def _share(self, copy: bool | None, device: Device, stream: int) -> tuple[typing.Any, bool]"));
}

}  // namespace warmfuse::python
