#include "codegen/task.h"

#include <algorithm>

#include "codegen/lower_attention.h"
#include "ir/dump.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"

namespace warmfuse::codegen {
namespace {

using ir::Op;

void log_instructions(const ir::Program& program, const Schedule& schedule) {
  for (std::size_t i = 0; i < schedule.groups.size(); ++i) {
    for (const ir::Id id : schedule.groups[i].nodes) {
      log(Topic::Passes,
          fmt::format("instruction {}: {}{}", i, to_string(program, id), schedule.stored[id] ? ", stored" : ""));
    }
  }
}

void dump_instructions(const ir::Program& program, const Schedule& schedule) {
  std::vector<std::vector<ir::Id>> groups;
  groups.reserve(schedule.groups.size());
  for (const Group& group : schedule.groups) groups.push_back(group.nodes);
  ir::dump("instructions", program, groups);
}

}  // namespace

std::vector<Task> tasks_of(const ir::Program& program, const Schedule& schedule) {
  if (log_enabled(Topic::Passes)) log_instructions(program, schedule);
  if (dump_enabled()) dump_instructions(program, schedule);
  std::vector<Task> tasks;
  tasks.reserve(schedule.groups.size());
  for (const Group& group : schedule.groups) {
    const Op op = group.anchor == ir::no_id ? Op::Copy : program[group.anchor].op;
    Task& task = tasks.emplace_back(Task{.group = &group, .anchor = group.anchor, .op = op, .loop = {}});
    if (has(op, ir::Serial) || op == Op::Scan || op == Op::GroupedMatmul || is_collective(op)) continue;
    if (has(op, ir::Convolves)) continue;
    task.loop = is_region(op) ? lower_attention_tile(program, schedule.placement, group.anchor)
                              : lower(program, schedule, group);
    if (settings().verify && !task.loop->kernel.stores.empty()) verify(task.loop->kernel);
  }
  return tasks;
}

std::int64_t count_matmuls(std::span<const Task> tasks) {
  return std::ranges::count(tasks, Op::Matmul, &Task::op) + std::ranges::count(tasks, Op::GroupedMatmul, &Task::op);
}

std::span<const Task> first_wave(std::span<const Task> tasks) {
  return {tasks.begin(), std::ranges::find(tasks.begin() + 1, tasks.end(), false, &Task::joins_previous)};
}

Uses uses_of(const ir::Program& program, const Schedule& schedule, const Task& task) {
  Uses uses;
  if (task.anchor != ir::no_id) {
    const ir::Node& anchor = program[task.anchor];
    for (const ir::Id input : anchor.inputs) uses.reads.push_back(schedule.placement.layout(input).base);
    if (anchor.op != Op::Matmul || schedule.stored[task.anchor]) uses.writes.push_back(task.anchor);
    for (const ir::Id result : schedule.placement.results(task.anchor)) uses.writes.push_back(result);
  }
  if (!task.loop) return uses;
  for (const Binding& binding : task.loop->bindings) {
    if (binding.layout.base != ir::no_id) (binding.written ? uses.writes : uses.reads).push_back(binding.layout.base);
  }
  return uses;
}

}  // namespace warmfuse::codegen
