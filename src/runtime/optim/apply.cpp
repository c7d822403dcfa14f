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

void assign_if(std::string_view op, Value condition, const Tensor& target, const Tensor& stand_in) {
  runtime::assign(op, target,
                  select(broadcast(condition, target.shape()), value_of(op, stand_in), value_of(op, target)));
}

/// The conjunction of two bools, of which either may be absent.
Value both_flags(Value first, Value second) {
  return first && second ? call(Op::And, first, second) : first ? first : second;
}

/// Absent for null. An op of its own, as the flag may be on another device than the parameter.
Value flag_value(std::string_view op, const Tensor* flag) {
  return flag != nullptr && flag->defined() ? record([&] { return value_of(op, *flag); }) : Value();
}

void update_if(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
               const Tensor* condition, Rule rule) {
  Tensors targets = arrays_of(state);
  Tensors stand_ins;
  for (const Tensor& target : targets) stand_ins.push_back(tensor_of(value_of(op, target)));
  const Tensor step = tensor_of(value_of(op, state.step));
  rule(state_of(stand_ins, step), gradient.dense);

  const Value used = flag_value(op, &gradient.used);
  const Value holds = both_flags(used, flag_value(op, condition));
  assign_if(op, holds, state.step, step);
  for (std::size_t i = 0; i < targets.size(); ++i) assign_if(op, holds, targets[i], stand_ins[i]);
}

/// The change of each row is added to it, which needs no pass over the others.
void update_rows(std::string_view op, const ParameterState& state, const Tensor& rows, const Tensor* condition,
                 Rule rule) {
  const ir::RowEntries merged = merge_repeats(entries_of(value_of(op, rows)));
  const Tensor positions = tensor_of(merged.positions());
  const Tensor valid = tensor_of(merged.valid());
  const Tensors targets = arrays_of(state);
  const auto rows_of = [&](const Tensor& target) { return gather(value_of(op, target), value_of(op, positions), 0); };
  Tensors stand_ins;
  for (const Tensor& target : targets) stand_ins.push_back(tensor_of(rows_of(target)));
  const Tensor step = condition != nullptr ? tensor_of(value_of(op, state.step)) : state.step;
  rule(state_of(stand_ins, step), tensor_of(cast(merged.values, state.parameter.dtype())));

  Value counts = value_of(op, valid);
  if (const Value holds = flag_value(op, condition)) {
    assign_if(op, holds, state.step, step);
    counts = both_flags(counts, broadcast(holds, counts.shape()));
  }
  std::vector<Value> changes;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Value updated = widen(value_of(op, stand_ins[i]));
    const Value old = widen(rows_of(targets[i]));
    const Value none = constant_like(old, -0.0);
    const Value change = select(call(Op::Equal, updated, old), none, updated - old);  // An infinity stays one.
    changes.push_back(select(counts, change, none));
  }
  for (std::size_t i = 0; i < targets.size(); ++i)
    runtime::assign(op, targets[i], scatter_add(value_of(op, targets[i]), value_of(op, positions), changes[i], 0));
}

void update_local(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
                  const Tensor* condition, Rule rule) {
  if (gradient.rows.defined()) return update_rows(op, state, gradient.rows, condition, rule);
  if (gradient.used.defined() || condition != nullptr) return update_if(op, state, gradient, condition, rule);
  rule(state, gradient.dense);
}

/// Each rank updates its own rows. If the parameter is whole on every rank, they then exchange those.
void update_portions(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
                     const Tensor* condition, Rule rule, runtime::Portioning how) {
  const Tensor& parameter = state.parameter;
  const bool is_whole = runtime::portioned(parameter) == nullptr;
  const Tensor own = is_whole ? tensor_of(runtime::rows_for_portion(value_of(op, parameter), how.group))
                              : runtime::own_elements(parameter);
  Tensors rows{own};
  for (const Tensor& buffer : state.buffers) rows.push_back(runtime::own_elements(buffer));
  const Tensor grad = runtime::gradient_portion(gradient, how.group);
  update_local(op, state_of(rows, state.step), {.dense = grad, .rows = {}, .used = gradient.used}, condition, rule);
  if (is_whole) runtime::assign(op, parameter, runtime::join_portions(value_of(op, own), parameter.shape(), how));
}

/// Every rank gathers all, each once, computes the whole update, and keeps its own rows.
void update_gathered(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
                     const Tensor* condition, Rule rule) {
  const Tensors targets = arrays_of(state);
  Tensors stand_ins;
  for (const Tensor& target : targets) stand_ins.push_back(tensor_of(value_of(op, target)));
  const Tensor dense = runtime::whole_gradient(gradient, state.parameter);
  update_local(op, state_of(stand_ins, state.step), {.dense = dense, .rows = gradient.rows, .used = gradient.used},
               condition, rule);
  for (std::size_t i = 0; i < targets.size(); ++i) runtime::assign(op, targets[i], value_of(op, stand_ins[i]));
}

}  // namespace

void apply_update(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
                  const Tensor* condition, Rule rule, bool is_elementwise) {
  const runtime::Portioning how = runtime::update_portioning(state.parameter);
  if (how.group == 0 && !gradient.portion.defined()) return update_local(op, state, gradient, condition, rule);
  if (how.group == 0 || !is_elementwise || gradient.rows.defined())
    return update_gathered(op, state, gradient, condition, rule);
  update_portions(op, state, gradient, condition, rule, how);
}

}  // namespace warmfuse::optim
