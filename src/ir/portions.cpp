#include "ir/portions.h"

#include <algorithm>
#include <array>

#include "support/arithmetic.h"

namespace warmfuse::ir {
namespace {

Value filled_up(Value x, std::int64_t rows) {
  const Shape shape = x.shape();
  if (shape[0] == rows) return x;
  const std::array parts{x, x.builder->constant(0, x.dtype(), shape.with(0, rows - shape[0]))};
  return concat(parts, 0);
}

}  // namespace

Shape portion_shape(const Shape& whole, std::int64_t ranks) { return whole.with(0, divide_up(whole[0], ranks)); }

Value padded_for(Value whole, std::int64_t ranks) { return filled_up(whole, round_up(whole.shape()[0], ranks)); }

Value portion_of(Value whole, std::int64_t rank, std::int64_t ranks) {
  const Shape portion = portion_shape(whole.shape(), ranks);
  const std::int64_t start = rank * portion[0];
  const std::int64_t rows = std::min(portion[0], whole.shape()[0] - start);
  return rows > 0 ? filled_up(slice(whole, 0, start, rows), portion[0])
                  : whole.builder->constant(0, whole.dtype(), portion);
}

bool reads_portions(const Program& program) { return std::ranges::any_of(program.nodes, is_gather_for_read); }

PerNode<Id> gathers_behind(const Program& program) {
  PerNode<Id> gathers(program.size(), no_id);
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    const bool passes_on = node.op == Op::Cast || (kind(node.op) == OpKind::View && node.inputs.size() == 1);
    gathers[id] = is_gather_for_read(node) ? id : passes_on ? gathers[node.inputs[0]] : no_id;
  }
  return gathers;
}

}  // namespace warmfuse::ir
