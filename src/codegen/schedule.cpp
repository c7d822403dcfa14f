#include "codegen/schedule.h"

namespace warmfuse::codegen {

using namespace ir;

ReductionForm reduction_form(const Node& node, const Shape& operand) {
  const auto [first, last] = node.attrs.as<attr::Axes>();
  const std::int64_t length = operand.product(first, last);
  const std::int64_t inner = operand.product(last, operand.size());
  if (inner > 1) return {.kind = ReductionForm::Kind::Column, .row = inner, .span = length * inner};
  if (first > 0) return {.kind = ReductionForm::Kind::Row, .row = length};
  return {};
}

Placement::Placement(const Program& program)
    : program_(&program), copy_sources_(program.size(), no_id), results_(program.size()) {
  layouts_.reserve(program.size());
  writes_.reserve(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    layouts_.push_back(layout_of(program, id, layouts_).value());
    writes_.push_back(layouts_[id]);
    if (!placed_operands(program[id]).empty()) place_parts(id);
  }
  for (Id id = 0; id < program.size(); ++id) {
    if (program[id].op == Op::Copy) hoist_copy(id);
    if (has(program[id].op, FurtherResult)) results_[program[id].inputs[0]].push_back(id);
  }
}

void Placement::place_parts(Id id) {
  const Node& node = (*program_)[id];
  const std::int64_t axis = node.attrs.as<attr::Axis>().axis;
  Layout part = layouts_[id];
  for (const Id input : placed_operands(node)) {
    const Id copy = layouts_[input].base;
    const Shape& shape = (*program_)[input].shape;
    writes_[copy] = part;
    writes_[copy].strides = restride(shape, part.strides, (*program_)[copy].shape).value();
    part.offset += shape[axis] * part.strides[axis];
  }
  if (node.op == Op::ScatterAdd) writes_[id].strides[axis] = 0;
}

void Placement::hoist_copy(Id id) {
  const Program& program = *program_;
  Id source = copy_sources_[id] = program[id].inputs[0];
  Shape strides = writes_[id].strides;
  for (; has(program[source].op, Rearranges); source = program[source].inputs[0]) {
    const Node& view = program[source];
    const std::optional<Shape> before =
        view.op == Op::Permute ? permuted(strides, inverse_permutation(view.attrs.as<attr::Order>().values))
                               : restride(view.shape, strides, program[view.inputs[0]].shape);
    if (!before) return;
    strides = *before;
  }
  // Scattered stores cost more than the gathered loads that they would replace.
  if (collapse(program[source].shape, strides).stride_at(1) != 1) return;
  if (kind(program[source].op) != OpKind::Elementwise && program[source].op != Op::Matmul) return;
  copy_sources_[id] = source;
  writes_[id].strides = strides;
}

const Shape& Placement::domain(Id id) const {
  const Node& node = (*program_)[id];
  const bool over_operand = node.op == Op::Copy || node.op == Op::ScatterAdd || kind(node.op) == OpKind::Reduction;
  return over_operand ? (*program_)[operands(id).back()].shape : node.shape;
}

std::span<const Id> Placement::operands(Id id) const {
  const Node& node = (*program_)[id];
  if (node.op == Op::Copy) return {&copy_sources_[id], 1};
  return std::span(node.inputs).subspan(node.op == Op::ScatterAdd ? 1 : 0);
}

Layout Placement::read_layout(Id id, std::size_t operand) const {
  const Node& node = (*program_)[id];
  Layout layout = layouts_[operands(id)[operand]];
  if (node.op == Op::Gather && operand == 0) layout.strides[node.attrs.as<attr::Axis>().axis] = 0;
  return layout;
}

std::optional<OperandSum> Placement::operand_sum(Id matmul) const {
  if (results_[matmul].empty()) return std::nullopt;
  const Id result = results_[matmul].front();
  return OperandSum{.result = result,
                    .operand = static_cast<int>((*program_)[result].attrs.as<attr::Number>().number) - 1};
}

bool Placement::writes_plainly(Id id) const {
  return (*program_)[id].op != Op::Copy || (writes_[id].base == id && is_dense(domain(id), writes_[id].strides));
}

}  // namespace warmfuse::codegen
