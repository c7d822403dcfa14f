#include "codegen/cuda/loop_steps.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "codegen/cuda/elements.h"
#include "support/error.h"

namespace warmfuse::codegen::cuda {

StepWriter::StepWriter(const LoopSpec& spec)
    : kernel_(spec.kernel),
      form_(spec.form),
      words_(kernel_, form_),
      staging_(stage(kernel_)),
      computed_(kernel_.steps.size()) {}

std::string StepWriter::name(int step) const {
  return fmt::format("v{}{}", step, staging_.levels[step] == Level::Element ? "[i][e]" : "");
}

std::string StepWriter::pointer(int operand) const {
  return fmt::format("at<{}>(w[{}])", memory_type(kernel_.operands[operand].dtype), words_.operands[operand].address);
}

std::string StepWriter::offset(int operand, std::string_view column, int index) const {
  const LoopWords::Operand& at = words_.operands[operand];
  std::vector<std::string> terms;
  for (int axis = 0; axis < form_.outer_rank && at.outer_strides >= 0; ++axis) {
    terms.push_back(fmt::format("c{} * (Index)w[{}]", axis, at.outer_strides + axis));
  }
  if (kernel_.operands[operand].access == Access::Dense) terms.emplace_back(column);
  if (at.column_stride >= 0) terms.push_back(fmt::format("{} * (Index)w[{}]", column, at.column_stride));
  if (index >= 0) terms.push_back(fmt::format("{} * w[{}]", name(index), at.index_stride));
  return terms.empty() ? "0" : fmt::format("({})", fmt::join(terms, " + "));
}

std::string StepWriter::expression(const Step& step, std::string_view column) const {
  const auto position = [&] {
    return fmt::format("(w[{}] + {})", words_.operands[step.operand].address, offset(step.operand, column, -1));
  };
  switch (step.kind) {
    case Step::Kind::Constant: return literal(step.bits, step.dtype);
    case Step::Kind::Load:
    case Step::Kind::Gather: {
      const std::string place = offset(step.operand, column, step.args.empty() ? -1 : step.args[0]);
      return from_memory(fmt::format("{}[{}]", pointer(step.operand), place), step.dtype);
    }
    case Step::Kind::Position: return position();
    case Step::Kind::Random: return fmt::format("random_uniform({}, {})", name(step.args[0]), position());
    case Step::Kind::Compute: break;
    case Step::Kind::Reduce: internal_error("a reduction is not an expression");
  }
  std::vector<std::string> args;
  args.reserve(step.args.size());
  for (const int arg : step.args) args.push_back(name(arg));
  return elementwise(step.op, step.dtype, kernel_.steps[step.args.back()].dtype, args);
}

void StepWriter::hoist(Text& text, Level level, int stage) const {
  for (int i = 0; i < std::ssize(kernel_.steps); ++i) {
    const Step& step = kernel_.steps[i];
    if (staging_.levels[i] != level || staging_.stages[i] != stage || step.kind == Step::Kind::Reduce) continue;
    text.line("const {} v{} = {};", value_type(step.dtype), i, expression(step, ""));
  }
}

std::string StepWriter::vector_at(int operand, int index) const {
  return fmt::format("*(Pack<{}, V>*)({} + {})", memory_type(kernel_.operands[operand].dtype), pointer(operand),
                     offset(operand, "column", index));
}

std::string StepWriter::value(int id, Sweep& sweep) {
  if (staging_.levels[id] != Level::Element || computed_[id]) return name(id);
  computed_[id] = true;
  const Step& step = kernel_.steps[id];
  for (const int arg : step.args) value(arg, sweep);
  sweep.declarations.line("{} v{}[ITEMS][V];", value_type(step.dtype), id);

  const bool reads_run = step.kind == Step::Kind::Load ||
                         (step.kind == Step::Kind::Gather && staging_.levels[step.args[0]] != Level::Element);
  if (reads_run && kernel_.operands[step.operand].access == Access::Dense) {
    sweep.declarations.line("Pack<{}, V> in{}[ITEMS];", memory_type(step.dtype), id);
    sweep.loads.line("in{}[i] = {};", id, vector_at(step.operand, step.args.empty() ? -1 : step.args[0]));
    sweep.elements.line("{} = {};", name(id), from_memory(fmt::format("in{}[i].e[e]", id), step.dtype));
  } else {
    sweep.elements.line("{} = {};", name(id), expression(step, "(column + e)"));
  }
  return name(id);
}

std::string StepWriter::gate(int operand) const {
  return std::ranges::find(form_.gated, operand) == form_.gated.end() ? "" : "if (commit) ";
}

void StepWriter::store_elements(const Store& store, Sweep& sweep) {
  const auto [dtype, access] = kernel_.operands[store.operand];
  const std::string stored = to_memory(value(store.value, sweep), dtype);
  if (store.index >= 0) value(store.index, sweep);
  const std::string element =
      fmt::format("{}[{}]", pointer(store.operand), offset(store.operand, "(column + e)", store.index));
  if (store.index >= 0) {
    sweep.stores.line("UNROLL for (int e = 0; e < V; ++e) add_atomically(&{}, {});", element, stored);
  } else if (access == Access::Dense) {
    sweep.stores.line("Pack<{}, V> out{};", memory_type(dtype), store.operand);
    sweep.stores.line("UNROLL for (int e = 0; e < V; ++e) out{}.e[e] = {};", store.operand, stored);
    sweep.stores.line("{}{} = out{};", gate(store.operand), vector_at(store.operand, -1), store.operand);
  } else {
    sweep.stores.line("UNROLL for (int e = 0; e < V; ++e) {}{} = {};", gate(store.operand), element, stored);
  }
}

void StepWriter::store_once(Text& text, const Store& store) const {
  text.line("{}{}[{}] = {};", gate(store.operand), pointer(store.operand), offset(store.operand, "", -1),
            to_memory(name(store.value), kernel_.operands[store.operand].dtype));
}

}  // namespace warmfuse::codegen::cuda
