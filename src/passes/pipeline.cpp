#include "passes/pipeline.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "ir/dump.h"
#include "ir/portions.h"
#include "ir/rewriter.h"
#include "ir/scan.h"
#include "passes/passes.h"
#include "passes/place_gathers.h"
#include "passes/report.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"
#include "support/text.h"
#include "support/trace.h"

namespace warmfuse::passes {
namespace {

enum class Where : std::uint8_t { Everywhere, WithRows, WithLaunches };

bool runs_on(const Target& target, Where where) {
  return where != (target.walks_rows ? Where::WithLaunches : Where::WithRows);
}

struct Pass {
  std::string_view name;
  ir::Program (*run)(ir::Program);
  Where where = Where::Everywhere;
};

constexpr auto preparation = std::to_array<Pass>({
    {"fuse_attention", fuse_attention},
    {"fuse_feedforward", fuse_feedforward},
    {"fuse_heads", fuse_heads, Where::WithRows},
    {"fuse_heads", fuse_heads_for_gpu, Where::WithLaunches},
    {"sink_permutes", sink_permutes},
    {"keep_rounded_products", keep_rounded_products, Where::WithLaunches},
    {"save_turns", save_turns},
    {"expand_gradients", expand_gradients},
});

constexpr auto after_batching = std::to_array<Pass>({{"merge_sums", merge_sums}});

constexpr auto pipeline = std::to_array<Pass>({
    {"place_gathers", place_gathers},
    {"remove_trivial_shapes", remove_trivial_shapes},
    {"lower_convolutions", lower_convolutions, Where::WithRows},
    {"lower_convolutions", lower_convolutions_for_gpu, Where::WithLaunches},
    {"resolve_writes", resolve_writes},
    {"order_collectives", order_collectives},
    {"fold", fold},
    {"eliminate_common_subexpressions", eliminate_common_subexpressions},
    {"eliminate_dead_code", eliminate_dead_code},
    {"prune_scans", prune_scans},
    {"narrow_rows", narrow_rows},
    {"chunk_logits", chunk_logits, Where::WithRows},
    {"chunk_logits", chunk_logits_for_gpu, Where::WithLaunches},
    {"scatter_into_totals", scatter_into_totals},
    {"insert_copies", insert_copies},
    {"rematerialise", rematerialise},
    {"read_biases_narrow", read_biases_narrow, Where::WithLaunches},
    {"eliminate_dead_code", eliminate_dead_code},
    {"convert_in_optimizer", convert_in_optimizer, Where::WithLaunches},
    {"fuse_gemm_epilogues", fuse_gemm_epilogues, Where::WithRows},
    {"fuse_gemm_epilogues", fuse_library_epilogues, Where::WithLaunches},
    {"overlap_collectives", overlap_collectives},
});

/// A pass that orders the groups or the tasks.
struct Ordering {
  std::string_view name;
  void (*run)(Work&);
  Where where;
};

constexpr auto orderings = std::to_array<Ordering>({
    {"chain_rows", chain_rows, Where::WithRows},
    {"make_tasks", [](Work& work) { work.tasks = tasks_of(*work.program, work.schedule); }, Where::Everywhere},
    {"fuse_flat_updates", fuse_flat_updates, Where::WithRows},
    {"form_waves", form_waves, Where::WithLaunches},
});

constexpr auto optional_passes = std::to_array<std::string_view>(
    {"fold", "eliminate_common_subexpressions", "rematerialise", "fuse_gemm_epilogues", "fuse_loops", "fuse_attention",
     "fuse_feedforward", "chain_rows", "batch_examples", "cut_pieces", "roll_loops", "fuse_heads", "chunk_logits",
     "narrow_rows", "sink_permutes"});
static_assert(optional_passes.size() <= max_optional_passes);

/// 0 for a pass that always runs.
PassMask bit_of(std::string_view name) {
  const auto* const found = std::ranges::find(optional_passes, name);
  return found == optional_passes.end() ? 0 : PassMask{1} << (found - optional_passes.begin());
}

ir::Program run(std::span<const Pass> passes, ir::Program program, PassMask disabled, const Target& target) {
  if (settings().verify) ir::verify(program);
  for (const Pass& pass : passes) {
    if (!runs_on(target, pass.where) || (disabled & bit_of(pass.name)) != 0) continue;
    const auto start = std::chrono::steady_clock::now();
    const ir::Id before = program.size();
    trace::Span span(trace::Category::Pass, pass.name);
    program = pass.run(std::move(program));
    if (span) span.args().add("nodes_before", before).add("nodes", program.size());
    span.end();
    if (log_enabled(Topic::Passes)) {
      const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
      log(Topic::Passes, fmt::format("{}: {} nodes to {}, {:.2f} ms", pass.name, before, program.size(), time.count()));
    }
    ir::dump(pass.name, program);
    if (settings().verify) ir::verify(program);
  }
  ir::Rewriter::trim_memory();
  return program;
}

codegen::Schedule group_nodes(const ir::Program& optimised, PassMask disabled) {
  const trace::Span span(trace::Category::Pass, "fuse_loops");
  codegen::Schedule groups = fuse_loops(optimised, (disabled & bit_of("fuse_loops")) == 0);
  if ((disabled & (bit_of("fuse_loops") | bit_of("fuse_gemm_epilogues"))) == 0) report_epilogues(optimised, groups);
  return groups;
}

}  // namespace

PassMask disabled_passes(std::span<const std::string> names) {
  PassMask mask = 0;
  for (const std::string& name : names) {
    if (bit_of(name) == 0) {
      fail("cannot disable the pass '{}': the optional passes are {}", excerpt(name),
           fmt::format("{}", fmt::join(optional_passes, ", ")));
    }
    mask |= bit_of(name);
  }
  return mask;
}

std::optional<BatchedProgram> batch_recording(const ir::Program& recorded, PassMask disabled) {
  if ((disabled & bit_of("batch_examples")) != 0 || recorded.size() < min_batched_nodes) return std::nullopt;
  // This and rolling would let each rank's examples decide the order in which it gathers sharded weights.
  if (ir::reads_portions(recorded)) return std::nullopt;
  if (settings().verify) ir::verify(recorded);
  trace::Span span(trace::Category::Pass, "batch_examples");
  BatchReport report;
  const bool is_heard = span || log_enabled(Topic::Passes);
  std::optional<BatchedProgram> batched = batch_examples(recorded, is_heard ? &report : nullptr);
  span.stop_clock();
  if (span)
    span.args().add("nodes_before", recorded.size()).add("nodes", (batched ? batched->program : recorded).size());
  span.end();
  if (is_heard) report_batches(report);
  if (batched) ir::dump("batch_examples", batched->program);
  return batched;
}

std::optional<RolledProgram> roll_recording(const ir::Program& recorded, PassMask disabled) {
  if ((disabled & bit_of("roll_loops")) != 0 || !may_have_loops(recorded) || ir::reads_portions(recorded))
    return std::nullopt;
  trace::Span span(trace::Category::Pass, "roll_loops");
  std::vector<LoopReport> report;
  std::optional<RolledProgram> rolled = roll_loops(recorded, report);
  if (span) span.args().add("nodes_before", recorded.size()).add("nodes", (rolled ? rolled->program : recorded).size());
  span.end();
  report_loops(report);
  if (rolled) ir::dump("roll_loops", rolled->program);
  return rolled;
}

bool may_cut_pieces(PassMask disabled) { return (disabled & bit_of("cut_pieces")) == 0; }

ir::Program finish_batched(ir::Program program) { return run(after_batching, std::move(program), 0, {}); }

ir::Program prepare(ir::Program program, PassMask disabled, const Target& target) {
  program = change_bodies(std::move(program), [&](const ir::Program& body) {
    return prepare(body, disabled | bit_of("fuse_heads"), target);
  });
  return run(preparation, std::move(program), disabled, target);
}

ir::Program optimise(ir::Program program, PassMask disabled, const Target& target) {
  const std::size_t count = program.optimised ? 0 : pipeline.size();
  return run(std::span(pipeline).first(count), std::move(program), disabled, target);
}

Work schedule(ir::Program program, const Target& target, PassMask disabled, std::span<const int> shared_inputs) {
  if (target.fits_regions && !target.fits_regions(program)) program = expand_regions(program);
  auto optimised = std::make_unique<const ir::Program>(optimise(std::move(program), disabled, target));
  codegen::Schedule groups = group_nodes(*optimised, disabled);
  Work work{.program = std::move(optimised), .schedule = std::move(groups)};
  if (!shared_inputs.empty()) {
    const std::vector<ir::Id> inputs = inputs_of(*work.program);
    for (const int position : shared_inputs) work.shared_inputs.push_back(inputs[position]);
  }
  if ((disabled & bit_of("fuse_loops")) != 0) disabled |= bit_of("chain_rows");
  for (const Ordering& pass : orderings) {
    if (!runs_on(target, pass.where) || (disabled & bit_of(pass.name)) != 0) continue;
    const trace::Span span(trace::Category::Pass, pass.name);
    pass.run(work);
  }
  return work;
}

}  // namespace warmfuse::passes
