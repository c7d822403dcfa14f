#include "tools/profile/functions.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "support/function_ref.h"

namespace warmfuse::tools {
namespace {

constexpr auto stage_names = std::to_array<const char*>({"recording", "batching", "planning", "compiling", "running"});
enum Stage : std::uint8_t { Recording, Batching, Planning, Compiling, Running };

std::optional<Stage> stage_of(const Subject& subject) {
  const std::string& category = subject.category;
  if (category == "record" || subject.name == "record backward") return Recording;
  if (category == "pass") return subject.name == "batch_examples" ? Batching : Planning;
  if (category == "build" || category == "hash") return Planning;
  if (category == "compile" || category == "load") return Compiling;
  if (category == "call" || category == "user" || category == "autograd") return std::nullopt;
  return Running;
}

/// Visits the slices in each outermost call or backward pass, that first.
void for_each_in_calls(const Trace& trace, FunctionRef<void(const Slice& call, const Slice& slice)> visit) {
  for (const Track& track : trace.tracks) {
    const Slice* call = nullptr;
    for (const Slice& slice : track.slices) {
      if (call != nullptr && slice.depth <= call->depth) call = nullptr;
      if (call == nullptr && trace.subject(slice).is_call()) call = &slice;
      if (call != nullptr) visit(*call, slice);
    }
  }
}

}  // namespace

Table stages_by_function(const Trace& trace) {
  struct Sums {
    double calls = 0;
    double time = 0;
    double recorded = 0;
    double launched = 0;
    std::array<double, stage_names.size()> stages = {};
  };
  std::map<std::string, Sums> functions;
  for_each_in_calls(trace, [&](const Slice& call, const Slice& slice) {
    Sums& sums = functions[trace.subject(call).name];
    const Subject& subject = trace.subject(slice);
    if (&slice == &call) ++sums.calls;
    sums.time += static_cast<double>(slice.self);
    sums.recorded += subject.number("ops_recorded");
    sums.launched += subject.number("ops_launched");
    if (const std::optional<Stage> stage = stage_of(subject)) sums.stages[*stage] += static_cast<double>(slice.self);
  });

  Table table = {.title = "In a call, on average", .columns = {"ops", "launches"}, .figures = 2 + stage_names.size()};
  table.columns.insert(table.columns.end(), stage_names.begin(), stage_names.end());
  table.columns.emplace_back("name");
  WeightedRows rows;
  for (const auto& [name, sums] : functions) {
    if (sums.launched == 0) continue;
    std::vector<std::string> row = {fmt::format("{:.0f}", sums.recorded / sums.calls),
                                    fmt::format("{:.0f}", sums.launched / sums.calls)};
    for (const double time : sums.stages) row.push_back(time > 0 ? format_time(time / sums.calls) : "-");
    row.push_back(name);
    rows.emplace_back(sums.time, std::move(row));
  }
  add_sorted(table, std::move(rows));
  return table;
}

Table not_batched(const Trace& trace) {
  std::map<std::vector<std::string>, double> counts;
  for_each_in_calls(trace, [&](const Slice& call, const Slice& slice) {
    const Subject& subject = trace.subject(slice);
    const std::string& function = trace.subject(call).name;
    const auto text = [&](std::string_view key) { return std::string(subject.text(key)); };
    if (subject.category != "pass") return;
    if (subject.name == "not batched")
      counts[{function, text("op"), text("module"), text("reason")}] += subject.number("count");
    if (subject.name == "batches" && !subject.text("refusal").empty())
      counts[{function, "all", "", text("refusal")}] += subject.number("ops");
  });
  WeightedRows rows;
  for (const auto& [labels, count] : counts) {
    std::vector<std::string>& row = rows.emplace_back(count, labels).second;
    row.insert(row.begin(), fmt::format("{:.0f}", count));
  }
  Table table = {.title = "Not batched", .columns = {"ops", "function", "op", "module", "reason"}, .figures = 1};
  add_sorted(table, std::move(rows));
  return table;
}

}  // namespace warmfuse::tools
