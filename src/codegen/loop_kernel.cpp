#include "codegen/loop_kernel.h"

#include <algorithm>
#include <limits>

#include "support/error.h"

namespace warmfuse::codegen {

using ir::Op;

Level level_of(Access access) {
  return access == Access::Uniform ? Level::Uniform : access == Access::Row ? Level::Row : Level::Element;
}

bool is_per_element(const LoopKernel& kernel, const Store& store) {
  return store.index >= 0 || level_of(kernel.operands[store.operand].access) == Level::Element;
}

Staging stage(const LoopKernel& kernel) {
  Staging staging;
  staging.stashes.assign(kernel.steps.size(), -1);
  for (const Step& step : kernel.steps) {
    Level level = step.operand < 0 ? Level::Uniform : level_of(kernel.operands[step.operand].access);
    int sweep = 0;
    for (const int arg : step.args) {
      level = std::max(level, staging.levels[arg]);
      sweep = std::max(sweep, staging.stages[arg]);
    }
    for (const int arg : step.args) {
      const bool reloads = kernel.steps[arg].kind == Step::Kind::Load || kernel.steps[arg].kind == Step::Kind::Position;
      if (staging.levels[arg] == Level::Element && staging.stages[arg] < sweep && !reloads &&
          staging.stashes[arg] < 0) {
        staging.stashes[arg] = staging.stash_count++;
      }
    }
    const bool reduces = step.kind == Step::Kind::Reduce;
    if (reduces) staging.last_sweep = std::max(staging.last_sweep, sweep);
    staging.levels.push_back(reduces ? Level::Row : level);
    staging.stages.push_back(reduces ? sweep + 1 : sweep);
  }
  for (const Store& store : kernel.stores) {
    if (is_per_element(kernel, store)) staging.last_sweep = std::max(staging.last_sweep, staging.stages[store.value]);
  }
  return staging;
}

Op combiner_of(Op reduction) {
  return reduction == Op::Sum ? Op::Add : reduction == Op::Max ? Op::Maximum : Op::Minimum;
}

Scalar identity_of(Op combiner, DType dtype) {
  if (combiner == Op::Add) return 0;
  const bool least = combiner == Op::Maximum;
  if (is_floating(dtype)) return (least ? -1 : 1) * std::numeric_limits<double>::infinity();
  const std::int64_t greatest =
      dtype == DType::Int32 ? std::numeric_limits<std::int32_t>::max() : std::numeric_limits<std::int64_t>::max();
  return least ? -greatest - 1 : greatest;
}

void hash_into(cache::Hasher& hasher, const LoopKernel& kernel) {
  hasher.add(kernel.operands.size()).add(kernel.steps.size()).add(kernel.stores.size());
  for (const Operand& operand : kernel.operands) hasher.add(operand.dtype).add(operand.access);
  for (const Step& step : kernel.steps) {
    hasher.add(step.kind).add(step.dtype).add(step.op).add_all(step.args).add(step.operand).add(step.bits);
  }
  for (const Store& store : kernel.stores) hasher.add(store.operand).add(store.value).add(store.op).add(store.index);
}

void verify(const LoopKernel& kernel) {
  const auto require = [&](bool condition, std::string_view fault) {
    if (!condition) internal_error("{} in the kernel\n{}", fault, to_string(kernel));
  };
  for (int i = 0; i < std::ssize(kernel.steps); ++i) {
    const Step& step = kernel.steps[i];
    require(std::ranges::all_of(step.args, [&](int arg) { return arg >= 0 && arg < i; }), "a step uses a later one");
    require(step.operand < std::ssize(kernel.operands), "an unknown operand");
    require(step.kind != Step::Kind::Compute || std::ssize(step.args) == ir::info(step.op).arity, "a wrong arity");
  }
  const Staging staging = stage(kernel);
  require(!kernel.stores.empty(), "no store");
  for (const Store& store : kernel.stores) {
    require(kernel.operands.at(store.operand).dtype == kernel.steps.at(store.value).dtype, "a store of another dtype");
    require(is_per_element(kernel, store) || staging.levels[store.value] != Level::Element,
            "a row stored in one place");
  }
}

std::string to_string(const LoopKernel& kernel) {
  constexpr auto accesses = std::to_array({"uniform", "row", "dense", "strided"});
  constexpr auto kinds = std::to_array({"constant", "load", "position", "random", "gather", "", "reduce "});
  const auto describe = [&](int operand) {
    return fmt::format(" @{} {}", operand, accesses.at(static_cast<std::size_t>(kernel.operands.at(operand).access)));
  };
  std::string text;
  for (std::size_t i = 0; i < kernel.steps.size(); ++i) {
    const Step& step = kernel.steps[i];
    text += fmt::format("  ${} = {} {}", i, step.dtype, kinds.at(static_cast<std::size_t>(step.kind)));
    if (step.kind == Step::Kind::Compute || step.kind == Step::Kind::Reduce) text += ir::info(step.op).name;
    if (step.kind == Step::Kind::Constant) text += fmt::format(" {}", decode(step.bits, step.dtype).real());
    if (step.operand >= 0) text += describe(step.operand);
    for (const int arg : step.args) text += fmt::format(" ${}", arg);
    text += '\n';
  }
  for (const Store& store : kernel.stores) {
    text += fmt::format("  {} ${} to{}", ir::info(store.op).name, store.value, describe(store.operand));
    text += store.index < 0 ? "\n" : fmt::format(" at ${}\n", store.index);
  }
  return text;
}

}  // namespace warmfuse::codegen
