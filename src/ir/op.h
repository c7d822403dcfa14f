#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ir/attributes.h"

namespace warmfuse::ir {

/// The primitives. Operands of an elementwise op have the result's shape, and one dtype unless stated.
/// The table below names each op's attributes.
enum class Op : std::uint8_t {
  // Sources.
  Input,     ///< The program's inputs are these nodes, in order.
  Scalar,    ///< Every element is one slot of the call's scalar table.
  Constant,  ///< Every element is one value.
  Iota,      ///< i64. Each element is its own row-major position.
  Random,    ///< f32 in [0, 1): `random_uniform(key, position)`. The 64-bit key is in the scalar table.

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
  /// The operand, which is equal on all ranks. Its derivative is an AllReduce.
  Replicate,
  /// (rows of a table, carrier, their ids). The first operand. The carrier's gradient is the rows' as a row set.
  TableRows,
  /// (value, carrier). The first operand, whose gradient goes to the carrier instead.
  Graft,
  Reshape,  ///< Row-major order is kept.
  Permute,
  Broadcast,  ///< Stretches dimensions of size 1. The rank stays.
  Slice,

  // Reductions: a run of axes shrinks to size 1. On i32, i64, f32 and f64.
  Sum,
  Max,  ///< NaN if any element is. Never over zero elements.
  Min,

  Concat,
  Put,         ///< (base, part). The base, with the part in place of as long a slice.
  Gather,      ///< (x, i64 index). Shaped as index, which matches x on the other axes.
  ScatterAdd,  ///< (base, i64 index, source). Index and source match, and match base off the axis.
  /// [..., M, K] by [..., K, N] with equal batch dimensions: f32, f64, or bf16 with an f32 result. One that has no
  /// batch may have one Result, of K values summed: number 1 sums the first operand's rows, 2 the second's columns.
  Matmul,
  GroupedMatmul,  ///< A product for each group, whose sizes are data; see grouped_matmul.h.
  Cumsum,         ///< On i32, i64, f32 and f64.
  Argsort,        ///< i64; stable; NaN is the largest. On i32, i64, f32 and f64.
  /// Passes an i64 operand on, or throws an Error that opens with the label.
  Check,

  // Each is the derivative of the other two; see convolution.h.
  Convolution,        ///< (image, weight). The output.
  ConvolutionImage,   ///< (output, weight). The image: a transposed convolution.
  ConvolutionWeight,  ///< (image, output). The weight.

  // Exchanges between ranks; see collective.h.
  AllReduce,      ///< The sum over the ranks.
  AllGather,      ///< The ranks' operands, joined along the first axis.
  ReduceScatter,  ///< This rank's share, along the first axis, of the sum.
  FromRoot,       ///< The peer's operand.
  Send,           ///< Gives the operand to the peer. The result is a 0-d zero.
  Receive,        ///< What the peer sent. The operand gives only the dtype and shape.
  /// (exchange, its operand). Once a pass has added these, an exchange only starts, and this is its result.
  Await,

  // Sub-programs; see scan.h.
  Scan,       ///< Runs the node's body for a number of turns. Its own value, a 0-d f32, means nothing.
  ScanCarry,  ///< (Scan). What the last turn leaves for one of the carried inputs.
  ScanStack,  ///< (Scan). The values of one node of the body, with a row for each turn.

  // Markers, which the first pass replaces with derivatives.
  Backward,  ///< Inputs: n outputs, their n seeds, then the values to differentiate by.
  Gradient,  ///< (Backward marker). The gradient by one of its values.

