#include "primitive_cases.h"

#include <algorithm>
#include <array>

#include "ir/collective.h"
#include "ir/convolution.h"
#include "ir/grouped_matmul.h"
#include "ir/layout.h"
#include "ir/scan.h"
#include "runtime/record/record.h"

namespace warmfuse::test {
namespace {

using ir::Op;
using ir::Value;
using Operands = std::span<const Value>;
using Cases = std::vector<PrimitiveCase>;

/// Indices below `bound`, out of order and with repeats.
Value scrambled_indices(const Shape& shape, std::int64_t bound) {
  const Value position = runtime::builder().iota(shape);
  const Value divisor = runtime::runtime_scalar(std::max<std::int64_t>(bound, 1), DType::Int64, shape);
  return ir::apply(Op::Remainder, {position * position + position * 3, divisor});
}

void add_sources(Cases& cases) {
  cases.push_back({"input", Op::Input, 1, [](Operands x) { return x[0]; }});
  cases.push_back({"scalar", Op::Scalar, 1,
                   [](Operands x) { return runtime::runtime_scalar(7.0 / 3, x[0].dtype(), x[0].shape()); }});
  cases.push_back({"constant", Op::Constant, 1, [](Operands x) { return ir::constant_like(x[0], -7.0 / 3); }});
  cases.push_back({"iota", Op::Iota, 1, [](Operands x) { return x[0].builder->iota(x[0].shape()); }});
  cases.push_back({"random", Op::Random, 1, [](Operands x) { return runtime::random_values(x[0].shape()); }});
}

/// Every row of the op table that needs nothing but its operands, and the two that need more.
void add_elementwise(Cases& cases) {
  for (int index = 0; index < static_cast<int>(Op::Backward); ++index) {
    const ir::OpInfo& row = ir::info(static_cast<Op>(index));
    const Op op = row.op;
    if (row.kind != ir::OpKind::Elementwise || op == Op::Cast || op == Op::Select) continue;
    cases.push_back({std::string(row.name), op, row.arity,
                     [op](Operands x) { return x.size() == 1 ? ir::apply(op, {x[0]}) : ir::apply(op, {x[0], x[1]}); }});
  }
  for (const DType dtype : all_dtypes()) {
    cases.push_back(
        {"cast_to_" + std::string(name_of(dtype)), Op::Cast, 1, [dtype](Operands x) { return ir::cast(x[0], dtype); }});
  }
  cases.push_back({"select", Op::Select, 2, [](Operands x) {
                     return ir::select(ir::cast(scrambled_indices(x[0].shape(), 3), DType::Bool), x[0], x[1]);
                   }});
}

void add_views(Cases& cases) {
  cases.push_back({"alias", Op::Alias, 1,
                   [](Operands x) { return x[0].builder->add(Op::Alias, x[0].dtype(), x[0].shape(), {x[0].id}); }});
  cases.push_back(
      {"reshape", Op::Reshape, 1, [](Operands x) { return ir::reshape(x[0], {x[0].shape()[1], 1, x[0].shape()[0]}); }});
  cases.push_back({"permute", Op::Permute, 1, [](Operands x) {
                     return ir::permute(ir::broadcast(x[0], x[0].shape().inserted(0, 2)), {2, 0, 1});
                   }});
  cases.push_back({"broadcast", Op::Broadcast, 1, [](Operands x) {
                     const Shape shape = x[0].shape();
                     return ir::broadcast(ir::reshape(x[0], shape.inserted(1, 1)), shape.inserted(1, 3));
                   }});
  for (const int axis : {0, 1}) {
    const std::string suffix = "_axis" + std::to_string(axis);
    cases.push_back({"slice_stepped" + suffix, Op::Slice, 1, [axis](Operands x) {
                       const std::int64_t size = x[0].shape()[axis];
                       return ir::slice(x[0], axis, size > 1 ? 1 : 0, size / 2, 2);
                     }});
    cases.push_back({"slice_reversed" + suffix, Op::Slice, 1, [axis](Operands x) {
                       const std::int64_t size = x[0].shape()[axis];
                       return ir::slice(x[0], axis, size - 1, size, -1);
                     }});
  }
}

void add_reductions(Cases& cases) {
  for (const Op op : {Op::Sum, Op::Max, Op::Min}) {
    for (const auto& [suffix, axes] : {std::pair("_axis0", Shape{0}), {"_axis1", {1}}, {"_all", {0, 1}}}) {
      cases.push_back({std::string(ir::info(op).name) + suffix, op, 1,
                       [op, over = axes](Operands x) { return ir::reduce(op, x[0], over); }});
    }
  }
}

void add_ops_along(int axis, Cases& cases) {
  const std::string suffix = "_axis" + std::to_string(axis);
  cases.push_back({"concat" + suffix, Op::Concat, 2,
                   [axis](Operands x) { return ir::concat(std::array{x[0], x[1], x[0]}, axis); }});
  for (const int step : {1, 2}) {
    cases.push_back({"put_step" + std::to_string(step) + suffix, Op::Put, 2, [axis, step](Operands x) {
                       const std::int64_t size = x[0].shape()[axis];
                       return ir::put(x[0], ir::slice(x[1], axis, 0, size / 2), axis, size > 1 ? 1 : 0, step);
                     }});
  }
  cases.push_back({"gather" + suffix, Op::Gather, 1, [axis](Operands x) {
                     const std::int64_t size = x[0].shape()[axis];
                     return ir::gather(x[0], scrambled_indices(x[0].shape().with(axis, size + (size / 2)), size), axis);
                   }});
  cases.push_back({"scatter_add" + suffix, Op::ScatterAdd, 2, [axis](Operands x) {
                     return ir::scatter_add(x[0], scrambled_indices(x[0].shape(), x[0].shape()[axis]), x[1], axis);
                   }});
  cases.push_back({"cumsum" + suffix, Op::Cumsum, 1, [axis](Operands x) { return ir::cumsum(x[0], axis); }});
  cases.push_back(
      {"argsort_ascending" + suffix, Op::Argsort, 1, [axis](Operands x) { return ir::argsort(x[0], axis, false); }});
  cases.push_back(
      {"argsort_descending" + suffix, Op::Argsort, 1, [axis](Operands x) { return ir::argsort(x[0], axis, true); }});
}

void add_matmuls(Cases& cases) {
  cases.push_back(
      {"matmul_of_rows", Op::Matmul, 2, [](Operands x) { return ir::wide_matmul(x[0], ir::transpose(x[1])); }});
  cases.push_back(
      {"matmul_of_columns", Op::Matmul, 2, [](Operands x) { return ir::wide_matmul(ir::transpose(x[0]), x[1]); }});
  cases.push_back({"matmul_batched", Op::Matmul, 2, [](Operands x) {
                     const std::int64_t rows = x[0].shape()[0];
                     const std::int64_t columns = x[0].shape()[1];
                     const Value left = ir::reshape(ir::concat(x, 0), {2, rows, columns});
                     return ir::wide_matmul(left,
                                            ir::broadcast(ir::reshape(x[1], {columns, rows}), {2, columns, rows}));
                   }});
}

/// Three groups of which the second is empty, and some of `extent` in none.
Value uneven_ends(std::int64_t extent) {
  const Value halves =
      ir::apply(Op::FloorDiv, {runtime::builder().iota({3}), runtime::builder().constant(2, DType::Int64, {3})});
  return halves * runtime::runtime_scalar((extent + 1) / 2, DType::Int64, {3}) +
         runtime::runtime_scalar(extent / 3, DType::Int64, {3});
}

void add_grouped_matmuls(Cases& cases) {
  cases.push_back({"grouped_by_rows", Op::GroupedMatmul, 2, [](Operands x) {
                     const Shape shape = x[1].shape();
                     const Value stack =
                         ir::reshape(ir::concat(std::array{x[1], x[1], -x[1]}, 0), shape.inserted(0, 3));
                     return ir::wide_grouped_matmul(x[0], ir::transpose(stack), uneven_ends(shape[0]));
                   }});
  cases.push_back({"grouped_by_depth", Op::GroupedMatmul, 2, [](Operands x) {
                     return ir::wide_grouped_matmul(ir::transpose(x[0]), x[1], uneven_ends(x[0].shape()[0]));
                   }});
}

/// `x` as one line of pixels, without what is not finite, which padding may turn into NaN.
Value finite_line(Value x) {
  const Value is_finite = ir::apply(Op::Less, {ir::apply(Op::Abs, {x}), ir::constant_like(x, 1000)});
  return ir::reshape(ir::select(is_finite, x, ir::constant_like(x, 0)), x.shape().inserted(0, 1));
}

/// The rows are the pixels and the columns the channels, which are in one group or each in its own.
void add_convolutions(Cases& cases, bool depthwise) {
  const auto convolve = [depthwise](Op op, Operands x) {
    const Value line = finite_line(x[0]);
    const Value other = finite_line(x[1]);
    const std::int64_t pixels = line.shape()[1];
    const std::int64_t channels = line.shape()[2];
    const std::int64_t taps = std::min<std::int64_t>(pixels, 3);
    const Shape weight{channels, depthwise ? std::min<std::int64_t>(channels, 1) : channels, taps};
    const ir::attr::Window window{.stride = {2, 1, 1},
                                  .padding = {1, 0, 0},
                                  .groups = depthwise ? std::max(static_cast<std::int32_t>(channels), 1) : 1};
    if (op == Op::ConvolutionWeight) return ir::wide_convolution(op, line, other, weight, window);
    const Value kernel = ir::broadcast(ir::permute(ir::slice(other, 1, 0, taps), {2, 0, 1}), weight);
    const std::int64_t length = op == Op::Convolution ? (pixels + 1) / 2 : 2 * pixels;
    return ir::wide_convolution(op, line, kernel, {1, length, channels}, window);
  };
  for (const Op op : {Op::Convolution, Op::ConvolutionImage, Op::ConvolutionWeight}) {
    cases.push_back({std::string(ir::info(op).name) + (depthwise ? "_depthwise" : ""), op, 2,
                     [=](Operands x) { return convolve(op, x); }});
  }
}

/// A scan down the rows of `x` that keeps the largest of each column, from the last row of `start` on.
Value running_maximum(Value x, Value start, bool reverse) {
  if (x.shape()[0] == 0) x = start = x.builder->constant(1, x.dtype(), x.shape().with(0, 1));  // A scan needs a turn.
  const Shape row{1, x.shape()[1]};
  ir::Builder body;
  body.tracking = true;
  const Value largest = body.input(x.dtype(), row, ir::dense_strides(row));
  const Value next = body.input(x.dtype(), row, ir::dense_strides(row));
  for (ir::Node& input : body.program.nodes) input.tracked = is_floating(x.dtype());
  body.program.outputs = {select(ir::apply(Op::Less, {largest, next}), next, largest).id};
  const std::array operands{slice(start, 0, start.shape()[0] - 1, 1), x};
  return ir::scan(*x.builder, make_body(std::move(body.program), 1, 1), operands,
                  {.length = x.shape()[0], .reverse = reverse});
}

void add_scans(Cases& cases) {
  cases.push_back({"scan_in_reverse", Op::Scan, 2, [](Operands x) {
                     const Value scan = running_maximum(x[0], x[1], true);
                     return stack_of(scan, scan.node().body->program.outputs[0]);
                   }});
  cases.push_back(
      {"scan_carry", Op::ScanCarry, 2, [](Operands x) { return final_carry(running_maximum(x[0], x[1], false), 0); }});
  cases.push_back(
      {"scan_stack", Op::ScanStack, 2, [](Operands x) { return stack_of(running_maximum(x[0], x[1], false), 0); }});
}

Cases make_cases() {
  Cases cases;
  add_sources(cases);
  add_elementwise(cases);
  add_views(cases);
  add_reductions(cases);
  add_ops_along(0, cases);
  add_ops_along(1, cases);
  add_matmuls(cases);
  add_grouped_matmuls(cases);
  add_convolutions(cases, false);
  add_convolutions(cases, true);
  add_scans(cases);
  cases.push_back({"replicate", Op::Replicate, 1, [](Operands x) { return ir::collective(Op::Replicate, x[0], {}); }});
  cases.push_back({"table_rows", Op::TableRows, 1, [](Operands x) {
                     const ir::Id unused = ir::constant_like(x[0], 0).id;
                     return x[0].builder->add(Op::TableRows, x[0].dtype(), x[0].shape(), {x[0].id, unused, unused});
                   }});
  cases.push_back({"graft", Op::Graft, 1, [](Operands x) {
                     return x[0].builder->add(Op::Graft, x[0].dtype(), x[0].shape(), {detach(x[0]).id, x[0].id});
                   }});
  cases.push_back({"check", Op::Check, 1, [](Operands x) {
                     const Value index = ir::apply(Op::And, {x[0], ir::constant_like(x[0], 7)});
                     return ir::check_index(ir::intern("lookup"), index, 7, 7);
                   }});
  return cases;
}

}  // namespace

bool PrimitiveCase::takes(DType dtype) const {
  if (op == Op::Iota || op == Op::Random) return dtype == DType::Float32;  // They use only the operand's shape.
  if (op == Op::Matmul) return is_floating(dtype);
  switch (ir::info(op).domain) {
    case ir::Domain::Any: return true;
    case ir::Domain::Number: return dtype != DType::Bool;
    case ir::Domain::Floating: return is_floating(dtype);
    case ir::Domain::Integer: return dtype != DType::Bool && !is_floating(dtype);
    case ir::Domain::Bitwise: return !is_floating(dtype);
    case ir::Domain::Wide: return size_of(dtype) >= 4;
  }
  return false;
}

Tensor PrimitiveCase::operator()(const Tensors& inputs) const {
  return runtime::record([&] {
    std::vector<Value> values;
    for (const Tensor& input : inputs) values.push_back(runtime::value_of(name, input));
    const Value result = build(values);
    // Without a copy, a source or a view might reach no kernel.
    const ir::OpKind kind = ir::kind(result.node().op);
    const bool computes = kind != ir::OpKind::Source && kind != ir::OpKind::View;
    return runtime::tensor_of(computes ? result : ir::apply(Op::Copy, {result}));
  });
}

const std::vector<DType>& all_dtypes() {
  using enum DType;
  static const std::vector<DType> dtypes = {Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64};
  return dtypes;
}

const std::vector<PrimitiveCase>& primitive_cases() {
  static const Cases cases = make_cases();
  return cases;
}

}  // namespace warmfuse::test
