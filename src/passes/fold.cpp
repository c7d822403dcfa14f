#include <algorithm>

#include "ir/layout.h"
#include "ir/oracle.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

Value fold_view(Builder& builder, const Node& node) {
  const Value x = builder[node.inputs[0]];
  const Node& from = x.node();
  if (node.op == Op::Alias) return x;
  if (has(from.op, Uniform)) return builder.add(from.op, from.dtype, node.shape, {}, from.attrs);
  if (node.op != from.op || node.op == Op::Slice) return {};
  const Value start = builder[from.inputs[0]];
  if (node.op == Op::Permute)
    return permute(start, permuted(from.attrs.as<attr::Order>().values, node.attrs.as<attr::Order>().values));
  return node.op == Op::Reshape ? reshape(start, node.shape) : broadcast(start, node.shape);
}

/// Only ops whose result is exactly specified: the oracle's exp may differ from a kernel's in the last bit.
Value fold_constants(Builder& builder, const Node& node) {
  if (!has(node.op, Exact)) return {};
  std::vector<Bits> operands;
  for (const Id input : node.inputs) {
    if (builder.program[input].op != Op::Constant) return {};
    operands.push_back(builder.program[input].attrs.as<attr::Constant>().bits);
  }
  const Bits result = evaluate_element(node.op, node.dtype, builder.program[node.inputs.back()].dtype, operands);
  return builder.add(Op::Constant, node.dtype, node.shape, {}, attr::Constant{result});
}

/// Converts to or from 16 bits before the reshapes and permutes of a computed value. The cast then shares that
/// value's kernel, or undoes its widening.
Value cast_early(Value x, DType dtype, int views_left = 4) {
  const Node node = x.node();  // NOLINT(performance-unnecessary-copy-initialization): adding nodes moves it.
  if (has(node.op, Rearranges)) {
    const Value early = views_left > 0 ? cast_early((*x.builder)[node.inputs[0]], dtype, views_left - 1) : Value();
    if (!early) return {};
    const Node view{.op = node.op, .dtype = dtype, .shape = node.shape, .inputs = {early.id}, .attrs = node.attrs};
    const Value merged = fold_view(*x.builder, view);
    return merged ? merged : x.builder->add(view.op, dtype, view.shape, view.inputs, view.attrs);
  }
  if (kind(node.op) == OpKind::Source || kind(node.op) == OpKind::View) return {};
  const bool undoes =
      node.op == Op::Cast && node.dtype == DType::Float32 && x.builder->program[node.inputs[0]].dtype == dtype;
  return undoes ? (*x.builder)[node.inputs[0]] : cast(x, dtype);
}

/// x + 0.0, x * 0 and x - x stay: they are not x, 0 and 0 at -0.0, infinity and NaN.
Value fold_identity(Builder& builder, const Node& node) {
  const Value a = builder[node.inputs.front()];
  const Value b = builder[node.inputs.back()];
  if (node.op == Op::Neg && a.node().op == Op::Neg) return builder[a.node().inputs[0]];
  if (node.op == Op::Select && a.node().op == Op::Constant)
    return is_constant(a.node(), true) ? builder[node.inputs[1]] : b;
  if ((node.op == Op::Mul || node.op == Op::Div) && is_constant(b.node(), 1)) return a;
  if (node.op == Op::Mul && is_constant(a.node(), 1)) return b;
  if (node.op == Op::Sub && is_constant(b.node(), 0.0)) return a;
  if (node.op == Op::Add && is_constant(b.node(), -0.0)) return a;
  if (node.op == Op::Add && is_constant(a.node(), -0.0)) return b;
  return {};
}

}  // namespace

Program fold(Program program) {
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  rewriter.visit([&](Id, Node&& node) {
    Value folded;
    if (kind(node.op) == OpKind::View) folded = fold_view(builder, node);
    if (kind(node.op) == OpKind::Elementwise) {
      folded = fold_constants(builder, node);
      if (!folded) folded = fold_identity(builder, node);
    }
    if (!folded && node.op == Op::Cast && (is_half(node.dtype) || is_half(builder[node.inputs[0]].dtype()))) {
      folded = cast_early(builder[node.inputs[0]], node.dtype);
    }
    return folded ? folded : builder.append(std::move(node));
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
