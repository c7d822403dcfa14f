#include "runtime/run/events.h"

#include <optional>
#include <unordered_set>

#include "jit/memory.h"
#include "support/error.h"
#include "support/log.h"
#include "support/trace.h"

namespace warmfuse::runtime {

using trace::Args;
using trace::Category;

std::string_view function_name(const Account* account) {
  return account != nullptr ? account->name : std::string_view("eager");
}

std::string short_id(const cache::Key& id) { return fmt::format("{:08x}", id.high >> 32); }

void note_hit(Account* account, Counter counter, const cache::Key& id) {
  count(account, counter);
  if (trace::enabled()) {
    trace::instant(Category::Cache, "hit", Args().add("function", function_name(account)).add("core", short_id(id)));
  }
  if (log_enabled(Topic::Cache, LogLevel::Debug)) {
    log(Topic::Cache, fmt::format("{}: core hit: {}", function_name(account), short_id(id)));
  }
}

void note_miss(const Account* account, const Compiled& compiled, const MissReason& reason, double milliseconds) {
  const exec::CoreReport report = compiled.core->report();
  if (trace::enabled()) {
    Args args;
    args.add("function", function_name(account)).add("core", short_id(compiled.id)).add("reason", reason());
    args.add("kernels_compiled", report.kernels_compiled).add("kernels_loaded", report.kernels_loaded);
    trace::instant(Category::Cache, "miss", args.add("ms", milliseconds));
  }
  if (log_enabled(Topic::Cache)) {
    log(Topic::Cache,
        fmt::format("{}: core miss: {}; {} kernels compiled, {} loaded, {:.1f} ms", function_name(account), reason(),
                    report.kernels_compiled, report.kernels_loaded, milliseconds));
  }
  if (log_enabled(Topic::Memory)) {
    std::int64_t results = 0;
    for (const std::int64_t bytes : compiled.core->result_bytes()) results += bytes;
    log(Topic::Memory, fmt::format("{}: core {} needs {} bytes of workspace, and {} for its results and saved values",
                                   function_name(account), short_id(compiled.id), report.workspace_bytes, results));
  }
}

void note_capture(const Account& account, std::string_view changed, bool is_first) {
  if (!trace::enabled() && !log_enabled(Topic::Cache)) return;
  const std::string reason = fmt::format("records its body; what is new: {}", changed);
  log(Topic::Cache, fmt::format("{}: {}", account.name, reason));
  if (!is_first) trace::instant(Category::Cache, "capture", Args().add("function", account.name).add("reason", reason));
}

void note_lease(Account* account, int sign, std::int64_t bytes) {
  const std::int64_t total = count_lease(account, sign, bytes);
  const std::string_view what = sign > 0 ? "lease taken" : "lease returned";
  if (trace::enabled()) {
    trace::instant(Category::Autograd, what, Args().add("function", function_name(account)).add("bytes", bytes));
    trace::counter("saved for backward", total);
  }
  if (log_enabled(Topic::Autograd, LogLevel::Debug)) {
    log(Topic::Autograd, fmt::format("{}: {}: {} bytes, now {} in all", function_name(account), what, bytes, total));
  }
}

void note_memory() {
  const exec::MemoryUsage usage = exec::memory_usage();
  trace::counter("CPU memory in use", usage.in_use);
  trace::counter("CPU memory reserved", usage.in_use + usage.idle);
}

ModuleNodes module_nodes(const ir::Program& program) {
  ModuleNodes nodes;
  std::unordered_set<ir::Label> seen;
  std::optional<ir::Label> latest;
  for (ir::Id id = 0; id < program.size(); ++id) {
    const ir::Label module = program[id].origin.module;
    if (module == latest || kind(program[id].op) == ir::OpKind::Source) continue;
    if (seen.insert(module).second) nodes.emplace_back(module, id);
    latest = module;
  }
  return nodes;
}

exec::ModuleRenames module_renames(const ModuleNodes& nodes, const ir::Program& program) {
  exec::ModuleRenames renames;
  for (const auto& [module, id] : nodes) {
    if (program[id].origin.module != module) renames.emplace_back(module, program[id].origin.module);
  }
  return renames;
}

}  // namespace warmfuse::runtime
