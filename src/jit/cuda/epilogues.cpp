#include "jit/cuda/epilogues.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ir/activations.h"
#include "ir/differentiate.h"
#include "passes/pipeline.h"

namespace warmfuse::exec::cuda {
namespace {

using codegen::Step;
using ir::Id;
using ir::Op;
using ir::Value;

/// An activation as the passes leave it: a function of `x`, and for a derivative also of the incoming gradient.
struct Pattern {
  Activation activation;
  ir::Program program;
};

const std::vector<Pattern>& patterns() {
  static const auto* const all = [] {
    const auto pattern = [](Activation activation, Value (*function)(Value, Value)) {
      ir::Builder builder;
      const Value x = builder.input(DType::Float32, {2}, {1});
      const Value gradient = builder.input(DType::Float32, {2}, {1});
      builder.program.outputs = {function(x, gradient).id};
      return Pattern{activation, passes::optimise(std::move(builder.program), 0)};
    };
    const auto gelu_gradient = [](Value x, Value gradient) {
      x.builder->tracking = x.builder->program.nodes[x.id].tracked = true;
      const std::array seeds{ir::Seed{.value = tanh_gelu(x).id, .grad = gradient.id}};
      x.builder->tracking = false;
      return differentiate(*x.builder, seeds, std::array{x.id})[0];
    };
    return new std::vector{
        pattern(Activation::Relu, [](Value x, Value) { return unless_at_most_zero(x, x); }),
        pattern(Activation::Gelu, [](Value x, Value) { return tanh_gelu(x); }),
        pattern(Activation::ReluGradient, ir::unless_at_most_zero),
        pattern(Activation::GeluGradient, gelu_gradient),
    };
  }();
  return *all;
}

class Parser {
 public:
  Parser(const codegen::Loop& loop, int result)
      : loop_(loop), steps_(loop.kernel.steps), dtype_(steps_[result].dtype), part_{.result = result} {}

  std::optional<LibraryPart> parse() {
    if (parse_sum(part_.result)) return part_;
    for (const auto& [activation, program] : patterns()) {
      const std::optional<Inputs> inputs = match(program, {{program.outputs[0], part_.result}}, {-1, -1});
      if (!inputs) continue;
      const auto [x, gradient] = *inputs;
      part_ = {.result = part_.result, .activation = activation};
      if (gradient < 0 ? parse_sum(x) : gradient == 0 && is_matrix(x)) {
        if (gradient >= 0) part_.input = steps_[x].operand;
        if (activation == Activation::Gelu) find_saved(x);
        return part_;
      }
    }
    return std::nullopt;
  }

 private:
  /// The steps that a pattern's two inputs stand for.
  using Inputs = std::array<int, 2>;
  using Pairs = std::vector<std::pair<Id, int>>;

  int past_roundings(int id) const {
    const auto is_rounding = [&](const Step& step) {
      if (step.kind != Step::Kind::Compute || step.op != Op::Cast) return false;
      return std::minmax({step.dtype, steps_[step.args[0]].dtype}) == std::pair(dtype_, DType::Float32);
    };
    while (is_half(dtype_) && is_rounding(steps_[id])) id = steps_[id].args[0];
    return id;
  }

  /// Whether each node of `pairs` can be its step, with the operands of sums and products in either order.
  std::optional<Inputs> match(const ir::Program& pattern, Pairs pairs, Inputs inputs) const {
    if (pairs.empty()) return inputs;
    const Id wanted = pairs.back().first;
    const ir::Node& node = pattern[wanted];
    const int id = past_roundings(pairs.back().second);
    const Step& step = steps_[id];
    pairs.pop_back();
    if (node.op == Op::Input) {
      const int earlier = std::exchange(inputs[wanted], id);
      return earlier < 0 || earlier == id ? match(pattern, std::move(pairs), inputs) : std::nullopt;
    }
    if (node.op == Op::Constant) {
      const bool same = step.kind == Step::Kind::Constant &&
                        encode(decode(step.bits, step.dtype), DType::Float64) ==
                            encode(decode(node.attrs.as<ir::attr::Constant>().bits, node.dtype), DType::Float64);
      return same ? match(pattern, std::move(pairs), inputs) : std::nullopt;
    }
    if (step.kind != Step::Kind::Compute || step.op != node.op) return std::nullopt;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) pairs.emplace_back(node.inputs[i], step.args[i]);
    const std::optional<Inputs> found = match(pattern, pairs, inputs);
    if (found || (node.op != Op::Add && node.op != Op::Mul) || step.args[0] == step.args[1]) return found;
    std::swap(pairs.back().second, pairs[pairs.size() - 2].second);
    return match(pattern, std::move(pairs), inputs);
  }

  const codegen::Binding* loaded(int id) const {
    return id != 0 && steps_[id].kind == Step::Kind::Load ? &loop_.bindings[steps_[id].operand] : nullptr;
  }
  bool is_matrix(int id) const { return loaded(id) != nullptr && steps_[id].dtype == dtype_; }
  bool is_bias(int id) const {
    const codegen::Binding* const binding = loaded(id);
    return binding != nullptr && binding->layout.strides.back() != 0 &&
           std::ranges::count(binding->layout.strides, 0) == loop_.dims.size() - 1;
  }

  /// The product, plus a bias or a residual or both.
  bool parse_sum(int id) {
    id = past_roundings(id);
    if (id == 0) return true;
    const Step& step = steps_[id];
    if (step.kind != Step::Kind::Compute || step.op != Op::Add) return false;
    for (const int side : {0, 1}) {
      const int term = past_roundings(step.args[side]);
      int& slot = is_bias(term) ? part_.bias : part_.residual;
      if (slot >= 0 || (!is_bias(term) && !is_matrix(term))) continue;
      slot = steps_[term].operand;
      return parse_sum(step.args[1 - side]);
    }
    return false;
  }

  void find_saved(int x) {
    if (!needed_steps(loop_.kernel, {part_.result})[0]) return;
    for (int id = part_.result - 1; id >= x; --id) {
      if (steps_[id].dtype == dtype_ && past_roundings(id) == x) part_.saved = id;
    }
  }

  const codegen::Loop& loop_;
  const std::vector<Step>& steps_;
  DType dtype_;
  LibraryPart part_;
};

}  // namespace

std::vector<bool> needed_steps(const codegen::LoopKernel& kernel, const std::vector<int>& given) {
  std::vector<bool> needed(kernel.steps.size());
  for (const codegen::Store& store : kernel.stores) needed[store.value] = true;
  for (int id = static_cast<int>(needed.size()) - 1; id >= 0; --id) {
    if (!needed[id] || std::ranges::find(given, id) != given.end()) continue;
    for (const int arg : kernel.steps[id].args) needed[arg] = true;
  }
  return needed;
}

std::vector<LibraryPart> library_parts(const codegen::Loop& epilogue, DType operand_dtype) {
  const std::vector<Step>& steps = epilogue.kernel.steps;
  std::vector<LibraryPart> parts;
  for (int id = static_cast<int>(steps.size()) - 1; id > 0; --id) {
    if (steps[id].kind != Step::Kind::Compute ||
        (steps[id].dtype != steps[0].dtype && steps[id].dtype != operand_dtype))
      continue;
    const std::optional<LibraryPart> part = Parser(epilogue, id).parse();
    if (part && (part->saved == 0 || !needed_steps(epilogue.kernel, {id, part->saved})[0])) parts.push_back(*part);
  }
  parts.emplace_back();
  return parts;
}

}  // namespace warmfuse::exec::cuda
