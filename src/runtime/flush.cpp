#include <algorithm>
#include <ranges>

#include "ir/differentiate.h"
#include "runtime/events.h"
#include "runtime/miss_reason.h"
#include "runtime/recorder.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;

ir::PerNode<bool> behind_spent_nodes(Recording& r) {
  ir::PerNode<bool> spent(r.builder.program.size());
  for (Id id = 0; id < r.builder.program.size(); ++id) spent[id] = r.marks(id).spent;
  return behind(r.builder.program, std::move(spent));
}

void sort_outputs(std::vector<Id>& values, std::vector<TensorPtr>& tensors) {
  std::vector<std::pair<Id, TensorPtr>> both;
  both.reserve(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) both.emplace_back(values[i], std::move(tensors[i]));
  std::ranges::stable_sort(both, {}, &std::pair<Id, TensorPtr>::first);
  for (std::size_t i = 0; i < values.size(); ++i) std::tie(values[i], tensors[i]) = std::move(both[i]);
}

/// Makes each pending tensor that still has a handle an output, or an update if it is pinned.
void choose_results(Recording& r, Segment& segment) {
  ir::Program& program = r.builder.program;
  const ir::PerNode<bool> spent = r.has_spent_nodes ? behind_spent_nodes(r) : ir::PerNode<bool>();
  for (const Recording::Pending& pending : r.pending) {
    TensorPtr tensor = pending.tensor.lock();
    if (!tensor) continue;
    ir::Value value = r.builder[tensor->binding.value];
    const bool has_history = has_pending_history(*tensor);
    const bool is_spent = has_history && r.has_spent_nodes && spent[value.id];
    if (is_spent) segment.spent.push_back(tensor.get());
    if (is_spent || !has_history) value = detach(value);
    // A GPU reports a failure when it is too late to keep the old buffer, so there every write is an update.
    const bool in_place = tensor->pinned || (tensor->array.device.is_cuda() && tensor->array.buffer);
    if (in_place && !has_history && tensor->array.is_dense()) {
      program.updates.push_back({.target = r.input_of.at(tensor.get()).node, .value = value.id});
      segment.updated.push_back(std::move(tensor));
    } else {
      program.outputs.push_back(value.id);
      segment.outputs.push_back(std::move(tensor));
    }
  }
  if (!std::ranges::is_sorted(program.outputs)) sort_outputs(program.outputs, segment.outputs);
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
      content, Direction::Forward, r.device, r.account.get(),
      [&] {
        return ir::BackwardProgram{
            .program = r.builder.program, .inputs = {}, .sources = {}, .gradients = {}, .spends = {}};
      },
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
  if (!succeeded) restore(r.replaced_grads);
  r.replaced_grads.clear();
  r.first_possible_check = 0;
  r.device = Device::cpu();
  r.builder.program.nodes.clear();
  if (!succeeded) r.builder.program.nodes.shrink_to_fit();  // It may have failed by its length.
  r.builder.program.outputs.clear();
  r.builder.program.updates.clear();
  r.scalars.clear();
  r.random_slots.clear();
  r.random_salts.clear();
  r.splits = {};
  r.inputs.clear();
  r.input_tensors.clear();
  r.input_of.clear();
  r.sources.clear();
  r.pending.clear();
  r.all_marks.clear();
  r.has_spent_nodes = false;
}

}  // namespace

ReusedSegment::ReusedSegment() {
  Segment& spare = recording().spare;
  inputs.swap(spare.inputs);
  scalars.swap(spare.scalars);
  outputs.swap(spare.outputs);
  updated.swap(spare.updated);
}

ReusedSegment::~ReusedSegment() {
  const auto hand_on = [](auto& list, auto& spare) {
    list.clear();
    list.swap(spare);
  };
  Segment& spare = recording().spare;
  hand_on(updated, spare.updated);
  hand_on(outputs, spare.outputs);
  hand_on(scalars, spare.scalars);
  hand_on(inputs, spare.inputs);
}

void restore(std::span<const ReplacedGrad> grads) {
  for (const ReplacedGrad& replaced : grads | std::views::reverse) {
    if (const TensorPtr owner = replaced.owner.lock()) owner->grad = make_tensor(replaced.grad);
  }
}

void flush(FunctionRef<void(const Segment&)> before_run) {
  Recording& r = recording();
  ReusedSegment segment;
  if (r.builder.program.size() == 0) return before_run(segment);

  std::exception_ptr refusal;
  try {
    trace::Span finding(trace::Category::Hash, "find core");
    r.check_length();
    choose_results(r, segment);
    segment.splits = splits_of_outputs(r);
    segment.compiled = compile(r);
    // A capture may be replayed in a trace that has yet to begin.
    if (finding || r.watcher != nullptr)
      segment.renames = module_renames(segment.compiled->module_nodes, r.builder.program);
    finding.end();
    segment.account = r.account;
    segment.inputs.swap(r.inputs);
    segment.scalars = r.scalars;
    if (!segment.compiled->needs.outputs.empty() || !segment.spent.empty()) {
      for (const Recording::Source& source : r.sources) segment.sources.push_back(source.edge);
    }
    try {
      before_run(segment);
    } catch (...) {
      refusal = std::current_exception();
    }
    run(segment);
  } catch (...) {
    reset(r, false);
    throw;
  }
  reset(r, true);
  if (refusal) std::rethrow_exception(refusal);
}

}  // namespace warmfuse::runtime
