#include "runtime/optim/apply.h"

#include "ir/row_set.h"
#include "runtime/ops/common.h"

// A rule knows only dense gradients. So it runs on stand-ins, and what it makes of those is written back.
namespace warmfuse::optim {

using namespace ops;

namespace {

/// The parameter and its buffers.
Tensors arrays_of(const ParameterState& state) {
  Tensors all{state.parameter};
  all.insert(all.end(), state.buffers.begin(), state.buffers.end());
  return all;
}

ParameterState state_of(const Tensors& arrays, const Tensor& step) {
  return {.parameter = arrays.front(), .step = step, .buffers = {arrays.begin() + 1, arrays.end()}};
}

void update_if_used(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
                    Rule rule) {
  Tensors targets = arrays_of(state);
  Tensors stand_ins;
  for (const Tensor& target : targets) stand_ins.push_back(tensor_of(value_of(op, target)));
  const Tensor step = tensor_of(value_of(op, state.step));
  rule(state_of(stand_ins, step), gradient.dense);

  const auto write_back = [&](const Tensor& target, const Tensor& stand_in) {
    const Value used = broadcast(value_of(op, gradient.used), target.shape());
    runtime::assign(op, target, select(used, value_of(op, stand_in), value_of(op, target)));
  };
  write_back(state.step, step);
  for (std::size_t i = 0; i < targets.size(); ++i) write_back(targets[i], stand_ins[i]);
}

/// The change of each row is added to it, which needs no pass over the others.
void update_rows(std::string_view op, const ParameterState& state, const Tensor& rows, Rule rule) {
  const ir::RowEntries merged = merge_repeats(entries_of(value_of(op, rows)));
  const Tensor positions = tensor_of(merged.positions());
  const Tensor valid = tensor_of(merged.valid());
  const Tensors targets = arrays_of(state);
  const auto rows_of = [&](const Tensor& target) { return gather(value_of(op, target), value_of(op, positions), 0); };
  Tensors stand_ins;
  for (const Tensor& target : targets) stand_ins.push_back(tensor_of(rows_of(target)));
  rule(state_of(stand_ins, state.step), tensor_of(cast(merged.values, state.parameter.dtype())));

  std::vector<Value> changes;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Value updated = widen(value_of(op, stand_ins[i]));
    const Value old = widen(rows_of(targets[i]));
    const Value none = constant_like(old, -0.0);
    const Value change = select(call(Op::Equal, updated, old), none, updated - old);  // An infinity stays one.
    changes.push_back(select(value_of(op, valid), change, none));
  }
  for (std::size_t i = 0; i < targets.size(); ++i)
    runtime::assign(op, targets[i], scatter_add(value_of(op, targets[i]), value_of(op, positions), changes[i], 0));
}

}  // namespace

void apply_update(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient, Rule rule) {
  if (gradient.rows.defined()) return update_rows(op, state, gradient.rows, rule);
  if (gradient.used.defined()) return update_if_used(op, state, gradient, rule);
  rule(state, gradient.dense);
}

}  // namespace warmfuse::optim
