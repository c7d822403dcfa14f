#pragma once

#include <cstdint>
#include <string_view>

namespace warmfuse::ir {

/// The primitives. Operands of an elementwise op have the result's shape, and one dtype unless stated.
enum class Op : std::uint8_t {
  // Sources.
  Input,     ///< attrs: strides. The program's inputs are these nodes, in order.
  Scalar,    ///< attrs: {slot}. Every element is that slot of the call's scalar table.
  Constant,  ///< attrs: {bits}. Every element is that value.
  Iota,      ///< i64. Each element is its own row-major position.
  Random,    ///< attrs: {slot of the 64-bit key}. f32 in [0, 1): `random_uniform(key, position)`.

  // Elementwise.
  Copy,  ///< The operand, in a dense buffer of its own.
  Cast,  ///< To the node's dtype, as `encode` does.
  Neg,
  Abs,
  Floor,
  Round,  ///< Ties to even.
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sin,
  Cos,
  Tanh,
  Sigmoid,
  Erf,
  Add,  ///< Integers wrap, here and in Neg, Abs, Sub and Mul.
  Sub,
  Mul,
  Div,
  FloorDiv,   ///< Integers. The least value by -1 wraps; by 0 gives 0 (a Check comes first).
  Remainder,  ///< Has the divisor's sign. An integer by 0 gives 0.
  Pow,
  Maximum,  ///< NaN if either is; of two equal values, the first.
  Minimum,
  And,  ///< Bitwise, on bool and integers.
  Or,
  Xor,
  Equal,  ///< The three comparisons give bool.
  Less,
  LessEqual,
  Select,  ///< (bool condition, if true, if false).

  // Views.
  Alias,  ///< The operand under another identity: a detached value, or a new leaf.
  /// attrs: `Ranks`. The operand, which is equal on all ranks. Its derivative is an AllReduce.
  Replicate,
  /// (rows of a table, carrier, their ids). The first operand. The carrier's gradient is the rows' as a row set.
  TableRows,
  Reshape,    ///< Row-major order is kept.
  Permute,    ///< attrs: for each dimension of the result, the operand's.
  Broadcast,  ///< Stretches dimensions of size 1. The rank stays.
  Slice,      ///< attrs: {axis, start, step}. The step may be negative.

  // Reductions. attrs: {first, last}: the axes in [first, last) shrink to size 1. On i32, i64, f32 and f64.
  Sum,
  Max,  ///< NaN if any element is. Never over zero elements.
  Min,

  Concat,      ///< attrs: {axis}.
  Gather,      ///< (x, i64 index), attrs: {axis}. Shaped as index, which matches x on the other axes.
  ScatterAdd,  ///< (base, i64 index, source), attrs: {axis}. Index and source match, and match base off the axis.
  /// [..., M, K] by [..., K, N] with equal batch dimensions: f32, f64, or bf16 with an f32 result. One that has no
  /// batch may have one Result, of K values summed: number 1 sums the first operand's rows, 2 the second's columns.
  Matmul,
  Cumsum,   ///< attrs: {axis}. On i32, i64, f32 and f64.
  Argsort,  ///< attrs: {axis, descending}. i64; stable; NaN is the largest. On i32, i64, f32 and f64.
  /// attrs: {label, CheckKind, bound, exempt}. Passes an i64 operand on, or throws an Error that opens with the label.
  Check,

  // Exchanges between ranks; see collective.h. attrs: `Ranks`.
  AllReduce,      ///< The sum over the ranks.
  AllGather,      ///< The ranks' operands, joined along the first axis.
  ReduceScatter,  ///< This rank's share, along the first axis, of the sum.
  FromRoot,       ///< The peer's operand.
  Send,           ///< Gives the operand to the peer. The result is a 0-d zero.
  Receive,        ///< What the peer sent. The operand gives only the dtype and shape.
  /// (exchange, its operand). Once a pass has added these, an exchange only starts, and this is its result.
  Await,

  // Markers, which the first pass replaces with derivatives.
  Backward,  ///< Inputs: n outputs, their n seeds, then the values to differentiate by. attrs: {n}.
  Gradient,  ///< (Backward marker), attrs: {which of its values}.

  // Regions: blocks of primitives that a pass has found, with a derivative and a lowering of their own.
  Attention,          ///< See attention.h. Result 1 is each row's shift and the reciprocal of its total.
  AttentionGradient,  ///< The query's gradient. Results 1 and 2 are the key's and the value's.
  Result,             ///< (region or Matmul), attrs: {number}. A further result, which that node writes.
};

enum class CheckKind : std::uint8_t {
  Index,      ///< Each element is in [0, bound), or equals `exempt`.
  Divisor,    ///< No element is 0.
  Condition,  ///< No element is 0, and the label is the whole message.
};

enum class OpKind : std::uint8_t { Source, Elementwise, View, Reduction, Other };

/// The dtypes that an op takes.
enum class Domain : std::uint8_t { Any, Number, Floating, Integer, Bitwise, Wide };

/// One row of the op table.
struct OpInfo {
  Op op;
  std::string_view name;
  OpKind kind;
  int arity;  ///< -1: any number.
  Domain domain;
  bool differentiable;
  int cost;  ///< Rough vector instructions per element, for choosing between saving and recomputing.
};

const OpInfo& info(Op op);
inline OpKind kind(Op op) { return info(op).kind; }
inline bool is_region(Op op) { return op == Op::Attention || op == Op::AttentionGradient; }
inline bool is_exchange(Op op) { return op >= Op::AllReduce && op <= Op::Receive; }
inline bool is_collective(Op op) { return is_exchange(op) || op == Op::Await; }
inline bool is_comparison(Op op) { return op == Op::Equal || op == Op::Less || op == Op::LessEqual; }

}  // namespace warmfuse::ir
