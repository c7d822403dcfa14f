#include "jit/cpu/matmul_split.h"

#include <algorithm>
#include <limits>

#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// What handing a task to another thread costs, in cycles.
constexpr double task_overhead = 4000;
// Threads do not run evenly, so the last ends about this share of a task after the others. Several tasks for each
// let the faster take over, which pays where they repeat little packing.
constexpr double straggling = 0.1;
constexpr std::int64_t tasks_per_thread = 8;
// These bound the scratch memory in which products build up.
constexpr std::int64_t max_task_bands = 86;
constexpr std::int64_t max_sliced_elements = 1 << 20;
// Cycles to store an element of a slice's product, and to fetch and add it on another thread.
constexpr double slice_cost = 0.7;

}  // namespace

MatmulSplit choose_split(const Gemm& gemm, const MatmulSizes& sizes, std::int64_t row_multiple, bool packs_b) {
  const std::int64_t threads = thread_count();
  const auto time_of = [&](std::int64_t tasks, double each) {
    return (static_cast<double>(divide_up(tasks, threads)) + straggling) * each + (tasks > 1 ? task_overhead : 0);
  };
  MatmulSplit split;
  double best = std::numeric_limits<double>::infinity();

  // Each task packs its own operands, so smaller blocks repeat more work.
  const std::int64_t fewest_down = divide_up(sizes.rows, max_task_bands * gemm.engine().band_rows);
  const std::int64_t most_tasks = divide_up(threads == 1 ? 1 : tasks_per_thread * threads, sizes.batches);
  const std::int64_t most_across = std::min(most_tasks, divide_up(sizes.columns, gemm.panel_width()));
  for (std::int64_t across = 1; across <= most_across; ++across) {
    const std::int64_t most_down =
        std::min(fewest_down - 1 + divide_up(most_tasks, across), divide_up(sizes.rows, row_multiple));
    for (std::int64_t down = fewest_down; down <= most_down; ++down) {
      MatmulSplit next{.rows = round_up(divide_up(sizes.rows, down), row_multiple),
                       .columns = round_up(divide_up(sizes.columns, across), gemm.panel_width())};
      next.across = divide_up(sizes.columns, next.columns);
      next.blocks = divide_up(sizes.rows, next.rows) * next.across;
      const double each = gemm.cost(std::min(next.rows, sizes.rows), next.columns, sizes.depth, packs_b);
      const double time = time_of(sizes.batches * next.blocks, each);
      if (time >= best) continue;
      best = time;
      next.batches = static_cast<std::int64_t>(2 * task_overhead / each) + 1;
      next.tasks = divide_up(sizes.batches, next.batches) * next.blocks;
      split = next;
    }
  }

  // A small product of a great depth, as a weight's gradient often is, repeats nothing when it is cut along the depth.
  const std::int64_t slices = divide_up(sizes.depth, gemm.depth_step());
  const std::int64_t elements = sizes.rows * sizes.columns;
  if (threads == 1 || !sizes.may_slice || sizes.batches > 1) return split;
  if (slices == 1 || elements > max_sliced_elements / slices) return split;
  const double each = gemm.cost(sizes.rows, sizes.columns, gemm.depth_step(), packs_b);
  if (time_of(slices, each + slice_cost * static_cast<double>(elements)) + task_overhead >= best) return split;
  return {.rows = sizes.rows, .columns = sizes.columns, .slices = slices, .tasks = slices};
}

}  // namespace warmfuse::exec::cpu
