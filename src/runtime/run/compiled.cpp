#include "runtime/run/compiled.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "cache/table.h"
#include "ir/dump.h"
#include "jit/backend.h"
#include "jit/build_pieces.h"
#include "jit/kernel_cache.h"
#include "runtime/run/events.h"
#include "runtime/run/held_cores.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse {
namespace {

using runtime::Compiled;

constexpr auto node_bytes = static_cast<std::int64_t>(sizeof(ir::Node));
// A shorter program takes no longer to plan than to cut.
constexpr ir::Id min_pieced_nodes = 128;
constexpr int hits_to_settle = 2;

cache::Table<Compiled>& cores() {
  static auto* const table = new cache::Table<Compiled>(settings().core_cache_bytes);
  return *table;
}

passes::PassMask disabled_passes(const runtime::Account* account) {
  static const passes::PassMask everywhere = passes::disabled_passes(settings().disable_passes);
  return everywhere | (account != nullptr ? account->disabled : 0) | passes::mask_of(get_float32_matmul_precision());
}

/// Keeps the cores of pieces among the others.
class CachedPieces final : public exec::PieceStore {
 public:
  CachedPieces(passes::PassMask disabled, runtime::Novelty& novelty) : disabled_(disabled), novelty_(novelty) {}

  std::shared_ptr<const exec::Core> find(const cache::Key& piece) override {
    return core_of(cores().find(id_of(piece)));
  }

  std::shared_ptr<const exec::Core> build(const cache::Key& piece, const ir::Program& program) override {
    const auto built = std::make_shared<Compiled>();
    built->id = id_of(piece);
    const exec::CoreReport& report = built->core.emplace(program, disabled_, Device::cpu()).report();
    kernels_compiled_ += report.kernels_compiled;
    kernels_loaded_ += report.kernels_loaded;
    return core_of(cores().insert(built->id, built, report.bytes));
  }

  bool is_worth_building(const ir::Program& piece) override {
    const bool is_worth_it = novelty_.expects_piece_again(exec::outline_of(piece));
    if (!is_worth_it) declined_nodes_ += piece.size();
    return is_worth_it;
  }

  std::int64_t declined_nodes() const { return declined_nodes_; }
  void add_to(exec::CoreReport& report) const {
    report.kernels_compiled += kernels_compiled_;
    report.kernels_loaded += kernels_loaded_;
  }

 private:
  cache::Key id_of(const cache::Key& piece) const { return {.low = piece.low, .high = piece.high ^ disabled_}; }
  static std::shared_ptr<const exec::Core> core_of(const runtime::CompiledPtr& entry) {
    return entry ? std::shared_ptr<const exec::Core>(entry, &*entry->core) : nullptr;
  }

