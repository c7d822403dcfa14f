#include "ir/buffer_gradient.h"

#include <algorithm>
#include <ranges>

#include "ir/layout.h"

namespace warmfuse::ir {
namespace {

/// What `view` shows of `x`. Empty stands for zeros, such as a later write has left in the gradient there.
Value taken_from(Value x, const Node& view) {
  if (!x) return x;
  if (view.op == Op::Permute) return permute(x, view.attrs.as<attr::Order>().values);
  if (view.op != Op::Slice) return reshape(x, view.shape);
  const auto [axis, start, step] = view.attrs.as<attr::Slice>();
  const Node& node = x.node();
  if (node.op == Op::Put && step == 1 && node.attrs == attr::Put{axis, start}) {
    const Node& part = x.builder->program[node.inputs[1]];
    if (is_constant(part, 0) && part.shape == view.shape) return {};
  }
  return slice(x, axis, start, view.shape[axis], step);
}

Value put_back(Value x, const Node& view, Value part) {
  if (view.op == Op::Permute) return permute(part, inverse_permutation(view.attrs.as<attr::Order>().values));
  const Shape shape = part.builder->program[view.inputs[0]].shape;
  if (view.op != Op::Slice) return reshape(part, shape);
  const auto [axis, start, step] = view.attrs.as<attr::Slice>();
  return put(x ? x : part.builder->constant(0, part.dtype(), shape), part, axis, start, step);
}

}  // namespace

std::vector<bool> views_of_buffers(const Program& program, const GradientPath& path) {
  std::vector<bool> found(path.nodes().size());
  for (std::size_t at = 0; at < found.size(); ++at) {
    const Node& node = program[path.nodes()[at]];
    const bool can_be_undone =
        has(node.op, KeepsOrder) || has(node.op, Rearranges) ||
        (node.op == Op::Slice && node.attrs.as<attr::Slice>().step > 0 && node.shape.numel() > 0);
    if (!can_be_undone) continue;
    const std::optional<std::size_t> operand = path.find_operand(node.inputs[0], at);
    found[at] = (operand && found[*operand]) || program[node.inputs[0]].op == Op::Put;
  }
  return found;
}

Value add_parts(Value value, Value sum, std::vector<BufferPart>& parts) {
  const Program& program = value.builder->program;
  // The largest is the likeliest to fill the gap that a write has left.
  std::ranges::stable_sort(parts, std::greater(), [](const BufferPart& part) { return part.grad.shape().numel(); });
  for (const BufferPart& part : parts) {
    std::vector<Value> outer;
    for (const Id view : part.views | std::views::reverse)
      sum = taken_from(outer.emplace_back(sum), Node(program[view]));
    sum = sum ? sum + part.grad : part.grad;
    for (const Id view : part.views) {
      sum = put_back(outer.back(), Node(program[view]), sum);
      outer.pop_back();
    }
  }
  return sum;
}

}  // namespace warmfuse::ir
