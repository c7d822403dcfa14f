#include "random/program.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "oracle.h"
#include "random/nesting.h"
#include "runtime/record/record.h"
#include "support/error.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using Id = RandomProgram::Id;

/// A copy on the default device.
Tensor laid_out(const Tensor& x, RandomProgram::Layout layout) {
  const Device device = default_device();
  const auto copy = [&](const auto& arrange) {
    const OracleScope oracle;
    const DeviceScope on_cpu(Device::cpu());
    const Tensor arranged = arrange();
    std::vector<std::byte> bytes(static_cast<std::size_t>(arranged.numel() * size_of(x.dtype())));
    arranged.read(x.dtype(), bytes);
    const DeviceScope on_device(device);
    return from_bytes(bytes, arranged.shape(), x.dtype());
  };
  switch (layout) {
    case RandomProgram::Layout::ColumnMajor: return copy([&] { return x.transpose(0, -1); }).transpose(0, -1);
    case RandomProgram::Layout::Offset: return copy([&] { return pad(x, {1, 0}); }).slice(-1, 1);
    case RandomProgram::Layout::Stepped:
      return copy([&] { return repeat_interleave(x, 2, -1); }).slice(-1, 0, to_end, 2);
    case RandomProgram::Layout::Dense: break;
  }
  return copy([&] { return x; });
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
    parameter.copy_(flip(parameter, -1) + (parameter.size(0) > 0 ? parameter[0] : parameter));
  }
}

}  // namespace

std::vector<Id> RandomProgram::live_values() const {
  std::vector<bool> needed(values.size());
  for (const Id output : outputs) needed[output] = true;
  std::vector<Id> live;
  for (Id id = needed.size(); id-- > 0;) {
    if (!needed[id]) continue;
    live.insert(live.begin(), id);
    for (const Id operand : values[id].operands) needed[operand] = true;
  }
  return live;
}

Tensors RandomProgram::make_inputs(bool precise) const {
  Tensors inputs;
  for (const Id id : live_values()) {
    if (values[id].apply) continue;
    const Tensor& elements = values[id].result;
    inputs.push_back(
        laid_out(precise && is_floating(elements.dtype()) ? elements.to(DType::Float64) : elements, values[id].layout));
    if (!values[id].is_parameter) continue;
    // Only a pinned tensor is overwritten where it lies, as a module's parameters are.
    if (id % 4 != 3) runtime::pin(inputs.back());
    if (order > 0) inputs.back().requires_grad_();
  }
  return inputs;
}

Tensors RandomProgram::run_ops(const Tensors& inputs) const {
  Tensors computed(values.size());
  auto input = inputs.begin();
  for (const Id id : live_values()) {
    const Value& value = values[id];
    Tensors operands;
    for (const Id operand : value.operands) operands.push_back(computed[operand]);
    computed[id] = !value.apply ? *input++ : value.apply(operands);
  }
  Tensors results;
  for (const Id output : outputs) results.push_back(computed[output]);
  return results;
}

Tensors RandomProgram::forward(const Tensors& inputs) const {
  switch (nesting) {
    case Nesting::None: break;
    case Nesting::PlainCall: return detail::map_tensors(run_ops(inputs), [](const Tensor& x) { return clone(x); });
    case Nesting::Call: return subprogram([this](const Tensors& given) { return run_ops(given); })(inputs);
    case Nesting::PlainLoop:
    case Nesting::Scan: return as_loop(*this, inputs);
    case Nesting::PlainMap: return as_examples(*this, inputs, 3);
    case Nesting::Map: return as_map(*this, inputs, 3);
    case Nesting::Examples: return as_examples(*this, inputs, 12);  // Fewer would seldom be batched.
  }
  return run_ops(inputs);
}

RandomProgram RandomProgram::flattened() const {
  RandomProgram plain = *this;
  if (nesting == Nesting::Call) plain.nesting = Nesting::PlainCall;
  if (nesting == Nesting::Scan) plain.nesting = Nesting::PlainLoop;
  if (nesting == Nesting::Map) plain.nesting = Nesting::PlainMap;
  return plain;
}

Tensors RandomProgram::finish(const Tensors& inputs, Tensors results) const {
  Tensors parameters;
  auto input = inputs.begin();
  for (const Id id : live_values()) {
    if (values[id].is_parameter) parameters.push_back(*input);
    if (!values[id].apply) ++input;
  }

  Tensors gradients(parameters.size());
  for (int done = 0; done < order && !parameters.empty(); ++done) {
    gradients = gradients_of(done == 0 ? results : gradients, parameters, done + 1 < order);
    // Where one way has no path to a parameter, the other may have one that carries only zeros.
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!gradients[i].defined() && any(&Value::has_stand_in)) gradients[i] = zeros_like(parameters[i]);
    }
    results.insert(results.end(), gradients.begin(), gradients.end());
  }

  const auto guard = no_grad();
  for (std::size_t i = 0; updates && i < parameters.size(); ++i) {
    if ((seed + i) % 3 == 0) results.push_back(parameters[i].unsqueeze(0));
    update(parameters[i], (seed + i) % 4 == 0 ? Tensor() : gradients[i]);
  }
  return results;
}

bool RandomProgram::any(bool Value::* mark) const {
  return std::ranges::any_of(live_values(), [&](Id id) { return values[id].*mark; });
}

bool RandomProgram::draws_numbers() const {
  return std::ranges::any_of(live_values(), [&](Id id) {
    return std::ranges::any_of(std::array{"dropout", "rand", "bernoulli"},
                               [&](const char* word) { return values[id].text.find(word) != std::string::npos; });
  });
}

std::string RandomProgram::to_string() const {
  constexpr std::array nestings{"",
                                ", copied",
                                ", as a subprogram",
                                ", as a loop",
                                ", as a scan",
                                ", for 3 examples",
                                ", under vmap",
                                ", for 12 examples"};
  std::string text = fmt::format("seed {}, derivatives of order {}{}{}\n", seed, order, updates ? ", updated" : "",
                                 nestings.at(static_cast<std::size_t>(nesting)));
  for (const Id id : live_values()) {
    const Value& value = values[id];
    constexpr std::array layouts{"", ", column-major", ", offset", ", stepped"};
    text += fmt::format("  v{} = {}{}  // {}{}\n", id, value.text, layouts.at(static_cast<std::size_t>(value.layout)),
                        value.result.dtype(), value.result.shape());
  }
  return text + fmt::format("  return v{}\n", fmt::join(outputs, ", v"));
}

}  // namespace warmfuse::test
