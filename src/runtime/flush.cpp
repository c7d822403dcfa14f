#include <algorithm>

#include "runtime/miss_reason.h"
#include "runtime/recorder.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;

/// The tracked nodes whose gradient would have to pass a spent one.
ir::PerNode<bool> behind_spent_nodes(Recording& r) {
  const ir::Program& program = r.builder.program;
  ir::PerNode<bool> behind(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    const ir::Node& node = program[id];
    behind[id] = node.tracked &&
                 (r.marks(id).spent || std::ranges::any_of(node.inputs, [&](Id input) { return behind[input]; }));
  }
  return behind;
}

/// Makes each pending tensor that still has a handle an output, or an update if it is pinned.
void choose_results(Recording& r, Closed& closed) {
  ir::Program& program = r.builder.program;
  const ir::PerNode<bool> spent = r.has_spent_nodes ? behind_spent_nodes(r) : ir::PerNode<bool>();
  std::vector<std::pair<Id, TensorPtr>> outputs;
  for (const Recording::Pending& pending : r.pending) {
    TensorPtr tensor = pending.tensor.lock();
    if (!tensor) continue;
    ir::Value value = r.builder[tensor->binding.value];
    const bool has_history = has_pending_history(*tensor);
    const bool is_spent = has_history && r.has_spent_nodes && spent[value.id];
    if (is_spent) closed.spent.push_back(tensor.get());
    if (is_spent || !has_history) value = detach(value);
    if (tensor->pinned && !has_history && tensor->array.is_dense()) {
      program.updates.push_back({.target = r.input_of.at(tensor.get()).node, .value = value.id});
      closed.segment.updated.push_back(std::move(tensor));
    } else {
      outputs.emplace_back(value.id, std::move(tensor));
    }
  }
  if (outputs.size() > 1) std::ranges::stable_sort(outputs, {}, &std::pair<Id, TensorPtr>::first);
  for (auto& [id, tensor] : outputs) {
    program.outputs.push_back(id);
    closed.segment.outputs.push_back(std::move(tensor));
  }
}

CompiledPtr compile(const Recording& r) {
  const auto argument_of = [&](int input) {
    const auto found = std::ranges::find(r.arguments, r.input_tensors[input].get());
    return found == r.arguments.end() || *found == nullptr ? -1 : static_cast<int>(found - r.arguments.begin());
  };
  thread_local cache::Hasher content;
  content.clear();
  hash_into(content, r.builder.program);
  return obtain(
      content, Direction::Forward, r.account.get(),
      [&] { return ir::BackwardProgram{.program = r.builder.program, .inputs = {}, .sources = {}, .gradients = {}}; },
      [&](const ir::Program& program) { return miss_reason(program, r.account.get(), argument_of); });
}

/// Leaves no tensor pending, and the recording empty but with its memory.
void reset(Recording& r, bool succeeded) {
  for (Recording::Pending& pending : r.pending) {
    const TensorPtr tensor = pending.tensor.lock();
    if (!tensor) continue;
    tensor->recording = nullptr;
    if (!succeeded) tensor->edge = std::move(pending.previous_edge);
  }
  r.builder.program.nodes.clear();
  r.builder.program.outputs.clear();
  r.builder.program.updates.clear();
  r.scalars.clear();
  r.random_slots.clear();
  r.inputs.clear();
  r.input_tensors.clear();
  r.input_of =
      decltype(r.input_of)();  // Clearing would sweep every bucket that a large program left, at each small one.
  r.sources.clear();
  r.pending.clear();
  r.all_marks.clear();
  r.has_spent_nodes = false;
}

}  // namespace

void flush(FunctionRef<void(const Closed&)> before_run) {
  Recording& r = recording();
  Closed closed;
  if (r.builder.program.size() == 0) return before_run(closed);

  std::exception_ptr refusal;
  try {
    Segment& segment = closed.segment;
    choose_results(r, closed);
    segment.compiled = compile(r);
    segment.account = r.account;
    segment.inputs = std::move(r.inputs);
    segment.scalars = r.scalars;
    if (!segment.compiled->needs.outputs.empty()) {
      for (const Recording::Source& source : r.sources) segment.sources.push_back(source.edge);
    }
    try {
      before_run(closed);
    } catch (...) {
      refusal = std::current_exception();
    }
    run(segment);
    for (TensorImpl* const tensor : closed.spent) tensor->edge = spent_edge();
  } catch (...) {
    reset(r, false);
    throw;
  }
  reset(r, true);
  if (refusal) std::rethrow_exception(refusal);
}

}  // namespace warmfuse::runtime
