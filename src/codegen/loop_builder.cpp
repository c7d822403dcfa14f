#include "codegen/loop_builder.h"

#include <algorithm>

namespace warmfuse::codegen {

using namespace ir;

Access access_of(const Binding& binding) {
  const Shape& strides = binding.layout.strides;
  if (strides.back() != 0) return strides.back() == 1 ? Access::Dense : Access::Strided;
  return !binding.written && std::ranges::count(strides, 0) == strides.size() ? Access::Uniform : Access::Row;
}

int LoopBuilder::add(Step step) {
  std::vector<Step>& steps = loop.kernel.steps;
  const auto same = [&](const Step& other) {
    return other.kind == step.kind && other.op == step.op && other.dtype == step.dtype && other.args == step.args &&
           other.operand == step.operand && other.bits == step.bits;
  };
  const auto index = static_cast<int>(std::ranges::find_if(steps, same) - steps.begin());
  if (index == std::ssize(steps)) steps.push_back(std::move(step));
  return index;
}

int LoopBuilder::add_operand(const Binding& binding, DType dtype) {
  const auto same = [&](const Binding& other) {
    return !other.written && !binding.written && other.layout.base == binding.layout.base &&
           other.layout.offset == binding.layout.offset && other.layout.strides == binding.layout.strides &&
           other.index_stride == binding.index_stride && other.position == binding.position;
  };
  const auto index = static_cast<int>(std::ranges::find_if(loop.bindings, same) - loop.bindings.begin());
  if (index < std::ssize(loop.bindings)) return index;

  loop.bindings.push_back(binding);
  loop.kernel.operands.push_back({.dtype = dtype, .access = access_of(binding)});
  return index;
}

int LoopBuilder::add_private_operand(DType dtype, Access access) {
  loop.bindings.push_back({.layout = unmoving(no_id)});
  loop.kernel.operands.push_back({.dtype = dtype, .access = access});
  return static_cast<int>(loop.bindings.size()) - 1;
}

int LoopBuilder::load(int operand) {
  return add({.kind = Step::Kind::Load, .dtype = loop.kernel.operands[operand].dtype, .operand = operand});
}

int LoopBuilder::read(const Layout& layout) {
  const Node& base = program_[layout.base];
  if (base.op == Op::Constant) return add({.dtype = base.dtype, .bits = base.attrs.as<ir::attr::Constant>().bits});
  if (!has(base.op, ir::Positional)) return load(add_operand({.layout = layout}, base.dtype));

  const int position = add_operand({.layout = layout, .position = true}, DType::UInt8);
  if (base.op == Op::Iota) return add({.kind = Step::Kind::Position, .dtype = base.dtype, .operand = position});
  const int key = load(add_operand({.layout = unmoving(layout.base)}, DType::Int64));
  return add({.kind = Step::Kind::Random, .dtype = base.dtype, .args = {key}, .operand = position});
}

}  // namespace warmfuse::codegen
