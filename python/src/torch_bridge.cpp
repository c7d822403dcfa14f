// What warmfuse/torch_backend/bridge.py needs of the engine's insides.

#include <nanobind/stl/tuple.h>

#include <memory>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "binding.h"
#include "codegen/cuda/fixed_kernels.h"
#include "dlpack.h"
#include "ir/layout.h"
#include "jit/caller.h"
#include "jit/cpu/thread_pool.h"
#include "passes/lower_convolutions.h"
#include "runtime/ops/common.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/log.h"
#include "support/trace.h"
#include "warmfuse/autograd.h"

namespace warmfuse::python {
namespace {

using runtime::Array;
using Positions = std::vector<std::size_t>;

/// An OpenMP runtime that is in the process already. LLVM's and Intel's have GCC's entry points too.
class OpenMp {
 public:
  // NOLINTBEGIN(performance-no-int-to-ptr): the addresses come from ctypes.
  OpenMp(std::uintptr_t parallel, std::uintptr_t thread_number)
      : parallel_(reinterpret_cast<Parallel>(parallel)), thread_number_(reinterpret_cast<int (*)()>(thread_number)) {}
  // NOLINTEND(performance-no-int-to-ptr)

  /// Calls `body` on this thread, with the runtime's `threads` at the service of the engine's loops.
  nb::object run(int threads, nb::handle body) const {
    const auto region = [&](FunctionRef<void(int)> enter) {
      if (threads == 1) return enter(0);
      auto work = [&] { enter(thread_number_()); };
      parallel_([](void* pointer) { (*static_cast<decltype(work)*>(pointer))(); }, &work, threads, 0);
    };
    nb::object result;
    const Unlocked unlocked;
    exec::cpu::on_borrowed_threads(threads, region, [&] {
      const Locked locked;
      result = call_python(body, nb::tuple());
    });
    return result;
  }

 private:
  using Parallel = void (*)(void (*function)(void*), void* argument, int threads, unsigned flags);
  Parallel parallel_;
  int (*thread_number_)();
};

/// The deleter of memory that a `GpuCaller` has allocated, through which its Python object is found again.
struct Block {
  std::shared_ptr<const nb::object> object;

  void operator()(const void* /*address*/) { object = nullptr; }
};

/// A library that is called from Python. Its `allocate` takes a number of bytes, and gives an object with `data_ptr()`.
class GpuCaller final : public exec::Caller {
 public:
  // NOLINTBEGIN(performance-no-int-to-ptr): the addresses come from Python.
  GpuCaller(Device gpu, std::uintptr_t its_stream, exec::Address word, nb::object allocate)
      : Caller(gpu, reinterpret_cast<void*>(its_stream), word), allocate_(std::move(allocate)) {}

  exec::Buffer allocate(std::int64_t bytes) override {
    const Locked locked;
    nb::object block = call_python(allocate_, nb::make_tuple(bytes));
    auto* const data = reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(block.attr("data_ptr")()));
    exec::Buffer buffer(data, bytes, std::shared_ptr<const void>(data, Block{guard(std::move(block))}), device);
    buffer.set_sharing(exec::Sharing::None);
    return buffer;
  }
  // NOLINTEND(performance-no-int-to-ptr)

 private:
  nb::object allocate_;
};

/// Calls `body` for such a library. Then, even if that has thrown, it calls `look` if a check may have failed.
nb::object call_on_gpu(Device gpu, std::uintptr_t stream, exec::Address error_word, nb::object allocate,
                       nb::handle body, nb::handle look) {
  const GpuCaller caller(gpu, stream, error_word, std::move(allocate));
  const auto finish = [&] {
    if (caller.has_unread_checks) call_python(look, nb::tuple());
  };
  nb::object result;
  try {
    result = call_python(body, nb::tuple());
  } catch (...) {
    finish();
    throw;
  }
  finish();
  return result;
}

/// The positions of the inputs, and of the outputs, whose memory something else holds: that is, the backward node.
std::tuple<Positions, Positions> saved(const std::vector<MaybeTensor>& inputs,
                                       const std::vector<MaybeTensor>& outputs) {
  std::unordered_set<const runtime::Storage*> seen;
  std::unordered_map<const exec::Buffer*, long> holders;
  for (const auto* tensors : {&inputs, &outputs}) {
    for (const MaybeTensor& tensor : *tensors) {
      const runtime::Storage* const storage = tensor ? tensor->impl()->storage.get() : nullptr;
      if (storage != nullptr && seen.insert(storage).second) ++holders[storage->array.buffer.get()];
    }
  }
  const auto held_in = [&](const std::vector<MaybeTensor>& tensors) {
    Positions held;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const MaybeTensor& tensor = tensors[i];
      if (!tensor) continue;
      const std::shared_ptr<exec::Buffer>& buffer = tensor->impl()->storage->array.buffer;
      if (buffer.use_count() > holders[buffer.get()]) held.push_back(i);
    }
    return held;
  };
  return {held_in(inputs), held_in(outputs)};
}

/// `tensor`'s elements, dense with the dimensions in `order` from the outermost, in memory that no other tensor of
/// PyTorch's has. Unlike `share_memory` it makes no copy for the sake of a saved value, as PyTorch sees to those.
Array laid_out(const Tensor& tensor, const std::optional<Shape>& given_order) {
  Shape order = Shape::filled(tensor.dim(), 0);
  std::iota(order.begin(), order.end(), 0);
  order = given_order.value_or(order);
  Shape strides = order;
  std::int64_t stride = 1;
  for (int i = order.size() - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<std::int64_t>(tensor.shape()[order[i]], 1);
  }
  Array array = runtime::array_of("hand_over", tensor);
  if (array.buffer->is_shared() || array.buffer->size() > std::max<std::int64_t>(array.bytes(), 1) ||
      array.strides != ir::normalised_strides(array.shape, strides)) {
    const Unlocked unlocked;
    const GradMode untracked(false);
    array = runtime::record([&] { return tensor.permute(order).clone(); }).impl()->storage->array;
  }
  array.buffer->set_sharing(exec::Sharing::Steady);
  array.shape = tensor.shape();
  array.strides = strides;
  return array;
}

