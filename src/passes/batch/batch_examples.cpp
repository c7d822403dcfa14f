#include "passes/batch/batch_examples.h"

#include <algorithm>
#include <map>

#include "passes/batch/agenda.h"
#include "passes/batch/writer.h"

namespace warmfuse::passes {
namespace batch {
namespace {

using namespace ir;

// Batching moves values between batches, which pays only where it saves many ops that are mostly launch.
constexpr std::int64_t min_saved_ops = 32;
constexpr std::int64_t ops_per_copy = 3;
constexpr std::int64_t max_small_elements = 1 << 13;

bool is_once_per_step(const Item& item) {
  return item.is_fixed || item.obstacle == Obstacle::Optimizer || item.obstacle == Obstacle::Parameter;
}

bool saves_enough(std::int64_t saved, std::int64_t kept) { return saved >= std::max(min_saved_ops, 2 * kept); }

/// Whatever the agenda: large ops are kept, and so is each of the longest run of ops that wait for each other.
bool may_be_worth_it(const Survey& survey) {
  std::vector<int> depths(survey.items.size());
  std::int64_t small = 0;
  std::int64_t all = 0;
  int deepest = 0;
  for (Id id = 0; id < std::ssize(depths); ++id) {
    for (const Id operand : survey.operands(id)) depths[id] = std::max(depths[id], depths[operand]);
    if (!survey.is_work(id) || is_once_per_step(survey[id])) continue;
    deepest = std::max(deepest, ++depths[id]);
    small += survey[id].elements <= max_small_elements ? 1 : 0;
    ++all;
  }
  const std::int64_t saved = std::min(small, all - deepest);
  return saves_enough(saved, all - saved);
}

bool is_worth_it(const Survey& survey, const Agenda& agenda) {
  std::int64_t saved = 0;
  std::int64_t kept = 0;
  // A loop over parameters looks like one over examples. But each parameter would be copied in, and each update out.
  for (const Update& update : survey.updates)
    kept += survey[survey[update.value].base].obstacle == Obstacle::Optimizer ? 0 : ops_per_copy;
  for (const Agenda::Batch& batch : agenda.batches) {
    const std::span<const Id> members = agenda.members(batch);
    const Item& item = survey[members[0]];
    if (item.is_fixed && item.operands == 0) kept += ops_per_copy;
    if (is_once_per_step(item)) continue;
    const std::int64_t small =
        std::ranges::count_if(members, [&](Id member) { return survey[member].elements <= max_small_elements; });
    saved += std::max<std::int64_t>(small - 1, 0);
    kept += batch.count - std::max<std::int64_t>(small - 1, 0);
  }
  return saves_enough(saved, kept);
}

void fill_report(const Program& recorded, const Survey& survey, const Agenda& agenda, BatchReport& report) {
  report.ops = std::ssize(agenda.all_members);
  report.batches = std::ssize(agenda.batches);
  std::map<std::tuple<Op, Label, Obstacle>, std::int64_t> counts;
  for (const Agenda::Batch& batch : agenda.batches) {
    const Id id = agenda.members(batch)[0];
    if (batch.count == 1 && !is_once_per_step(survey[id]))
      ++counts[{recorded[id].op, recorded[id].origin.module, survey[id].obstacle}];
  }
  for (const auto& [key, count] : counts) {
    const auto& [op, module, obstacle] = key;
    report.left.push_back({.op = op, .module = module, .reason = to_string(obstacle), .count = count});
  }
  std::ranges::stable_sort(report.left, std::greater(), &BatchReport::Left::count);
}

}  // namespace
}  // namespace batch

std::optional<BatchedProgram> batch_examples(const ir::Program& recorded, BatchReport* report) {
  const auto refuse = [&](std::string_view reason) {
    if (report != nullptr) report->refusal = reason;
    return std::nullopt;
  };
  const std::optional<batch::Survey> survey = batch::survey(recorded);
  if (!survey) return refuse("more than 64 of its results and backward passes have gradients of their own");
  if (report == nullptr && !batch::may_be_worth_it(*survey)) return std::nullopt;
  const batch::Agenda agenda = make_agenda(*survey);
  if (report != nullptr) batch::fill_report(recorded, *survey, agenda, *report);
  if (!batch::is_worth_it(*survey, agenda)) return refuse("too few of its ops are small, alike and independent");
  return write_batches(recorded, *survey, agenda);
}

}  // namespace warmfuse::passes
