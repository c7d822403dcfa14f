#include "runtime/recorder.h"

#include <algorithm>
#include <utility>

#include "runtime/distributed/spread.h"
#include "runtime/events.h"
#include "runtime/watcher.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Op;

/// Gradients start on; the builder's `tracking` is the thread's grad mode.
Recording new_recording() {
  Recording fresh;
  fresh.builder.tracking = true;
  return fresh;
}

Id add_input(Recording& r, const Array& array, TensorPtr tensor) {
  r.inputs.push_back(array);
  r.input_tensors.push_back(std::move(tensor));
  return r.builder.input(array.dtype, array.shape, array.strides).id;
}

void make_source(Recording& r, Id id, const TensorPtr& tensor) {
  r.builder.program.nodes[id].tracked = true;
  r.marks(id).named = true;
  r.sources.push_back({.value = id, .edge = tensor->edge, .tensor = tensor});
}

Recording::Input& input_for(Recording& r, const TensorPtr& tensor) {
  const auto [entry, is_new] = r.input_of.try_emplace(tensor.get());
  if (is_new) {
    const Id id = add_input(r, tensor->array, tensor);
    entry = {.node = id, .binding = {.value = id, .history = tensor->edge.node.get()}};
    if (tensor->edge) make_source(r, id, tensor);
  }
  return entry;
}

void make_pending(Recording& r, const TensorPtr& tensor, ir::Value value) {
  if (!r.builder.tracking) {
    value = detach(value);
  } else if (value.node().tracked) {
    // Each tensor has a gradient of its own, so two may not share a node.
    if (r.marks(value.id).named) value = r.builder.add(Op::Alias, value.dtype(), value.shape(), {value.id});
    r.marks(value.id).named = true;
  }
  if (!tensor->is_pending()) r.pending.push_back({.tensor = tensor, .previous_edge = tensor->edge});
  r.device = std::max(r.device, tensor->array.device);
  tensor->recording = &r;
  tensor->binding = {.value = value.id};
}

TensorImpl& usable(std::string_view op, const Tensor& tensor) {
  TensorImpl& impl = impl_of(op, tensor);
  if (impl.has_failed()) fail("{}: this tensor has no value, as the call that computes it failed", op);
  if (impl.is_pending() && impl.recording != &recording()) {
    fail("{}: this tensor is still being computed by a compiled function on another thread", op);
  }
  return impl;
}

TensorImpl& readable(std::string_view op, const Tensor& tensor) {
  TensorImpl& impl = usable(op, tensor);
  if (impl.parts) check_current(op, impl);
  return impl;
}

void note_operand(Recording& r, std::string_view op, const Array& array) {
  Recording::Operands& operands = r.operands;
  if (array.device.is_cpu() && array.shape.empty()) {
    if (!operands.device) operands.device = array.device;
    return;
  }
  if (operands.firm && operands.device != array.device) {
    fail("{}: one tensor is on {} and another on {}; move one with to()", op, *operands.device, array.device);
  }
  operands = {.device = array.device, .firm = true};
  r.device = std::max(r.device, array.device);
}

ir::Value add_scalar(Op op, Bits bits, DType dtype, const Shape& shape) {
  Recording& r = recording();
  r.scalars.push_back(bits);
  return r.builder.add(op, dtype, shape, {}, {std::ssize(r.scalars) - 1});
}

[[gnu::always_inline]] inline void record_and_run(Recording& r, FunctionRef<void()> body) {
  const auto close = [&, outer = std::exchange(r.operands, {})] {
    r.operands = outer;
    if (--r.depth == 0) flush([](const Segment&) {});
  };
  ++r.depth;
  try {
    r.check_length();
    body();
  } catch (...) {
    close();  // An error of what was recorded earlier replaces the body's, as eagerly it would have come first.
    throw;
  }
  close();
}

[[gnu::noinline]] void trace_recording(Recording& r, FunctionRef<void()> body) {
  std::optional<trace::Span> call;
  if (!r.account) call.emplace(trace::Category::Call, function_name(nullptr));
  record_and_run(r, [&] {
    const trace::Span span(trace::Category::Record, "record");
    body();
  });
}

}  // namespace

Recording& recording() {
  thread_local Recording instance = new_recording();
  return instance;
}

Recording::Marks& Recording::marks(Id id) {
  if (id >= std::ssize(all_marks)) all_marks.resize(builder.program.nodes.size());
  return all_marks[id];
}

void Recording::check_length() const {
  if (builder.program.size() <= max_recorded_nodes) return;
  fail("{}: more than {} primitive ops were recorded without running any; compile smaller parts of it",
       function_name(account.get()), max_recorded_nodes);
}

bool Recording::may_fail() {
  const ir::Program& program = builder.program;
  while (first_possible_check < program.size() && program[first_possible_check].op != Op::Check) ++first_possible_check;
  return first_possible_check < program.size();
}

void with_recording(FunctionRef<void()> body) {
  Recording& r = recording();
  if (r.depth == 0 && trace::enabled()) return trace_recording(r, body);
  record_and_run(r, body);
}