nb::object hand_over(const Tensor& tensor, const std::optional<Shape>& order) {
  const Array array = laid_out(tensor, order);
  return capsule_of({.data = array.data(),
                     .dtype = array.dtype,
                     .shape = array.shape,
                     .strides = array.strides,
                     .owner = array.buffer});
}

/// The same within `call_on_gpu`: the block that the elements fill, and their strides.
std::tuple<nb::object, Shape> hand_back(const Tensor& tensor, const std::optional<Shape>& order) {
  if (exec::Caller::on(tensor.device()) == nullptr) fail("hand_back: no call on {} is under way", tensor.device());
  Array array = laid_out(tensor, order);
  const auto block = [&] { return std::get_deleter<Block>(array.buffer->keep_alive()); };
  if (block() == nullptr) array = array.copy_to(array.device);  // It is data from the host.
  return {*block()->object, array.strides};
}

/// `tensor`, in a recording, as a value that the backward pass will not look for in the tensor's memory.
Tensor snapshot(const Tensor& tensor) {
  return runtime::record([&] {
    const ir::Value value = runtime::value_of("snapshot", tensor);
    const runtime::OriginScope keep(ir::Saving::Keep);
    return runtime::tensor_of(runtime::builder().add(ir::Op::Alias, value.dtype(), value.shape(), {value.id}));
  });
}

/// Whatever reads the borrowed `tensor`, such as a backward node, now reads the memory of `moved`, which is used up.
void relocate(const Tensor& tensor, const Tensor& moved) {
  const Array& from = runtime::array_of("relocate", tensor);
  const Array& to = runtime::array_of("relocate", moved);
  if (from.dtype != to.dtype || from.shape != to.shape || from.strides != to.strides)
    fail("backward: a saved {}{} has become {}{}, or has other strides", from.dtype, from.shape, to.dtype, to.shape);
  *from.buffer = std::move(*to.buffer);
}

/// Lets go of the memory of the borrowed `tensor`, which nothing may read until `relocate` has given it other memory.
void vacate(const Tensor& tensor) { *runtime::array_of("vacate", tensor).buffer = exec::Buffer(); }

/// Calls `body`. A trace gives `path` as the module of the ops that it records.
void in_module(std::string_view path, nb::handle body) {
  const runtime::OriginScope origin(ir::intern(path));
  call_python(body, nb::tuple());
}

/// Lists a compilation by Dynamo, which has just ended, among the misses of a trace and in the log.
void note_compilation(std::string_view function, std::string_view reason, double milliseconds) {
  if (trace::enabled()) {
    trace::instant(trace::Category::Cache, "dynamo",
                   trace::Args().add("function", function).add("reason", reason).add("ms", milliseconds));
  }
  if (log_enabled(Topic::Cache)) log(Topic::Cache, fmt::format("{}: {}; {:.1f} ms", function, reason, milliseconds));
}

}  // namespace

void bind_torch_bridge(nb::module_& core) {
  nb::module_ bridge = core.def_submodule("torch_bridge");
  nb::class_<OpenMp>(bridge, "OpenMp")
      .def(nb::init<std::uintptr_t, std::uintptr_t>(), "parallel"_a, "thread_number"_a)
      .def("run", &OpenMp::run, "threads"_a, "body"_a,
           nb::sig("def run(self, threads: int, body: object) -> typing.Any"));
  bridge.def("snapshot", &snapshot, "tensor"_a);
  bridge.def("relocate", &relocate, "tensor"_a, "moved"_a);
  bridge.def("vacate", &vacate, "tensor"_a);
  bridge.def("in_module", &in_module, "path"_a, "body"_a,
             nb::sig("def in_module(path: str, body: collections.abc.Callable[[], object]) -> None"));
  bridge.def("note_compilation", &note_compilation, "function"_a, "reason"_a, "milliseconds"_a, waits);
  bridge.def("runs_in_lanes", &passes::runs_in_lanes, "inputs"_a, "outputs"_a);
  bridge.def("require", nb::overload_cast<std::string_view, const Tensor&>(&ops::require), "message"_a, "condition"_a);
  bridge.def("borrow", &borrow_steady, "capsule"_a, nb::sig("def borrow(capsule: object) -> warmfuse._core.Tensor"));
  bridge.def("saved", &saved, "inputs"_a, "outputs"_a);
  bridge.def("hand_over", &hand_over, "tensor"_a, "order"_a.none());
  bridge.def("hand_back", &hand_back, "tensor"_a, "order"_a.none(),
             nb::sig("def hand_back(tensor: warmfuse._core.Tensor, order: collections.abc.Sequence[int] | None) -> "
                     "tuple[typing.Any, tuple[int, ...]]"));
  bridge.def("call_on_gpu", &call_on_gpu,
             nb::sig("def call_on_gpu(gpu: warmfuse._core.Device, stream: int, error_word: int, allocate: object, "
                     "body: object, look: object, /) -> typing.Any"));
  static_assert(offsetof(codegen::cuda::Failure, run) == 0);
  // Its first 8 bytes are 0 until a check fails.
  bridge.attr("ERROR_WORD_BYTES") = sizeof(codegen::cuda::Failure);
}

}  // namespace warmfuse::python
