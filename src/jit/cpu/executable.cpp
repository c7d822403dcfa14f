#include "jit/cpu/executable.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "jit/cpu/convolution/instructions.h"
#include "jit/cpu/exchange_instruction.h"
#include "jit/cpu/float_mode.h"
#include "jit/cpu/guarded_run.h"
#include "jit/cpu/instructions.h"
#include "jit/cpu/turn_memory.h"
#include "jit/cpu/wave_instruction.h"
#include "jit/cpu/zero_rows.h"
#include "jit/description.h"
#include "jit/scan_plan.h"
#include "support/interrupt.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

struct CopyInstruction final : Instruction {
  explicit CopyInstruction(const LateCopy& late) : copy(late) {}

  void run(Frame frame) const override {
    std::memcpy(pointer_to<void>(copy.to.in(frame)), pointer_to<void>(copy.from.in(frame)),
                static_cast<std::size_t>(copy.bytes));
  }

  LateCopy copy;
};

struct ScanInstruction final : Instruction {
  explicit ScanInstruction(ScanPlan scan) : plan(std::move(scan)) {}

  void run(Frame frame) const override {
    const TurnMemory memory;
    plan.run(frame, {}, [](Address to, Address from, std::int64_t bytes) {
      std::memcpy(pointer_to<void>(to), pointer_to<void>(from), static_cast<std::size_t>(bytes));
    });
  }

  ScanPlan plan;
};

struct CpuExecutable final : Executable {
  RunNumber run(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& context) const override {
    frame[zero_slot] = 0;
    frame[scalars_slot] = address_of(scalars.data());
    frame[workspace_slot] = context.allocator->workspace(workspace_bytes);
    std::optional<FloatModeScope> mode;
    if (flushes) mode.emplace(FloatMode::current().flushing(true));
    try {
      run_all(frame);
    } catch (...) {
      finish_exchanges();  // They use the run's memory.
      throw;
    }
    return 0;
  }

  void execute(Frame frame, const RunContext& /*context*/) const override {
    InterruptibleScope::poll();
    for (const auto& instruction : instructions) instruction->run(frame);
  }

  void run_all(Frame frame) const {
    std::optional<InterruptibleScope> scope;
    if (interruptible > 0) scope.emplace();
    for (std::size_t i = 0; i < instructions.size(); ++i) {
      if (i == interruptible) scope.reset();
      if (scope) InterruptibleScope::poll();
      trace::enabled() ? run_traced(frame, i) : instructions[i]->run(frame);
    }
  }

  void run_traced(Frame frame, std::size_t i) const {
    trace::Span span(descriptions[i].category(), descriptions[i].name());
    const std::int64_t skipped_before = skipped_flops();
    instructions[i]->run(frame);
    span.stop_clock();
    if (!span) return;
    descriptions[i].add_to(span.args());
    if (skipped_flops() > skipped_before) span.args().add("skipped flops", skipped_flops() - skipped_before);
  }

  std::vector<std::unique_ptr<const Instruction>> instructions;
  std::vector<Description> descriptions;
  /// The run may be given up during so many instructions.
  std::size_t interruptible = 0;
  std::int64_t workspace_bytes = 0;
  bool flushes = settings().flush_subnormals;
};

/// Its scratch memory follows the values that are in use.
std::unique_ptr<Instruction> scan_instruction(const Planned& planned, ir::Id scan, CoreReport& report) {
  const std::int64_t start = planned.plan.free_during_scan.at(scan);
  ScanPlan plan(planned, scan, {workspace_slot, start});
  plan.add_to(report);
  report.workspace_bytes = std::max(report.workspace_bytes, start + plan.scratch_bytes());
  return std::make_unique<ScanInstruction>(std::move(plan));
}

/// Whether the instructions may take some tens of milliseconds. Shorter runs are spared the looks at the clock.
bool may_run_long(std::span<const Description> descriptions) {
  double cycles = 0;
  for (const Description& each : descriptions)
    cycles += 1000 + static_cast<double>(each.flops()) / 4 + static_cast<double>(each.bytes());
  return cycles > 1e8;
}