void forbid_replay(std::string_view cause) {
  const Recording& r = recording();
  if (r.watcher == nullptr) return;
  if (r.watcher->for_pipeline) fail("{}: cannot cut this function into jobs: {}", r.account->name, cause);
  fail("{}: Capture::Once cannot replay this function: {}; use Capture::Always", r.account->name, cause);
}

void end_segment(std::string_view cause) {
  forbid_replay(cause);
  flush([](const Segment&) {});
}

ir::Builder& builder() { return recording().builder; }

ir::Value value_of(std::string_view op, const Tensor& tensor) {
  TensorImpl& impl = readable(op, tensor);
  Recording& r = recording();
  note_operand(r, op, impl.array);
  Binding& binding = impl.is_pending() ? impl.binding : input_for(r, tensor.impl()).binding;
  if (binding.history != impl.edge.node.get()) {  // It has become a leaf, or been frozen or overwritten as one.
    ir::Value value = detach(r.builder[binding.value]);
    if (impl.edge) {
      value = r.builder.add(Op::Alias, value.dtype(), value.shape(), {value.id});
      make_source(r, value.id, tensor.impl());
    }
    binding = {.value = value.id, .history = impl.edge.node.get()};
  }
  return r.builder[binding.value];
}

Tensor tensor_of(ir::Value value) {
  const std::optional<Device> device = recording().operands.device;
  return tensor_of(value, device ? *device : default_device());
}

Tensor tensor_of(ir::Value value, Device device) {
  Tensor tensor = make_tensor({.dtype = value.dtype(), .device = device, .shape = value.shape()});
  make_pending(recording(), tensor.impl(), value);
  return tensor;
}

Tensor view_of(ir::Value value) {
  Tensor tensor = tensor_of(value);
  tensor.impl()->is_view = true;
  return tensor;
}

Tensor tensor_of(Array array) {
  Recording& r = recording();
  // Each replay must start from the same data, whatever is done to the tensor.
  return r.watcher != nullptr ? tensor_of(r.builder[add_input(r, array, nullptr)], array.device)
                              : make_tensor(std::move(array));
}

Tensor new_handle(const Tensor& tensor) {
  if (recording().depth == 0 && !(is_grad_enabled() && tensor.requires_grad())) {
    const Array& array = readable("detach", tensor).array;
    return make_tensor(array.buffer->is_shared() ? array.copy_to(array.device) : array);
  }
  return record([&] { return tensor_of(value_of("detach", tensor)); });
}

bool has_pending_history(const TensorImpl& tensor) {
  return tensor.is_pending() && tensor.binding.history == nullptr &&
         tensor.recording->builder.program[tensor.binding.value].tracked;
}

const Array& array_of(std::string_view op, const Tensor& tensor) {
  if (readable(op, tensor).is_pending() || recording().watcher != nullptr) {
    end_segment(fmt::format("it reads a tensor's value ({})", op));
  }
  return tensor.impl()->array;
}

ir::Value runtime_scalar(Scalar value, DType dtype, const Shape& shape) {
  return add_scalar(Op::Scalar, encode(value, dtype), dtype, shape);
}

ir::Value random_values(const Shape& shape, std::uint64_t salt) {
  Recording& r = recording();
  r.random_slots.push_back(static_cast<int>(r.scalars.size()));
  r.random_salts.push_back(salt);
  return add_scalar(Op::Random, next_random_key() ^ salt, DType::Float32, shape);
}

void assign(std::string_view op, const Tensor& target, ir::Value value) {
  TensorImpl& impl = usable(op, target);
  Recording& r = recording();
  if (impl.is_view) {
    fail("{}: cannot write through a view, since views are values; call assign_slice_ on its base, or clone() it", op);
  }
  if (impl.read_only) fail("{}: cannot write to shared memory that is read-only or overlaps itself; clone() it", op);
  if (impl.stand_in) forbid_replay(fmt::format("it changes an argument in place ({})", op));
  if (impl.edge.is_leaf() && r.builder.tracking)
    fail("{}: cannot change a leaf that requires a gradient; use no_grad()", op);
  if (!target.is_leaf() && !r.builder.tracking) {
    fail(
        "{}: changing a tensor that has a history with gradients off would make its gradient wrong; use "
        "detach().clone()",
        op);
  }
  if (!impl.is_pending()) input_for(r, target.impl());
  make_pending(r, target.impl(), value);
  if (!impl.edge.is_leaf()) impl.edge = {};
}

OriginScope::OriginScope(ir::Role role) : previous_(builder().origin) { builder().origin.role = role; }
OriginScope::OriginScope(ir::Saving saving) : previous_(builder().origin) { builder().origin.saving = saving; }
OriginScope::OriginScope(ir::Label module) : previous_(builder().origin) { builder().origin.module = module; }
OriginScope::~OriginScope() { builder().origin = previous_; }

}  // namespace warmfuse::runtime
