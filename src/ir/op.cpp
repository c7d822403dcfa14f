#include "ir/op.h"

#include <array>
#include <cstddef>

namespace warmfuse::ir {
namespace {

using enum OpKind;
using enum Domain;

// clang-format off
constexpr auto table = std::to_array<OpInfo>({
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
    {Op::Reshape,    "reshape",     View,        1,    Any,      true,          0},
    {Op::Permute,    "permute",     View,        1,    Any,      true,          0},
    {Op::Broadcast,  "broadcast",   View,        1,    Any,      true,          0},
    {Op::Slice,      "slice",       View,        1,    Any,      true,          0},
    {Op::Sum,        "sum",         Reduction,   1,    Wide,     true,          1},
    {Op::Max,        "max",         Reduction,   1,    Wide,     true,          3},
    {Op::Min,        "min",         Reduction,   1,    Wide,     true,          3},
    {Op::Concat,     "concat",      Other,       -1,   Any,      true,          1},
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
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (static_cast<std::size_t>(table[i].op) != i) return false;
  }
  return table.back().op == Op::Result;
}
static_assert(rows_follow_the_enum());

}  // namespace

const OpInfo& info(Op op) { return table[static_cast<std::size_t>(op)]; }

}  // namespace warmfuse::ir
