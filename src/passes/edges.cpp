#include "passes/edges.h"

namespace warmfuse::passes {

using namespace ir;
using codegen::ReductionForm;

bool is_loop_node(const Node& node) {
  return kind(node.op) == OpKind::Elementwise || kind(node.op) == OpKind::Reduction || node.op == Op::Gather;
}

bool needs_whole_rows(const Program& program, const codegen::Placement& placement, Id id) {
  return kind(program[id].op) == OpKind::Reduction &&
         codegen::reduction_form(program[id], placement.domain(id)).kind != ReductionForm::Kind::Column;
}

Edge edge_of(const Program& program, const codegen::Placement& placement, Id id, std::size_t operand) {
  const Layout& layout = placement.layout(placement.operands(id)[operand]);
  const Node& user = program[id];
  const Node& producer = program[layout.base];
  Edge edge{.producer = layout.base};

  if (!is_loop_node(user) || (user.op == Op::Gather && operand == 0)) return edge;
  if (!is_loop_node(producer) && producer.op != Op::Matmul) return edge;
  if (user.origin.role != producer.origin.role || user.origin.chunk != producer.origin.chunk) return edge;
  if (layout.offset != 0 || !placement.writes_plainly(layout.base)) return edge;
  if (kind(producer.op) == OpKind::Reduction &&
      codegen::reduction_form(producer, placement.domain(layout.base)).kind != ReductionForm::Kind::Row) {
    return edge;
  }

  const Shape& domain = placement.domain(id);
  const std::int64_t count = producer.shape.numel();
  const Runs runs = collapse(domain, layout.strides);
  if (count == domain.numel() && is_dense(domain, layout.strides)) {
    edge.kind = Edge::Kind::Same;
  } else if (runs.strides == (count == 1 ? Shape{0} : Shape{1, 0}) && count * runs.sizes.back() == domain.numel()) {
    edge.kind = Edge::Kind::PerRow;
    edge.row = runs.sizes.back();
  }
  return edge;
}

}  // namespace warmfuse::passes
