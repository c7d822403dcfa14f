#include "jit/build.h"

namespace warmfuse::exec {

Built build(const Building& building, ir::Program program, std::optional<std::span<const int>> shared_inputs) {
  const Backend& backend = building.backend;
  const passes::Work work = passes::schedule(std::move(program), backend.target(), building.disabled,
                                             shared_inputs.value_or(std::span<const int>()));
  PlanOptions options = backend.plan_options();
  options.interruptible = !backend.queues_work && !shared_inputs;
  MemoryPlan plan = plan_memory(work, options);
  Built built = backend.lower({.building = building, .work = work, .plan = plan});
  built.report.matmuls += codegen::count_matmuls(work.tasks);
  built.result_bytes = std::move(plan.result_bytes);
  built.outputs = std::move(plan.outputs);
  return built;
}

}  // namespace warmfuse::exec
