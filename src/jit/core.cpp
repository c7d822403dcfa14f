#include "jit/core.h"

#include <algorithm>

#include "ir/queries.h"
#include "jit/backend.h"
#include "jit/cpu/amx_trial.h"
#include "jit/memory.h"

namespace warmfuse::exec {

Core::Core(ir::Program program, passes::PassMask disabled, Device device) : context_(backend_of(device).context()) {
  const auto may_multiply = [](const ir::Node& node) { return multiplies(node.op) || node.op == ir::Op::Scan; };
  if (device.is_cpu() && std::ranges::any_of(program.nodes, may_multiply)) cpu::try_amx();
  KernelBatch kernels;
  built_ = build({.backend = backend_of(device), .disabled = disabled, .kernels = kernels}, std::move(program));
  const KernelBatch::Outcome outcome = kernels.load();
  CoreReport& report = built_.report;
  report.bytes += outcome.code_bytes + (report.instructions + 1) * instruction_bytes;
  report.kernels_compiled = outcome.compiled;
  report.kernels_loaded = outcome.loaded;
}

void release_unused_memory() {
  Scratch::release_all();
  release_idle_memory();
  cuda::release_idle_memory();
}

}  // namespace warmfuse::exec
