#pragma once

#include <array>
#include <cstddef>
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
  /// (value, carrier). The first operand, whose gradient goes to the carrier instead.
  Graft,
  Reshape,    ///< Row-major order is kept.
  Permute,    ///< attrs: for each dimension of the result, the operand's.
  Broadcast,  ///< Stretches dimensions of size 1. The rank stays.
  Slice,      ///< attrs: {axis, start, step}. The step may be negative.

  // Reductions. attrs: {first, last}: the axes in [first, last) shrink to size 1. On i32, i64, f32 and f64.
  Sum,
  Max,  ///< NaN if any element is. Never over zero elements.
  Min,

  Concat,      ///< attrs: {axis}.
  Put,         ///< (base, part), attrs: {axis, start}. The base, with the part in place of as long a slice.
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

namespace op_table {

using enum OpKind;
using enum Domain;

// clang-format off
inline constexpr auto rows = std::to_array<OpInfo>({
    // op            name           kind         arity domain    differentiable cost
    {Op::Input,      "input",       Source,      0,    Any,      false,         0},
    {Op::Scalar,     "scalar",      Source,      0,    Any,      false,         0},
    {Op::Constant,   "constant",    Source,      0,    Any,      false,         0},
    {Op::Iota,       "iota",        Source,      0,    Any,      false,         0},
    {Op::Random,     "random",      Source,      0,    Any,      false,         0},
    {Op::Copy,       "copy",        Elementwise, 1,    Any,      true,          1},
    {Op::Cast,       "cast",        Elementwise, 1,    Any,      true,          1},
    {Op::Neg,        "neg",         Elementwise, 1,    Number,   true,          1},
    {Op::Abs,        "abs",         Elementwise, 1,    Number,   true,          1},
    {Op::Floor,      "floor",       Elementwise, 1,    Floating, true,          1},
    {Op::Round,      "round",       Elementwise, 1,    Floating, true,          1},
    {Op::Sqrt,       "sqrt",        Elementwise, 1,    Floating, true,          8},
    {Op::Exp,        "exp",         Elementwise, 1,    Floating, true,          14},
    {Op::Expm1,      "expm1",       Elementwise, 1,    Floating, true,          18},
    {Op::Log,        "log",         Elementwise, 1,    Floating, true,          24},
    {Op::Log1p,      "log1p",       Elementwise, 1,    Floating, true,          28},
    {Op::Sin,        "sin",         Elementwise, 1,    Floating, true,          28},
    {Op::Cos,        "cos",         Elementwise, 1,    Floating, true,          28},
    {Op::Tanh,       "tanh",        Elementwise, 1,    Floating, true,          20},
    {Op::Sigmoid,    "sigmoid",     Elementwise, 1,    Floating, true,          20},
    {Op::Erf,        "erf",         Elementwise, 1,    Floating, true,          20},
    {Op::Add,        "add",         Elementwise, 2,    Number,   true,          1},
    {Op::Sub,        "sub",         Elementwise, 2,    Number,   true,          1},
    {Op::Mul,        "mul",         Elementwise, 2,    Number,   true,          1},
    {Op::Div,        "div",         Elementwise, 2,    Floating, true,          6},
    {Op::FloorDiv,   "floor_div",   Elementwise, 2,    Integer,  false,         100},
    {Op::Remainder,  "remainder",   Elementwise, 2,    Number,   true,          100},
    {Op::Pow,        "pow",         Elementwise, 2,    Floating, true,          200},
    {Op::Maximum,    "maximum",     Elementwise, 2,    Number,   true,          3},
    {Op::Minimum,    "minimum",     Elementwise, 2,    Number,   true,          3},
    {Op::And,        "and",         Elementwise, 2,    Bitwise,  false,         1},
    {Op::Or,         "or",          Elementwise, 2,    Bitwise,  false,         1},
    {Op::Xor,        "xor",         Elementwise, 2,    Bitwise,  false,         1},
    {Op::Equal,      "equal",       Elementwise, 2,    Any,      false,         1},
    {Op::Less,       "less",        Elementwise, 2,    Any,      false,         1},
    {Op::LessEqual,  "less_equal",  Elementwise, 2,    Any,      false,         1},
    {Op::Select,     "select",      Elementwise, 3,    Any,      true,          1},
    {Op::Alias,      "alias",       View,        1,    Any,      true,          0},
    {Op::Replicate,  "replicate",   View,        1,    Any,      true,          0},
    {Op::TableRows,  "table_rows",  View,        3,    Floating, true,          0},
    {Op::Graft,      "graft",       View,        2,    Floating, true,          0},
    {Op::Reshape,    "reshape",     View,        1,    Any,      true,          0},
    {Op::Permute,    "permute",     View,        1,    Any,      true,          0},
    {Op::Broadcast,  "broadcast",   View,        1,    Any,      true,          0},
    {Op::Slice,      "slice",       View,        1,    Any,      true,          0},
    {Op::Sum,        "sum",         Reduction,   1,    Wide,     true,          1},
    {Op::Max,        "max",         Reduction,   1,    Wide,     true,          3},
    {Op::Min,        "min",         Reduction,   1,    Wide,     true,          3},
    {Op::Concat,     "concat",      Other,       -1,   Any,      true,          1},
    {Op::Put,        "put",         Other,       2,    Any,      true,          1},
    {Op::Gather,     "gather",      Other,       2,    Any,      true,          4},
    {Op::ScatterAdd, "scatter_add", Other,       3,    Wide,     true,          4},
    {Op::Matmul,     "matmul",      Other,       2,    Floating, true,          0},
    {Op::Cumsum,     "cumsum",      Other,       1,    Wide,     true,          0},
    {Op::Argsort,    "argsort",     Other,       1,    Wide,     false,         0},
    {Op::Check,      "check",       Other,       1,    Integer,  false,         0},
    {Op::AllReduce,  "all_reduce",  Other,       -1,   Number,   true,          0},
    {Op::AllGather,  "all_gather",  Other,       -1,   Any,      true,          0},
    {Op::ReduceScatter, "reduce_scatter", Other, -1,   Number,   true,          0},
    {Op::FromRoot,   "broadcast_from", Other,    -1,   Any,      true,          0},
    {Op::Send,       "send",        Other,       -1,   Any,      true,          0},
    {Op::Receive,    "recv",        Other,       -1,   Any,      true,          0},
    {Op::Await,      "await",       Other,       2,    Any,      false,         0},
    {Op::Backward,   "backward",    Other,       -1,   Any,      false,         0},
    {Op::Gradient,   "gradient",    Other,       1,    Any,      false,         0},
    {Op::Attention,  "attention",   Other,       -1,   Floating, true,          0},
    {Op::AttentionGradient, "attention_gradient", Other, -1, Floating, false,   0},
    {Op::Result,     "result",      Other,       1,    Wide,     false,         0},
});
// clang-format on

constexpr bool rows_follow_the_enum() {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (static_cast<std::size_t>(rows[i].op) != i) return false;
  }
  return rows.back().op == Op::Result;
}
static_assert(rows_follow_the_enum());

}  // namespace op_table

inline const OpInfo& info(Op op) { return op_table::rows[static_cast<std::size_t>(op)]; }
inline OpKind kind(Op op) { return info(op).kind; }
inline bool is_region(Op op) { return op == Op::Attention || op == Op::AttentionGradient; }
inline bool is_exchange(Op op) { return op >= Op::AllReduce && op <= Op::Receive; }
inline bool is_collective(Op op) { return is_exchange(op) || op == Op::Await; }
inline bool is_comparison(Op op) { return op == Op::Equal || op == Op::Less || op == Op::LessEqual; }

}  // namespace warmfuse::ir
