#include "random_program.h"

#include <algorithm>

#include "runtime/record.h"
#include "support/error.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops.h"

namespace warmfuse::test {
namespace {

using Id = RandomProgram::Id;

/// The values that the outputs need, in order.
std::vector<Id> live_values(const RandomProgram& program) {
  std::vector<bool> needed(program.values.size());
  for (const Id output : program.outputs) needed[output] = true;
  std::vector<Id> live;
  for (Id id = needed.size(); id-- > 0;) {
    if (!needed[id]) continue;
    live.insert(live.begin(), id);
    for (const Id operand : program.values[id].operands) needed[operand] = true;
  }
  return live;
}

/// The gradients of a loss that weighs each element of `results` differently; undefined where there is none.
Tensors gradients_of(const Tensors& results, const Tensors& parameters, bool create_graph) {
  Tensor loss;
  for (const Tensor& result : results) {
    if (!result.defined() || !result.requires_grad()) continue;
    const Tensor term = sum(result * result * 0.125 + result);
    loss = loss.defined() ? loss + term : term;
  }
  if (!loss.defined()) return Tensors(parameters.size());
  return grad({loss}, parameters, {.create_graph = create_graph, .allow_unused = true});
}

/// A step of gradient descent, or without a gradient a write that reads other elements of its own target.
void update(const Tensor& parameter, const Tensor& gradient) {
  if (gradient.defined()) {
    parameter.sub_(gradient * 0.25);
  } else if (parameter.dim() == 0) {
    parameter.mul_(parameter);
  } else if (parameter.size(0) == parameter.size(-1)) {
    parameter.add_(parameter.transpose(0, -1));
  } else {
    parameter.copy_(flip(parameter, -1) - sum(parameter, 0, true));
  }
}

}  // namespace

Tensors RandomProgram::make_inputs(DType real) const {
  Tensors inputs;
  for (const Id id : live_values(*this)) {
    if (!values[id].make) continue;
    inputs.push_back(values[id].make(real));
    if (!values[id].is_parameter) continue;
    // Only a pinned tensor is overwritten where it lies, as a module's parameters are.
    if (id % 4 != 3) runtime::pin(inputs.back());
    if (order > 0) inputs.back().requires_grad_();
  }
  return inputs;
}

Tensors RandomProgram::forward(const Tensors& inputs) const {
  Tensors computed(values.size());
  auto input = inputs.begin();
  for (const Id id : live_values(*this)) {
    Tensors operands;
    for (const Id operand : values[id].operands) operands.push_back(computed[operand]);
    computed[id] = values[id].make ? *input++ : values[id].apply(operands);
  }
  Tensors results;
  for (const Id output : outputs) results.push_back(computed[output]);
  return results;
}

Tensors RandomProgram::finish(const Tensors& inputs, Tensors results) const {
  Tensors parameters;
  auto input = inputs.begin();
  for (const Id id : live_values(*this)) {
    if (values[id].is_parameter) parameters.push_back(*input);
    if (values[id].make) ++input;
  }

  Tensors gradients(parameters.size());
  for (int done = 0; done < order && !parameters.empty(); ++done) {
    gradients = gradients_of(done == 0 ? results : gradients, parameters, done + 1 < order);
    results.insert(results.end(), gradients.begin(), gradients.end());
  }

  const auto guard = no_grad();
  for (std::size_t i = 0; updates && i < parameters.size(); ++i) {
    if ((seed + i) % 3 == 0) results.push_back(parameters[i].unsqueeze(0));
    update(parameters[i], (seed + i) % 4 == 0 ? Tensor() : gradients[i]);
  }
  return results;
}

bool RandomProgram::reads_values() const {
  return std::ranges::any_of(live_values(*this), [&](Id id) { return values[id].reads; });
}

std::string RandomProgram::to_string() const {
  std::string text =
      fmt::format("seed {}, {}, derivatives of order {}{}\n", seed, dtype, order, updates ? ", updated" : "");
  for (const Id id : live_values(*this)) text += fmt::format("  v{} = {}\n", id, values[id].text);
  return text + fmt::format("  return v{}\n", fmt::join(outputs, ", v"));
}

}  // namespace warmfuse::test
