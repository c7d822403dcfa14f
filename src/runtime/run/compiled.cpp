#include "runtime/run/compiled.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "cache/table.h"
#include "ir/dump.h"
#include "jit/kernel_cache.h"
#include "runtime/run/events.h"
#include "runtime/run/miss_reason.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse {
namespace {

using runtime::Compiled;

constexpr auto node_bytes = static_cast<std::int64_t>(sizeof(ir::Node));

cache::Table<Compiled>& cores() {
  static auto* const table = new cache::Table<Compiled>(settings().core_cache_bytes);
  return *table;
}

passes::PassMask disabled_passes(const runtime::Account* account) {
  static const passes::PassMask everywhere = passes::disabled_passes(settings().disable_passes);
  return everywhere | (account != nullptr ? account->disabled : 0);
}

std::shared_ptr<Compiled> build(ir::BackwardProgram source, passes::PassMask disabled, Device device,
                                runtime::CoreMaker maker, bool forward) {
  auto compiled = std::make_shared<Compiled>();
  compiled->disabled = disabled;
  compiled->device = maker != nullptr ? Device::cpu() : device;
  ir::dump(forward ? "recorded" : "backward", source.program);
  if (forward) {
    compiled->module_nodes = runtime::module_nodes(source.program);
    source.program =
        passes::prepare(std::move(source.program), maker != nullptr ? passes::all_optional_passes : disabled);
  }
  source.program.nodes.shrink_to_fit();  // A pass may have left it in the memory of a larger program.
  compiled->source = std::move(source);
  compiled->needs = ir::backward_needs(compiled->program());
  const std::vector<ir::Id> inputs = inputs_of(compiled->program());
  const auto position = [&](ir::Id input) {
    return static_cast<int>(std::ranges::lower_bound(inputs, input) - inputs.begin());
  };
  for (const ir::Id input : compiled->needs.inputs) compiled->kept_inputs.push_back(position(input));
  for (const ir::Update& update : compiled->program().updates)
    compiled->updated_inputs.push_back(position(update.target));
  if (exec::backend_of(compiled->device).queues_work) {
    const ir::PerNode<bool> live = live_nodes(compiled->program());
    for (const ir::Id input : inputs) {
      if (live[input]) compiled->read_inputs.push_back(position(input));
    }
  }
  const auto make = [&](ir::Program program) {
    return maker != nullptr ? maker(program) : exec::Core(std::move(program), disabled, device);
  };
  compiled->core.emplace(make(compiled->saving_program()));
  return compiled;
}

}  // namespace

ir::Program Compiled::saving_program() const {
  ir::Program saving = program();
  for (const int position : source.history_only) saving.outputs[position] = ir::no_id;
  std::erase(saving.outputs, ir::no_id);
  saving.outputs.insert(saving.outputs.end(), needs.saved.begin(), needs.saved.end());
  return saving;
}

runtime::CompiledPtr runtime::obtain(cache::Hasher& content, Direction direction, Device device, CoreMaker maker,
                                     Account* account, FunctionRef<ir::BackwardProgram()> make, Explain explain) {
  const bool forward = direction == Direction::Forward;
  const passes::PassMask disabled = disabled_passes(account);
  const cache::Key id =
      content.add(direction).add(device.index()).add(disabled).add(reinterpret_cast<std::uintptr_t>(maker)).finish();
  if (CompiledPtr found = cores().find(id)) {
    note_hit(account, forward ? &Stats::hits : &Stats::backward_hits, id);
    return found;
  }

  const trace::Span span(trace::Category::Build, "build core");
  const DumpScope dump_scope(function_name(account), short_id(id));
  const auto start = std::chrono::steady_clock::now();
  const std::shared_ptr<Compiled> built = build(make(), disabled, device, maker, forward);
  built->id = id;
  const exec::CoreReport report = built->core->report();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

  const std::string reason = explain(built->program());
  count(account, forward ? &Stats::misses : &Stats::backward_misses);
  count(account, &Stats::kernels_compiled, report.kernels_compiled);
  count(account, &Stats::kernels_loaded, report.kernels_loaded);
  count_build(account, time.count(), reason);
  note_miss(account, *built, reason, time.count());
  const bool keeps_program = !built->needs.outputs.empty() || settings().check;
  ir::Program& program = built->source.program;
  if (forward && account != nullptr)
    remember_miss(*account, keeps_program ? ir::Program(program) : std::exchange(program, {}));
  if (!keeps_program) program = {};
  return cores().insert(id, built, report.bytes + built->program().size() * node_bytes);
}

runtime::CompiledPtr runtime::obtain_program(const cache::Key& content, FunctionRef<ir::BackwardProgram()> make) {
  const cache::Key id = cache::Hasher().add(content).finish();  // Fewer words than any core's id is made of.
  if (CompiledPtr found = cores().find(id)) return found;
  const auto made = std::make_shared<Compiled>();
  made->id = id;
  made->source = make();
  return cores().insert(id, made, made->program().size() * node_bytes);
}

runtime::CompiledPtr runtime::find_compiled(const cache::Key& id) { return cores().find(id); }

CoreCacheInfo core_cache_info() {
  const auto usage = cores().usage();
  return {.cores = usage.entries,
          .bytes = usage.bytes,
          .limit_bytes = usage.limit,
          .evictions = usage.evictions,
          .kernels = exec::kernels_in_memory()};
}

void set_core_cache_limit(std::int64_t bytes) {
  if (bytes < 0) fail("set_core_cache_limit: {} is not a number of bytes", bytes);
  cores().set_limit(bytes);
}

void clear_core_cache() {
  cores().clear();
  exec::release_unused_memory();
}

}  // namespace warmfuse