  passes::PassMask disabled_;
  runtime::Novelty& novelty_;
  std::int64_t kernels_compiled_ = 0;
  std::int64_t kernels_loaded_ = 0;
  std::int64_t declined_nodes_ = 0;
};

/// Batches a recorded program or rolls its loops, and replaces its markers.
ir::BackwardProgram prepare_recording(Compiled& compiled, const ir::Program& recorded, passes::PassMask disabled) {
  ir::dump("recorded", recorded);
  compiled.recorded_nodes = recorded.size();
  compiled.module_nodes = runtime::module_nodes(recorded);
  ir::BackwardProgram source;
  if (std::optional<passes::BatchedProgram> batched = passes::batch_recording(recorded, disabled)) {
    source.program = std::move(batched->program);
    source.is_batched = true;
    compiled.feeder.emplace(std::move(batched->feed), compiled.device);
  } else if (std::optional<passes::RolledProgram> rolled = passes::roll_recording(recorded, disabled)) {
    source.program = std::move(rolled->program);
    if (rolled->feed) compiled.feeder.emplace(std::move(*rolled->feed), compiled.device);
  } else {
    source.program = recorded;
  }
  compiled.has_checkpoints = std::ranges::any_of(
      source.program.nodes, [](const ir::Node& node) { return node.origin.saving == ir::Saving::Recompute; });
  source.program = passes::prepare(std::move(source.program), disabled, exec::backend_of(compiled.device).target());
  return source;
}

/// Gives `compiled` its program, and what a run and a backward node need to know of that.
void describe(Compiled& compiled, ir::BackwardProgram source) {
  source.program.nodes.shrink_to_fit();  // A pass may have left it in the memory of a larger program.
  compiled.source = std::move(source);
  compiled.needs = ir::backward_needs(compiled.program());
  const std::vector<ir::Id> inputs = inputs_of(compiled.program());
  const auto position = [&](ir::Id input) {
    return static_cast<int>(std::ranges::lower_bound(inputs, input) - inputs.begin());
  };
  for (const ir::Id input : compiled.needs.inputs) compiled.kept_inputs.push_back(position(input));
  for (const ir::Update& update : compiled.program().updates)
    compiled.updated_inputs.push_back(position(update.target));
  if (exec::backend_of(compiled.device).queues_work) {
    const ir::PerNode<bool> live = live_nodes(compiled.program());
    for (const ir::Id input : inputs) {
      if (live[input]) compiled.read_inputs.push_back(position(input));
    }
  }
}

/// Whether the program is better put together from pieces, as it is unlikely to come back.
bool notes_novelty(Compiled& compiled, runtime::Account* account) {
  if (account == nullptr || account->replays || compiled.has_checkpoints ||
      compiled.program().size() < min_pieced_nodes || !compiled.device.is_cpu() || settings().guard_pages ||
      !passes::may_cut_pieces(compiled.disabled)) {
    return false;
  }
  compiled.was_novel = account->novelty.note_miss(exec::outline_of(compiled.program()));
  return (compiled.was_novel || compiled.source.is_batched) && account->novelty.is_restless();
}

void make_core(Compiled& compiled, runtime::CoreMaker maker, runtime::Account* account, bool comes_back) {
  ir::Program program = compiled.saving_program();
  if (maker != nullptr) {
    compiled.core.emplace(maker(program));
    return;
  }
  const bool in_pieces = !comes_back && notes_novelty(compiled, account);
  if (compiled.source.is_batched || in_pieces) program = passes::finish_batched(std::move(program));
  if (in_pieces) {
    const trace::Span span(trace::Category::Pass, "cut_pieces");
    CachedPieces store(compiled.disabled, account->novelty);
    if (std::optional<exec::Built> built = exec::build_pieces(program, store)) {
      store.add_to(built->report);
      if (!compiled.source.is_batched && store.declined_nodes() > built->report.instructions / 2)
        account->novelty.note_made_up();
      compiled.core.emplace(std::move(*built));
      compiled.is_pieced = true;
      return;
    }
    if (!compiled.source.is_batched) program = compiled.saving_program();
  }
  compiled.core.emplace(std::move(program), compiled.disabled, compiled.device);
}

/// Whether it has needed kernels that running op by op would not have. A batched program is worth those.
bool has_own_kernels(const Compiled& compiled) {
  const exec::CoreReport& report = compiled.core->report();
  return report.kernels_compiled + report.kernels_loaded > 0 && !compiled.source.is_batched &&
         passes::may_cut_pieces(compiled.disabled);
}

/// Counts a hit. Returns whether the core is in pieces, and has now been used often enough to be built whole.
bool has_settled(const Compiled& found, runtime::Account* account) {
  if ((!found.was_novel && !found.is_pieced) || found.hits.load(std::memory_order_relaxed) >= hits_to_settle)
    return false;
  const int hits = ++found.hits;
  if (hits == 1 && found.was_novel && account != nullptr) account->novelty.note_return();
  return hits == hits_to_settle && found.is_pieced;
}

runtime::CompiledPtr obtain(cache::Hasher& content, bool forward, Device device, runtime::CoreMaker maker,
                            runtime::Account* account, FunctionRef<ir::BackwardProgram(Compiled&)> make,
                            runtime::Explain explain) {
  const passes::PassMask disabled = disabled_passes(account);
  const cache::Key id =
      content.add(forward).add(device.index()).add(disabled).add(reinterpret_cast<std::uintptr_t>(maker)).finish();
  runtime::CompiledPtr found = runtime::find_compiled(id, account);
  if (found) {
    note_hit(account, forward ? &Stats::hits : &Stats::backward_hits, id);
    if (!has_settled(*found, account)) return found;
  }

  const trace::Span span(trace::Category::Build, "build core");
  const DumpScope dump_scope(function_name(account), runtime::short_id(id));
  const auto start = std::chrono::steady_clock::now();
  const auto built = std::make_shared<Compiled>();
  built->id = id;
  built->disabled = disabled;
  built->device = maker != nullptr ? Device::cpu() : device;
  describe(*built, make(*built));
  make_core(*built, maker, account, found != nullptr);
  const exec::CoreReport report = built->core->report();
  if (account != nullptr && !found && has_own_kernels(*built)) account->novelty.note_made_up();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

  count(account, &Stats::kernels_compiled, report.kernels_compiled);
  count(account, &Stats::kernels_loaded, report.kernels_loaded);
  const runtime::MissReason reason = found ? runtime::MissReason() : explain();
  count_build(account, time.count(), reason);
  if (found) {
    cores().erase(id);
  } else {
    count(account, forward ? &Stats::misses : &Stats::backward_misses);
    note_miss(account, *built, reason, time.count());
  }
  if (built->needs.outputs.empty() && !settings().check) built->source.program = {};
  const std::int64_t feeder_bytes = built->feeder ? built->feeder->bytes() : 0;
  const std::int64_t bytes = report.bytes + built->program().size() * node_bytes + feeder_bytes;
  const std::int64_t limit = cores().usage().limit;
  if (limit > 0) note_built(account, built, bytes > limit);
  return limit > 0 && bytes > limit ? built : cores().insert(id, built, bytes);
}

}  // namespace

