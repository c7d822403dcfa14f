#include "jit/cuda/backend.h"

#include <algorithm>

#include "jit/cuda/compiler.h"
#include "jit/cuda/executable.h"
#include "jit/cuda/lowering.h"
#include "jit/waves.h"
#include "passes/passes.h"
#include "support/log.h"
#include "support/settings.h"

namespace warmfuse::exec::cuda {
namespace {

using ir::Op;

void lower_wave(Lowering& lowering, std::span<const Task> wave) {
  const Task& task = wave.front();
  if (is_collective(task.op)) return lower_collective(lowering, task.anchor);
  if (!task.loop) return lower_serial(lowering, task.anchor);
  if (task.op == Op::Matmul) return lower_matmul(lowering, task.anchor, *task.loop);
  if (is_region(task.op)) return lower_attention(lowering, task.anchor);
  std::vector<PlacedLoop> loops;
  for (const Task& each : wave) loops.push_back(lowering.place(*each.loop));
  lower_loops(lowering, loops);
}

std::vector<Stretch> lower_all(Lowering& lowering, std::span<const Task> tasks, const MemoryPlan& plan) {
  std::vector<Stretch> stretches;
  while (!tasks.empty()) {
    const std::span<const Task> wave = first_wave(tasks);
    tasks = tasks.subspan(wave.size());
    lower_wave(lowering, wave);
    lowering.end_task();
    Stretch& stretch = stretches.emplace_back(Stretch{.end = lowering.launches.size(), .tasks = {}});
    stretch.role = lowering.program[wave.front().group->nodes.front()].origin.role;
    for (const Task& task : wave)
      stretch.tasks.emplace_back(lowering.program, lowering.schedule, *task.group, lowering.kernels.take_latest());
  }
  if (plan.late_copies.empty()) return stretches;
  std::vector<Move> moves;
  std::int64_t bytes = 0;
  for (const LateCopy& copy : plan.late_copies) {
    moves.push_back({.to = copy.to, .from = copy.from, .bytes = copy.bytes});
    bytes += copy.bytes;
  }
  const KernelHandle relay = request(lowering.kernels, lowering.gpu, codegen::cuda::FixedSpec());
  std::ranges::move(relay_launches(relay, moves, lowering.gpu.failure()), std::back_inserter(lowering.launches));
  stretches.emplace_back(Stretch{.end = lowering.launches.size(), .tasks = {}}).tasks.emplace_back(bytes);
  return stretches;
}

}  // namespace

Built build(Device device, ir::Program&& program, passes::PassMask disabled) {
  Gpu& gpu = Gpu::of(device);
  if (!attention_fits(gpu, program)) {
    log(Topic::Cuda, "attention's heads are too wide for this GPU's shared memory, so it runs unfused");
    program = passes::expand_regions(program);
  }
  const ir::Program optimised = passes::optimise(std::move(program), disabled);
  const codegen::Schedule schedule = passes::schedule(optimised, disabled);
  std::vector<Task> tasks = tasks_of(optimised, schedule);
  form_waves(optimised, schedule, tasks);
  MemoryPlan plan =
      plan_memory(optimised, schedule, tasks, {.alignment = 256, .gated = true, .separate = settings().cuda_sync});

  Lowering lowering(gpu, optimised, schedule, plan);
  std::vector<Stretch> stretches = lower_all(lowering, tasks, plan);
  CoreReport report{.instructions = std::ssize(tasks) + std::ssize(plan.late_copies),
                    .matmuls = count_matmuls(tasks),
                    .workspace_bytes = lowering.workspace_bytes()};
  auto executable = make_executable(lowering, plan, std::move(stretches));
  const KernelBatch::Outcome outcome = lowering.kernels.load();
  report.bytes = outcome.code_bytes;
  report.kernels_compiled = outcome.compiled;
  report.kernels_loaded = outcome.loaded;
  return {.executable = std::move(executable),
          .result_bytes = std::move(plan.result_bytes),
          .outputs = std::move(plan.outputs),
          .report = report};
}

}  // namespace warmfuse::exec::cuda