std::unique_ptr<Instruction> instruction_for(const Context& context, const Task& task) {
  if (is_collective(task.op)) return collective_instruction(context, task.anchor);
  if (task.op == ir::Op::GroupedMatmul) return grouped_instruction(context, task.anchor);
  if (has(task.op, ir::Convolves)) return convolution_instruction(context, task.anchor);
  if (!task.loop) return host_instruction(context, task.anchor);
  if (task.op == ir::Op::Matmul) return matmul_instruction(context, task.anchor, *task.loop);
  if (is_region(task.op)) return attention_instruction(context, task.anchor, *task.loop);
  return loop_instruction(context, *task.loop);
}

std::unique_ptr<Instruction> instruction_for(const Context& context, std::span<const Task> wave) {
  if (wave.size() == 1) return instruction_for(context, wave[0]);
  std::vector<std::unique_ptr<Instruction>> members;
  for (const Task& task : wave) members.push_back(instruction_for(context, task));
  return wave_instruction(std::move(members));
}

}  // namespace

Built lower_tasks(const Planned& planned) {
  const ir::Program& optimised = *planned.work.program;
  const codegen::Schedule& schedule = planned.work.schedule;
  const std::vector<codegen::Chain>& chains = planned.work.chains;
  const std::vector<Task>& tasks = planned.work.tasks;
  const MemoryPlan& plan = planned.plan;
  KernelBatch& kernels = planned.building.kernels;
  const PositionsRead positions_read = find_positions_read(optimised);
  const Context context{.program = optimised,
                        .schedule = schedule,
                        .places = plan.places,
                        .positions_read = positions_read,
                        .kernels = kernels,
                        .precision = passes::precision_of(planned.building.disabled)};
  auto executable = std::make_unique<CpuExecutable>();
  executable->descriptions.reserve(tasks.size() + plan.late_copies.size());
  const std::int64_t launches = std::ranges::count(tasks, false, &Task::joins_previous);
  CoreReport report{.instructions = launches + std::ssize(plan.late_copies) - std::ssize(plan.idle_tasks),
                    .workspace_bytes = plan.workspace_bytes};
  auto chain = chains.begin();
  for (int i = 0; i < std::ssize(tasks);) {
    if (std::ranges::binary_search(plan.idle_tasks, i)) {
      ++i;
      continue;
    }
    const bool chained = chain != chains.end() && chain->first == i;
    const std::span<const Task> rest = std::span(tasks).subspan(i);
    const std::span<const Task> own = chained ? rest.first(chain->count) : first_wave(rest);
    executable->instructions.push_back(chained                     ? chain_instruction(context, *chain++, own)
                                       : own[0].op == ir::Op::Scan ? scan_instruction(planned, own[0].anchor, report)
                                                                   : instruction_for(context, own));
    Description& description =
        executable->descriptions.emplace_back(optimised, schedule, *own[0].group, kernels.take_latest());
    for (const Task& task : own.subspan(1)) description.append({optimised, schedule, *task.group});
    i += static_cast<int>(own.size());
    if (i <= plan.undoable_tasks) executable->interruptible = executable->instructions.size();
  }
  if (!may_run_long(executable->descriptions)) executable->interruptible = 0;
  for (const LateCopy& copy : plan.late_copies) {
    executable->instructions.push_back(std::make_unique<CopyInstruction>(copy));
    executable->descriptions.emplace_back(copy.bytes);
  }
  executable->workspace_bytes = report.workspace_bytes;

  const std::optional<GuardedEnd> guarded = settings().guard_pages;
  return {.executable =
              guarded ? with_guard_pages(std::move(executable), optimised, plan, *guarded) : std::move(executable),
          .report = report};
}

}  // namespace warmfuse::exec::cpu
