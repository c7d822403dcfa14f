#include "runtime/optim/gradients.h"

#include <algorithm>
#include <cmath>

#include "ir/row_set.h"
#include "runtime/gradient/gradient.h"
#include "runtime/ops/common.h"
#include "runtime/ranks/ranks.h"
#include "runtime/ranks/spread.h"

namespace warmfuse::optim {

using namespace ops;

namespace {

/// The groups over which a parameter's gradient is spread.
std::vector<int> groups_of(const Tensor& parameter) {
  const runtime::Spread* const spread = runtime::find_spread(*parameter.impl());
  std::vector<int> groups = spread != nullptr ? spread->groups : std::vector<int>();
  if (const int group = runtime::gradient_group(parameter); group != 0) groups.push_back(group);
  return groups;
}

/// Of a sharded gradient, only this rank's rows count.
runtime::HeldGradient local_gradient(const Tensor& parameter) {
  runtime::HeldGradient held = runtime::own_gradient(parameter);
  const int group = runtime::gradient_group(parameter);
  if (group == 0) return held;
  const Tensor portion = runtime::gradient_portion(held, group);
  if (held.dense.defined()) {
    parameter.set_grad({});
    runtime::write_slot(runtime::parts_of(parameter).portion, portion);
  }
  return {.dense = portion, .rows = {}, .used = held.used};
}

/// The largest magnitude, or the sum of the powers, of the gradients that are spread over just these groups. Each
/// gradient's part joins a chain of 0-d operations.
Value total_of(const std::vector<Gradient>& gradients, std::span<const int> groups, double p, DType dtype) {
  const bool largest = std::isinf(p);
  Value total = builder().constant(0, dtype, {});
  for (const Gradient& gradient : gradients) {
    if (!std::ranges::equal(groups_of(gradient.parameter), groups)) continue;
    if (!groups.empty() && runtime::spread_of(gradient.parameter).counted_elsewhere) continue;
    const Value magnitude = p == 2 ? gradient.value : call(Op::Abs, gradient.value);
    if (largest) {
      const Value part = reduce(Op::Max, reshape(magnitude, {magnitude.shape().numel()}), {0});
      total = call(Op::Maximum, total, cast(reshape(part, {}), dtype));
    } else {
      total = total + cast(sum_all(real_power(magnitude, p)), dtype);
    }
  }
  for (const int group : groups) {
    // In one dtype, whichever gradients a rank has.
    const Value own = reshape(cast(total, DType::Float64), {1});
    const Value all = collective(Op::AllGather, own, runtime::ranks_of(group, 0, ir::intern("a gradient norm")));
    total = cast(reshape(reduce(largest ? Op::Max : Op::Sum, all, {0}), {}), dtype);
  }
  return total;
}

}  // namespace

std::vector<Gradient> gradients_of(std::string_view op, const Tensors& parameters) {
  std::vector<Gradient> gradients;
  gradients.reserve(parameters.size());
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined()) fail("{}: a parameter is undefined", op);
    const auto [dense, rows, used, portion] = local_gradient(parameter);
    if (parameter.numel() == 0) continue;
    if (dense.defined()) {
      gradients.push_back(
          {.parameter = parameter, .tensor = dense, .value = widen(value_of(op, dense)), .row_ids = {}});
    } else if (rows.defined() && rows.numel() > 0) {
      const ir::RowEntries merged = merge_repeats(entries_of(value_of(op, rows)));
      gradients.push_back({.parameter = parameter,
                           .tensor = rows,
                           .value = cast(merged.values, widened(parameter.dtype())),
                           .row_ids = merged.ids});
    }
  }
  return gradients;
}

void store(std::string_view op, const Gradient& gradient, Value value) {
  const DType dtype = gradient.tensor.dtype();
  if (gradient.row_ids) runtime::forget_exchanged_rows(gradient.parameter);
  runtime::assign(op, gradient.tensor, gradient.row_ids ? row_set(gradient.row_ids, value, dtype) : cast(value, dtype));
}

Value joint_norm(const Tensors& parameters, const std::vector<Gradient>& gradients, double p) {
  DType dtype = DType::Float32;
  for (const Gradient& gradient : gradients) dtype = promote_types(dtype, gradient.value.dtype());
  Value total = total_of(gradients, {}, p, dtype);
  std::vector<std::vector<int>> counted(1);
  for (const Tensor& parameter : parameters) {
    const std::vector<int> groups = groups_of(parameter);
    if (std::ranges::find(counted, groups) != counted.end()) continue;
    counted.push_back(groups);
    total = call(std::isinf(p) ? Op::Maximum : Op::Add, total, total_of(gradients, groups, p, dtype));
  }
  return std::isinf(p) ? total : real_power(total, 1 / p);
}

}  // namespace warmfuse::optim
