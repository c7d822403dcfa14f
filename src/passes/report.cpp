#include "passes/report.h"

#include <fmt/ranges.h>

#include <ranges>

#include "passes/edges.h"
#include "support/error.h"
#include "support/log.h"
#include "support/trace.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

constexpr std::string_view epilogues = "fuse_gemm_epilogues";

std::string_view refusal(const Program& program, const codegen::Placement& placement, Id id, const Edge& edge,
                         bool follows_another) {
  if (program[id].origin.chunk != program[edge.producer].origin.chunk) return "it lies in another chunk";
  if (edge.kind != Edge::Kind::Same) return "it does not read the product element for element";
  if (needs_whole_rows(program, placement, id)) return "it needs whole rows";
  if (follows_another) return "it is in another matmul's epilogue";
  if (!program[id].epilogue) return "a row kernel takes it with less traffic";
  return "another instruction needs the product first, or their loops do not fit one kernel";
}

}  // namespace

void report_fused(std::string_view pass, const Program& program, Id id, std::string_view what) {
  if (log_enabled(Topic::Passes))
    log(Topic::Passes, fmt::format("{}: {}: fused {}", pass, to_string(program, id), what));
}

void report_refused(std::string_view pass, const Program& program, Id id, std::string_view reason) {
  if (log_enabled(Topic::Passes))
    log(Topic::Passes, fmt::format("{}: {}: not fused, as {}", pass, to_string(program, id), reason));
}

void report_batches(const BatchReport& report) {
  constexpr int max_lines = 12;
  trace::Args totals;
  totals.add("ops", report.ops).add("batches", report.batches).add("refusal", report.refusal);
  trace::instant(trace::Category::Pass, "batches", totals);
  if (!report.refusal.empty())
    return log(Topic::Passes, fmt::format("batch_examples: the program is not batched, as {}", report.refusal));
  log(Topic::Passes, fmt::format("batch_examples: {} ops in {} batches", report.ops, report.batches));
  for (const auto& [op, module, reason, count] : report.left | std::views::take(max_lines)) {
    trace::Args args;
    args.add("op", info(op).name).add("module", text_of(module)).add("reason", reason).add("count", count);
    trace::instant(trace::Category::Pass, "not batched", args);
    log(Topic::Passes, fmt::format("batch_examples: {} of {}{}{}: not batched, as {}", count, info(op).name,
                                   module == 0 ? "" : " in ", text_of(module), reason));
  }
}

void report_loops(std::span<const LoopReport> loops) {
  if (!trace::enabled() && !log_enabled(Topic::Passes)) return;
  for (const auto& [module, turns, ops, refusal] : loops) {
    trace::Args args;
    args.add("module", text_of(module)).add("turns", turns).add("ops", ops).add("refusal", refusal);
    trace::instant(trace::Category::Pass, "loop", args);
    log(Topic::Passes, fmt::format("roll_loops: {} turns of {} ops{}{}: {}{}", turns, ops, module == 0 ? "" : " in ",
                                   text_of(module), refusal.empty() ? "one scan" : "not rolled, as ", refusal));
  }
}

void report_epilogues(const Program& program, const codegen::Schedule& schedule) {
  if (!log_enabled(Topic::Passes)) return;
  const codegen::Placement& placement = schedule.placement;
  PerNode<Id> matmul_of(program.size(), no_id);
  for (const codegen::Group& group : schedule.groups) {
    if (group.anchor == no_id || program[group.anchor].op != Op::Matmul) continue;
    std::vector<std::string_view> taken;
    for (const Id id : group.nodes) {
      matmul_of[id] = group.anchor;
      if (id != group.anchor) taken.push_back(info(program[id].op).name);
    }
    if (placement.operand_sum(group.anchor)) taken.emplace_back("the sum of an operand");
    if (!taken.empty()) report_fused(epilogues, program, group.anchor, fmt::format("{}", fmt::join(taken, ", ")));
  }
  for (Id id = 0; id < program.size(); ++id) {
    for (std::size_t i = 0; is_loop_node(program[id]) && i < placement.operands(id).size(); ++i) {
      const Edge edge = edge_of(program, placement, id, i);
      const Id matmul = matmul_of[edge.producer];
      if (matmul == no_id || matmul == matmul_of[id] || program[matmul].origin.role != program[id].origin.role)
        continue;
      report_refused(epilogues, program, id, refusal(program, placement, id, edge, matmul_of[id] != no_id));
      break;
    }
  }
}

}  // namespace warmfuse::passes
