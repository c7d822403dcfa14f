#include "ir/shape_rule.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/grouped_matmul.h"
#include "ir/layout.h"
#include "ir/scan.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

Shape shrunk(Shape shape, attr::Axes axes) {
  std::fill(shape.begin() + axes.first, shape.begin() + axes.last, 1);
  return shape;
}

Shape joined_shape(const Program& program, const IdList& parts, std::int64_t axis) {
  Shape shape = program[parts[0]].shape.with(axis, 0);
  for (const Id part : parts) shape[axis] += program[part].shape[axis];
  return shape;
}

Shape with_heads_inside(const Shape& shape) { return permuted(shape, heads_inside(shape.size())); }

ValueType scan_result_type(const Node& scan, Op op, std::int64_t number) {
  const Body& body = *scan.body;
  const Node& value = body.program[op == Op::ScanCarry ? body.inputs[number] : static_cast<Id>(number)];
  if (op == Op::ScanCarry) return {value.dtype, value.shape};
  return {value.dtype, {scan.attrs.as<attr::Scan>().length, value.shape.numel()}};
}

}  // namespace

ValueType result_type(const Program& program, Op op, const IdList& inputs, const Attributes& attrs,
                      const ValueType& stated) {
  if (kind(op) == OpKind::Source)
    return {op == Op::Iota ? DType::Int64 : op == Op::Random ? DType::Float32 : stated.dtype, stated.shape};

  if (op == Op::Scan) return {};
  if (has(op, OfScan)) return scan_result_type(program[inputs[0]], op, attrs.as<attr::Number>().number);

  const DType dtype = program[inputs[0]].dtype;
  const Shape& shape = program[inputs[0]].shape;
  if (op == Op::Cast) return {stated.dtype, shape};
  if (kind(op) == OpKind::Elementwise) return {elementwise_dtype(op, program[inputs.back()].dtype), shape};
  if (kind(op) == OpKind::Reduction) return {dtype, shrunk(shape, attrs.as<attr::Axes>())};
  if (has(op, KeepsValue)) return {dtype, shape};

  switch (op) {
    case Op::Reshape:
    case Op::Broadcast: return {dtype, stated.shape};
    case Op::Permute: return {dtype, permuted(shape, attrs.as<attr::Order>().values)};
    case Op::Slice: {
      const std::int64_t axis = attrs.as<attr::Slice>().axis;
      return {dtype, shape.with(axis, stated.shape[axis])};
    }
    case Op::Concat: return {dtype, joined_shape(program, inputs, attrs.as<attr::Axis>().axis)};
    case Op::Gather: return {dtype, program[inputs[1]].shape};
    case Op::Matmul: return {widened(dtype), shape.with(-1, program[inputs[1]].shape.back())};
    case Op::GroupedMatmul: return {widened(dtype), GroupedSizes::of(program, inputs).result()};
    case Op::Convolution:
    case Op::ConvolutionImage:
    case Op::ConvolutionWeight: return {widened(dtype), stated.shape};
    case Op::Argsort: return {DType::Int64, shape};
    case Op::AllGather: return {dtype, shape.with(0, shape[0] * attrs.as<attr::Ranks>().size)};
    case Op::ReduceScatter: return {dtype, shape.with(0, shape[0] / attrs.as<attr::Ranks>().size)};
    case Op::Send: return {dtype, {}};
    case Op::Put:
    case Op::ScatterAdd:
    case Op::Cumsum:
    case Op::Check:
    case Op::AllReduce:
    case Op::FromRoot:
    case Op::Receive:
    case Op::Await: return {dtype, shape};
    case Op::Attention:
      return {widened(dtype), with_heads_inside(shape.with(-1, program[inputs[AttentionOperand::value]].shape.back()))};
    case Op::AttentionGradient: return {widened(dtype), with_heads_inside(shape)};
    case Op::Result: return {dtype, stated.shape};
    case Op::Backward:
    case Op::Gradient: return stated;
    default: internal_error("{} has no shape rule", info(op).name);
  }
}

}  // namespace warmfuse::ir