  // Regions: blocks of primitives that a pass has found, with a derivative and a lowering of their own.
  Attention,          ///< See attention.h. Result 1 is each row's shift and the reciprocal of its total.
  AttentionGradient,  ///< The query's gradient. Results 1 and 2 are the key's and the value's.
  Result,             ///< (region or Matmul). A further result, which that node writes.
};

enum class OpKind : std::uint8_t { Source, Elementwise, View, Reduction, Other };

/// The dtypes that an op takes.
enum class Domain : std::uint8_t { Any, Number, Floating, Integer, Bitwise, Wide };

/// What passes ask of an op, with `has`.
enum Trait : std::uint32_t {
  Differentiable = 1 << 0,
  /// An elementwise op whose result is specified to the bit, and so the same on the oracle and in every kernel.
  Exact = 1 << 1,
  /// Linear in all its operands together, so that its derivative saves nothing.
  Linear = 1 << 2,
  /// It runs even if nothing reads its result.
  HasEffects = 1 << 3,
  /// It starts a transfer between ranks.
  Exchanges = 1 << 4,
  /// It gives bool, whatever its operands are.
  Compares = 1 << 5,
  IsRegion = 1 << 6,
  /// No loop kernel computes it: it works through a dense operand in memory.
  Serial = 1 << 7,
  /// It reads a slot of the call's scalar table.
  ReadsSlot = 1 << 8,
  /// A source whose elements are all the same.
  Uniform = 1 << 9,
  /// A source that computes each element from its position, and so is never in memory.
  Positional = 1 << 10,
  /// Its value is that of its first operand; only the gradient may go another way.
  KeepsValue = 1 << 11,
  /// It passes the elements on in their order, and their gradient back likewise.
  KeepsOrder = 1 << 12,
  /// It shows each element of its operand once, under another shape.
  Rearranges = 1 << 13,
  /// Elementwise work on its result may run as its epilogue.
  AnchorsEpilogue = 1 << 14,
  /// Its derivative reads its result, and not its operand.
  DerivativeFromResult = 1 << 15,
  /// An exchange between two ranks only.
  PointToPoint = 1 << 16,
  /// It stands for a value that its operand's instruction writes.
  FurtherResult = 1 << 17,
  /// Such a value of a Scan.
  OfScan = 1 << 18,
  /// One of the three ops of convolution.h.
  Convolves = 1 << 19,
};

/// One row of the op table.
struct OpInfo {
  Op op;
  std::string_view name;
  OpKind kind;
  int arity;  ///< -1: any number.
  Domain domain;
  int cost;  ///< Rough vector instructions per element, for choosing between saving and recomputing.
  std::uint32_t traits;
  attr::Tag attrs = attr::Tag::None;
};

namespace op_table {

using attr::Tag;
using enum OpKind;
using enum Domain;

inline constexpr std::uint32_t linear = Differentiable | Linear;
inline constexpr std::uint32_t exchange = linear | HasEffects | Exchanges;

// clang-format off
inline constexpr auto rows = std::to_array<OpInfo>({
    // op            name           kind         arity domain    cost traits, attributes
    {Op::Input,      "input",       Source,      0,    Any,      0,   0, Tag::Strides},
    {Op::Scalar,     "scalar",      Source,      0,    Any,      0,   ReadsSlot | Uniform, Tag::Slot},
    {Op::Constant,   "constant",    Source,      0,    Any,      0,   Uniform, Tag::Constant},
    {Op::Iota,       "iota",        Source,      0,    Any,      0,   Positional},
    {Op::Random,     "random",      Source,      0,    Any,      0,   ReadsSlot | Positional, Tag::Slot},
    {Op::Copy,       "copy",        Elementwise, 1,    Any,      1,   linear | Exact},
    {Op::Cast,       "cast",        Elementwise, 1,    Any,      1,   linear | Exact},
    {Op::Neg,        "neg",         Elementwise, 1,    Number,   1,   linear | Exact},
    {Op::Abs,        "abs",         Elementwise, 1,    Number,   1,   Differentiable | Exact},
    {Op::Floor,      "floor",       Elementwise, 1,    Floating, 1,   Differentiable | Exact},
    {Op::Round,      "round",       Elementwise, 1,    Floating, 1,   Differentiable | Exact},
    {Op::Sqrt,       "sqrt",        Elementwise, 1,    Floating, 8,   Differentiable | Exact | DerivativeFromResult},
    {Op::Exp,        "exp",         Elementwise, 1,    Floating, 14,  Differentiable | DerivativeFromResult},
    {Op::Expm1,      "expm1",       Elementwise, 1,    Floating, 18,  Differentiable | DerivativeFromResult},
    {Op::Log,        "log",         Elementwise, 1,    Floating, 24,  Differentiable},
    {Op::Log1p,      "log1p",       Elementwise, 1,    Floating, 28,  Differentiable},
    {Op::Sin,        "sin",         Elementwise, 1,    Floating, 28,  Differentiable},
    {Op::Cos,        "cos",         Elementwise, 1,    Floating, 28,  Differentiable},
    {Op::Tanh,       "tanh",        Elementwise, 1,    Floating, 20,  Differentiable | DerivativeFromResult},
    {Op::Sigmoid,    "sigmoid",     Elementwise, 1,    Floating, 20,  Differentiable | DerivativeFromResult},
    {Op::Erf,        "erf",         Elementwise, 1,    Floating, 20,  Differentiable},
    {Op::Add,        "add",         Elementwise, 2,    Number,   1,   linear | Exact},
    {Op::Sub,        "sub",         Elementwise, 2,    Number,   1,   linear | Exact},
    {Op::Mul,        "mul",         Elementwise, 2,    Number,   1,   Differentiable | Exact},
    {Op::Div,        "div",         Elementwise, 2,    Floating, 6,   Differentiable | Exact},
    {Op::FloorDiv,   "floor_div",   Elementwise, 2,    Integer,  100, Exact},
    {Op::Remainder,  "remainder",   Elementwise, 2,    Number,   100, Differentiable | Exact},
    {Op::Pow,        "pow",         Elementwise, 2,    Floating, 200, Differentiable},
    {Op::Maximum,    "maximum",     Elementwise, 2,    Number,   3,   Differentiable | Exact},
    {Op::Minimum,    "minimum",     Elementwise, 2,    Number,   3,   Differentiable | Exact},
    {Op::And,        "and",         Elementwise, 2,    Bitwise,  1,   Exact},
    {Op::Or,         "or",          Elementwise, 2,    Bitwise,  1,   Exact},
    {Op::Xor,        "xor",         Elementwise, 2,    Bitwise,  1,   Exact},
    {Op::Equal,      "equal",       Elementwise, 2,    Any,      1,   Exact | Compares},
    {Op::Less,       "less",        Elementwise, 2,    Any,      1,   Exact | Compares},
    {Op::LessEqual,  "less_equal",  Elementwise, 2,    Any,      1,   Exact | Compares},
    {Op::Select,     "select",      Elementwise, 3,    Any,      1,   Differentiable | Exact},
    {Op::Alias,      "alias",       View,        1,    Any,      0,   linear | KeepsValue | KeepsOrder},
    {Op::Replicate,  "replicate",   View,        1,    Any,      0,   linear | KeepsValue, Tag::Ranks},
    {Op::TableRows,  "table_rows",  View,        3,    Floating, 0,   linear | KeepsValue},
    {Op::Graft,      "graft",       View,        2,    Floating, 0,   linear | KeepsValue},
    {Op::Reshape,    "reshape",     View,        1,    Any,      0,   linear | KeepsOrder | Rearranges},
    {Op::Permute,    "permute",     View,        1,    Any,      0,   linear | Rearranges, Tag::Order},
    {Op::Broadcast,  "broadcast",   View,        1,    Any,      0,   linear},
    {Op::Slice,      "slice",       View,        1,    Any,      0,   linear, Tag::Slice},
    {Op::Sum,        "sum",         Reduction,   1,    Wide,     1,   linear, Tag::Axes},
    {Op::Max,        "max",         Reduction,   1,    Wide,     3,   Differentiable, Tag::Axes},
    {Op::Min,        "min",         Reduction,   1,    Wide,     3,   Differentiable, Tag::Axes},
    {Op::Concat,     "concat",      Other,       -1,   Any,      1,   linear, Tag::Axis},
    {Op::Put,        "put",         Other,       2,    Any,      1,   linear, Tag::Put},
    {Op::Gather,     "gather",      Other,       2,    Any,      4,   Differentiable, Tag::Axis},
    {Op::ScatterAdd, "scatter_add", Other,       3,    Wide,     4,   Differentiable, Tag::Axis},
    {Op::Matmul,     "matmul",      Other,       2,    Floating, 0,   Differentiable | AnchorsEpilogue},
    {Op::GroupedMatmul, "grouped_matmul", Other, 3,    Floating, 0,   Differentiable},
    {Op::Cumsum,     "cumsum",      Other,       1,    Wide,     0,   Differentiable | Serial, Tag::Axis},
    {Op::Argsort,    "argsort",     Other,       1,    Wide,     0,   Serial, Tag::Sort},
    {Op::Check,      "check",       Other,       1,    Integer,  0,   HasEffects | Serial, Tag::Check},
    {Op::Convolution, "convolution", Other,      2,    Floating, 0,   Differentiable | Convolves, Tag::Window},
    {Op::ConvolutionImage, "convolution_image", Other, 2, Floating, 0, Differentiable | Convolves, Tag::Window},
    {Op::ConvolutionWeight, "convolution_weight", Other, 2, Floating, 0, Differentiable | Convolves, Tag::Window},
    {Op::AllReduce,  "all_reduce",  Other,       -1,   Number,   0,   exchange, Tag::Ranks},
    {Op::AllGather,  "all_gather",  Other,       -1,   Any,      0,   exchange, Tag::Ranks},
    {Op::ReduceScatter, "reduce_scatter", Other, -1,   Number,   0,   exchange, Tag::Ranks},
    {Op::FromRoot,   "broadcast_from", Other,    -1,   Any,      0,   exchange, Tag::Ranks},
    {Op::Send,       "send",        Other,       -1,   Any,      0,   exchange | PointToPoint, Tag::Ranks},
    {Op::Receive,    "recv",        Other,       -1,   Any,      0,   exchange | PointToPoint, Tag::Ranks},
    {Op::Await,      "await",       Other,       2,    Any,      0,   HasEffects},
    {Op::Scan,       "scan",        Other,       -1,   Any,      0,   Differentiable, Tag::Scan},
    {Op::ScanCarry,  "scan_carry",  Other,       1,    Any,      0,   linear | FurtherResult | OfScan, Tag::Number},
    {Op::ScanStack,  "scan_stack",  Other,       1,    Any,      0,   linear | FurtherResult | OfScan, Tag::Number},
    {Op::Backward,   "backward",    Other,       -1,   Any,      0,   0, Tag::Backward},
    {Op::Gradient,   "gradient",    Other,       1,    Any,      0,   0, Tag::Number},
    {Op::Attention,  "attention",   Other,       -1,   Floating, 0,   Differentiable | IsRegion, Tag::Attention},
    {Op::AttentionGradient, "attention_gradient", Other, -1, Floating, 0, IsRegion, Tag::Attention},
    {Op::Result,     "result",      Other,       1,    Wide,     0,   FurtherResult, Tag::Number},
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
inline bool has(Op op, Trait trait) { return (info(op).traits & trait) != 0; }
inline bool is_region(Op op) { return has(op, IsRegion); }
inline bool is_exchange(Op op) { return has(op, Exchanges); }
inline bool is_collective(Op op) { return is_exchange(op) || op == Op::Await; }
inline bool is_comparison(Op op) { return has(op, Compares); }

}  // namespace warmfuse::ir
