// The ways to run a program's ops several times, and the plain code that each stands for.

#include "random/nesting.h"

#include <algorithm>

#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// Whether the examples differ in an input. They always do in the first.
bool is_mapped(const RandomProgram& program, std::size_t input) {
  return input == 0 || (program.seed / 7 + input) % 3 != 0;
}

/// An input as one example has it. A smooth program keeps clear of its jumps only at the values that it was made for.
Tensor for_example(const RandomProgram& program, const Tensor& input, std::int64_t example) {
  if (program.any(&RandomProgram::Value::jumps)) return input;
  if (program.exact || !is_floating(input.dtype())) return roll(flatten(input), example, 0).reshape(input.shape());
  return input * (1 - (static_cast<double>(example) / 64));
}

/// Each example has its own weight in the loss, so that their gradients differ.
Tensors weighed(const RandomProgram& program, Tensors stacks) {
  if (program.exact) return stacks;
  for (Tensor& each : stacks) {
    const Tensor weights = linspace(0.25, 1, each.size(0), each.dtype());
    each = each * weights.reshape(Shape::filled(each.dim(), 1).with(0, each.size(0)));
  }
  return stacks;
}

}  // namespace

Tensors as_loop(const RandomProgram& program, const Tensors& inputs) {
  constexpr std::int64_t steps = 3;
  const auto role = [&](std::size_t input) { return (program.seed / 5 + input) % 3; };
  Tensors carry;
  Tensors xs{arange(1, steps + 1).to(inputs[0].device())};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (role(i) == 0) carry.push_back(inputs[i]);
    if (role(i) == 1) xs.push_back(inputs[i].unsqueeze(0).expand(inputs[i].shape().inserted(0, steps)));
  }
  const auto body = [&](const Tensors& carried, const Tensors& x) {
    Tensors given;
    for (std::size_t i = 0, c = 0, s = 1; i < inputs.size(); ++i)
      given.push_back(role(i) == 0 ? carried[c++] : role(i) == 1 ? x[s++] : inputs[i]);
    const Tensors results = program.run_ops(given);
    if (program.exact) return std::pair(carried, results);
    const Tensor signal = sum(tanh(results.back())) / std::max<std::int64_t>(results.back().numel(), 1);
    std::pair<Tensors, Tensors> next;
    for (const Tensor& each : carried)
      next.first.push_back(is_floating(each.dtype()) ? each + (signal - signal.detach()) : each);
    for (const Tensor& result : results) next.second.push_back(result * x[0] * 0.25);
    return next;
  };

  const bool reverse = program.seed % 2 == 0;
  if (program.nesting == RandomProgram::Nesting::Scan) return scan(body, carry, xs, {.reverse = reverse}).second;
  std::vector<Tensors> carries{carry};
  std::vector<Tensors> rows(program.outputs.size());
  for (std::int64_t step = 0; step < steps; ++step) {
    Tensors x;
    for (const Tensor& each : xs) x.push_back(each[reverse ? steps - 1 - step : step]);
    const auto [next, results] = body(carries.back(), x);
    carries.push_back(next);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i].push_back(results[i]);
  }
  Tensors stacks;
  for (const Tensors& row : rows) stacks.push_back(reverse ? flip(stack(row), 0) : stack(row));
  return stacks;
}

Tensors as_examples(const RandomProgram& program, const Tensors& inputs, std::int64_t examples) {
  std::vector<Tensors> rows(program.outputs.size());
  for (std::int64_t example = 0; example < examples; ++example) {
    Tensors given = inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (is_mapped(program, i)) given[i] = for_example(program, inputs[i], example);
    }
    const Tensors results = program.run_ops(given);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i].push_back(results[i]);
  }
  Tensors stacks;
  for (const Tensors& row : rows) stacks.push_back(stack(row));
  return weighed(program, stacks);
}

Tensors as_map(const RandomProgram& program, const Tensors& inputs, std::int64_t examples) {
  const std::int64_t dim = program.seed / 11 % 2 == 0 ? 0 : -1;
  Tensors mapped;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!is_mapped(program, i)) continue;
    Tensors each;
    for (std::int64_t example = 0; example < examples; ++example)
      each.push_back(for_example(program, inputs[i], example));
    mapped.push_back(stack(each, dim));
  }
  const auto one = [&](const Tensors& own) {
    Tensors given = inputs;
    for (std::size_t i = 0, next = 0; i < inputs.size(); ++i) {
      if (is_mapped(program, i)) given[i] = own[next++];
    }
    return program.run_ops(given);
  };
  return weighed(program, vmap(one, {.in_dims = {dim}})(mapped));
}

}  // namespace warmfuse::test
