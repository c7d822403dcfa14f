#include "jit/core.h"

#include <cstring>

#include "codegen/lower_attention.h"
#include "jit/cpu/instructions.h"
#include "jit/memory.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"

namespace warmfuse::exec {
namespace {

// An estimate, for the cache's bound: an instruction with a handful of operands.
constexpr std::int64_t instruction_bytes = 1024;

thread_local Scratch workspace;

std::vector<Task> lower_groups(const ir::Program& program, const codegen::Schedule& schedule) {
  std::vector<Task> tasks;
  tasks.reserve(schedule.groups.size());
  for (const codegen::Group& group : schedule.groups) {
    Task& task = tasks.emplace_back(Task{.anchor = group.anchor, .loop = {}});
    if (group.anchor != ir::no_id && cpu::runs_on_host(program[group.anchor].op)) continue;
    const bool of_region = group.anchor != ir::no_id && is_region(program[group.anchor].op);
    task.loop =
        of_region ? lower_attention_tile(program, schedule.placement, group.anchor) : lower(program, schedule, group);
    if (settings().verify && !task.loop->kernel.stores.empty()) verify(task.loop->kernel);
  }
  return tasks;
}

void log_instructions(const ir::Program& program, const codegen::Schedule& schedule) {
  for (std::size_t i = 0; i < schedule.groups.size(); ++i) {
    for (const ir::Id id : schedule.groups[i].nodes) {
      log(Topic::Passes,
          fmt::format("instruction {}: {}{}", i, to_string(program, id), schedule.stored[id] ? ", stored" : ""));
    }
  }
}

}  // namespace

Core::Core(ir::Program program, passes::PassMask disabled) {
  const ir::Program optimised = passes::optimise(std::move(program), disabled);
  const codegen::Schedule schedule = passes::schedule(optimised, disabled);
  if (log_enabled(Topic::Passes)) log_instructions(optimised, schedule);
  const std::vector<Task> tasks = lower_groups(optimised, schedule);
  MemoryPlan plan = plan_memory(optimised, schedule, tasks);

  cpu::KernelBatch kernels;
  const cpu::Context context{.program = optimised, .schedule = schedule, .places = plan.places, .kernels = kernels};
  for (const Task& task : tasks) {
    if (!task.loop) {
      instructions_.push_back(cpu::host_instruction(context, task.anchor));
    } else if (task.anchor != ir::no_id && optimised[task.anchor].op == ir::Op::Matmul) {
      instructions_.push_back(cpu::matmul_instruction(context, task.anchor, *task.loop));
      ++report_.matmuls;
    } else if (task.anchor != ir::no_id && is_region(optimised[task.anchor].op)) {
      instructions_.push_back(cpu::attention_instruction(context, task.anchor, *task.loop));
    } else {
      instructions_.push_back(cpu::loop_instruction(context, *task.loop));
    }
  }
  const cpu::KernelBatch::Outcome outcome = kernels.load();

  late_copies_ = std::move(plan.late_copies);
  result_bytes_ = std::move(plan.result_bytes);
  outputs_ = std::move(plan.outputs);
  report_.instructions = std::ssize(instructions_) + std::ssize(late_copies_);
  report_.workspace_bytes = plan.workspace_bytes;
  report_.bytes = (report_.instructions + 1) * instruction_bytes + outcome.code_bytes;
  report_.kernels_compiled = outcome.compiled;
  report_.kernels_loaded = outcome.loaded;
}

void Core::run(std::span<Address> frame, std::span<const Bits> scalars) const {
  frame[zero_slot] = 0;
  frame[scalars_slot] = address_of(scalars.data());
  frame[workspace_slot] = address_of(workspace.reserve(report_.workspace_bytes));
  for (const auto& instruction : instructions_) instruction->run(frame);
  for (const LateCopy& copy : late_copies_) {
    std::memcpy(pointer_to<void>(copy.to.in(frame)), pointer_to<void>(copy.from.in(frame)),
                static_cast<std::size_t>(copy.bytes));
  }
}

void release_workspace() { workspace.release(); }

}  // namespace warmfuse::exec
