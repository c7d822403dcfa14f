#include <algorithm>

#include "jit/cuda/compiler.h"
#include "jit/cuda/executable.h"
#include "jit/cuda/lowering.h"

namespace warmfuse::exec::cuda {
namespace {

using ir::Op;

void lower_wave(Lowering& lowering, std::span<const Task> wave) {
  const Task& task = wave.front();
  if (is_collective(task.op)) return lower_collective(lowering, task.anchor);
  if (task.op == Op::Scan) return lower_scan(lowering, task.anchor);
  if (task.op == Op::GroupedMatmul) return lower_grouped(lowering, task.anchor);
  if (!task.loop) return lower_serial(lowering, task.anchor);
  if (task.op == Op::Matmul) return lower_matmul(lowering, task.anchor, *task.loop);
  if (is_region(task.op)) return lower_attention(lowering, task.anchor);
  if (wave.size() == 1) return lower_tunable_loop(lowering, lowering.place(*task.loop));
  std::vector<PlacedLoop> loops;
  for (const Task& each : wave) loops.push_back(lowering.place(*each.loop));
  lower_loops(lowering, loops);
}

std::vector<Stretch> lower_all(Lowering& lowering, std::span<const Task> tasks, const MemoryPlan& plan) {
  std::vector<Stretch> stretches;
  for (const Task* const first = tasks.data(); !tasks.empty();) {
    const std::span<const Task> wave = first_wave(tasks);
    tasks = tasks.subspan(wave.size());
    if (std::ranges::binary_search(plan.idle_tasks, wave.data() - first)) continue;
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
  std::ranges::move(relay_launches(relay, moves, error_word_place), std::back_inserter(lowering.launches));
  stretches.emplace_back(Stretch{.end = lowering.launches.size(), .tasks = {}}).tasks.emplace_back(bytes);
  return stretches;
}

}  // namespace

Built lower_tasks(Gpu& gpu, const Planned& planned) {
  Lowering lowering(gpu, planned);
  std::vector<Stretch> stretches = lower_all(lowering, planned.work.tasks, planned.plan);
  CoreReport report = lowering.report;
  report.instructions =
      std::ssize(planned.work.tasks) + std::ssize(planned.plan.late_copies) - std::ssize(planned.plan.idle_tasks);
  report.workspace_bytes = lowering.workspace_bytes();
  return {.executable = make_executable(lowering, planned.plan, std::move(stretches)), .report = report};
}

}  // namespace warmfuse::exec::cuda
