#include "jit/build.h"

namespace warmfuse::exec {

Built build(const Building& building, ir::Program program) {
  const Backend& backend = building.backend;
  const passes::Work work = passes::schedule(std::move(program), backend.target(), building.disabled);
  MemoryPlan plan = plan_memory(work, backend.plan_options());
  Built built = backend.lower({.building = building, .work = work, .plan = plan});
  built.report.matmuls += codegen::count_matmuls(work.tasks);
  built.result_bytes = std::move(plan.result_bytes);
  built.outputs = std::move(plan.outputs);
  return built;
}

}  // namespace warmfuse::exec
