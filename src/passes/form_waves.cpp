#include <algorithm>
#include <unordered_map>

#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using codegen::Task;
using codegen::Uses;
using ir::Id;
using WaveTable = std::unordered_map<Id, int>;

// A larger loop is worth sharing among the CPU's threads by itself.
constexpr std::int64_t most_elements_in_a_wave = 8192;

/// The input that each updated value overwrites.
WaveTable update_targets(const ir::Program& program, const codegen::Schedule& schedule) {
  WaveTable targets;
  for (const auto& [target, value] : program.updates) targets[schedule.placement.layout(value).base] = target;
  return targets;
}

void sort_into_waves(const ir::Program& program, const codegen::Schedule& schedule, const WaveTable& targets,
                     std::span<Task> run) {
  // The wave after the last that touches each node's memory.
  WaveTable after_writes;
  WaveTable after_reads;
  std::vector<std::pair<int, Task>> waves;
  for (Task& task : run) {
    const Uses uses = uses_of(program, schedule, task);
    int wave = 0;
    for (const Id buffer : uses.reads) wave = std::max(wave, after_writes[buffer]);
    for (const Id buffer : uses.writes) {
      // An update stays behind the readers of the old value, so that it can still be made in place.
      const auto target = targets.find(buffer);
      wave = std::max({wave, after_writes[buffer], target == targets.end() ? 0 : after_reads[target->second]});
    }
    for (const Id buffer : uses.reads) after_reads[buffer] = std::max(after_reads[buffer], wave + 1);
    for (const Id buffer : uses.writes) after_writes[buffer] = wave + 1;
    waves.emplace_back(wave, std::move(task));
  }
  std::ranges::stable_sort(waves, {}, &std::pair<int, Task>::first);
  for (std::size_t i = 0; i < run.size(); ++i) {
    run[i] = std::move(waves[i].second);
    run[i].joins_previous = i > 0 && waves[i].first == waves[i - 1].first;
  }
}

/// Of each run of the optimizer's loops.
void form_update_waves(const ir::Program& program, const codegen::Schedule& schedule, std::span<Task> tasks) {
  const WaveTable targets = update_targets(program, schedule);
  const auto of_optimizer = [&](const Task& task) {
    return task.anchor == ir::no_id && program[task.group->nodes.front()].origin.role == ir::Role::Optimizer;
  };
  for (auto first = tasks.begin(); first != tasks.end();) {
    first = std::find_if(first, tasks.end(), of_optimizer);
    const auto last = std::find_if_not(first, tasks.end(), of_optimizer);
    sort_into_waves(program, schedule, targets, {first, last});
    first = last;
  }
}

bool updates_from_flat_buffer(const ir::Program& program, const Task& task) {
  if (!task.loop || program[task.group->nodes.front()].origin.role != ir::Role::Optimizer) return false;
  return std::ranges::any_of(task.loop->bindings, [&](const codegen::Binding& binding) {
    const ir::Id base = binding.layout.base;
    return base != ir::no_id && binding.layout.offset > 0 && program[base].shape.size() == 1;
  });
}

}  // namespace

void form_waves(Work& work) {
  const ir::Program& program = *work.program;
  const codegen::Schedule& schedule = work.schedule;
  std::vector<Task>& tasks = work.tasks;
  const WaveTable targets = update_targets(program, schedule);
  const auto only_casts_inputs = [&](const Task& task) {
    const auto is_cast = [&](Id id) {
      return program[id].op == ir::Op::Cast && program[id].origin.role == ir::Role::Forward;
    };
    if (!std::ranges::all_of(task.group->nodes, is_cast)) return false;
    const Uses uses = uses_of(program, schedule, task);
    return std::ranges::all_of(uses.reads, [&](Id id) { return program[id].op == ir::Op::Input; }) &&
           std::ranges::none_of(uses.writes, [&](Id id) { return targets.contains(id); });
  };
  sort_into_waves(program, schedule, targets,
                  {tasks.begin(), std::stable_partition(tasks.begin(), tasks.end(), only_casts_inputs)});
  form_update_waves(program, schedule, tasks);
}

void fuse_flat_updates(Work& work) {
  const std::vector<codegen::Chain>& chains = work.chains;
  const std::span<Task> rest =
      std::span(work.tasks).subspan(chains.empty() ? 0 : chains.back().first + chains.back().count);
  if (std::ranges::none_of(rest, [&](const Task& task) { return updates_from_flat_buffer(*work.program, task); }))
    return;
  form_update_waves(*work.program, work.schedule, rest);
  const auto is_small = [](const Task& task) { return task.group->numel <= most_elements_in_a_wave; };
  for (auto first = rest.begin(); first != rest.end();) {
    const auto last = first + std::ssize(codegen::first_wave({first, rest.end()}));
    const auto large = std::stable_partition(first, last, is_small);
    for (auto task = first; task != last; ++task) task->joins_previous = task != first && task < large;
    first = last;
  }
}

}  // namespace warmfuse::passes