ir::Program Compiled::saving_program() const {
  ir::Program saving = program();
  for (const int position : source.history_only) saving.outputs[position] = ir::no_id;
  std::erase(saving.outputs, ir::no_id);
  saving.outputs.insert(saving.outputs.end(), needs.saved.begin(), needs.saved.end());
  return saving;
}

runtime::CompiledPtr runtime::obtain_forward(const ir::Program& recorded, std::span<const int> history_only,
                                             Device device, CoreMaker maker, Account* account, Explain explain) {
  thread_local cache::Hasher content;
  content.clear();
  hash_into(content, recorded);
  const auto make = [&](Compiled& compiled) {
    ir::BackwardProgram source =
        prepare_recording(compiled, recorded, maker != nullptr ? passes::all_optional_passes : compiled.disabled);
    source.history_only.assign(history_only.begin(), history_only.end());
    return source;
  };
  return obtain(content.add_all(history_only), true, device, maker, account, make, explain);
}

runtime::CompiledPtr runtime::obtain_backward(cache::Hasher& content, Device device, CoreMaker maker, Account* account,
                                              FunctionRef<ir::BackwardProgram()> make, Explain explain) {
  const auto make_and_dump = [&](Compiled&) {
    ir::BackwardProgram source = make();
    ir::dump("backward", source.program);
    return source;
  };
  return obtain(content, false, device, maker, account, make_and_dump, explain);
}

runtime::CompiledPtr runtime::obtain_program(const cache::Key& content, FunctionRef<ir::BackwardProgram()> make) {
  const cache::Key id = cache::Hasher().add(content).finish();  // Fewer words than any core's id is made of.
  if (CompiledPtr found = cores().find(id)) return found;
  const auto made = std::make_shared<Compiled>();
  made->id = id;
  made->source = make();
  if (made->source.is_batched) made->source.program = passes::finish_batched(std::move(made->source.program));
  return cores().insert(id, made, made->program().size() * node_bytes);
}

runtime::CompiledPtr runtime::find_compiled(const cache::Key& id, Account* account) {
  CompiledPtr found = cores().find(id);
  if (!found) found = find_held(account, id);
  return found;
}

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
  runtime::release_all_held_cores();
}

void clear_core_cache() {
  cores().clear();
  runtime::release_all_held_cores();
  exec::release_unused_memory();
}

}  // namespace warmfuse
