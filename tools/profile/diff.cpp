// `warmfuse diff`: where the time of a step differs between two traces.

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <map>

#include "support/error.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/profile/work.h"

namespace warmfuse::tools {
namespace {

/// Under each row's labels, its time in a step of the first trace and of the second.
using PairedTimes = std::map<std::vector<std::string>, std::array<double, 2>>;

struct Steps {
  std::string name;
  std::int64_t count = 0;
};

/// The calls or spans of this name, or without one those of the function that takes longest.
Steps steps_of(const Trace& trace, const std::string& name) {
  std::map<std::string_view, std::pair<Time, std::int64_t>> found;
  for (const Track& track : trace.tracks) {
    for (const Slice& slice : track.slices) {
      const Subject& subject = trace.subject(slice);
      const bool is_function = subject.category == "call" && subject.name != "eager";
      if (name.empty() ? !is_function : subject.name != name || (!is_function && subject.category != "user")) continue;
      found[subject.name].first += slice.duration;
      ++found[subject.name].second;
    }
  }
  Steps steps;
  Time longest = -1;
  for (const auto& [each, sums] : found) {
    if (sums.first <= longest) continue;
    longest = sums.first;
    steps = {.name = std::string(each), .count = sums.second};
  }
  return steps;
}

Table comparison(std::string title, const std::vector<std::string>& label_names, const PairedTimes& times) {
  Table table = {.title = std::move(title), .columns = {"A", "B", "change", "B/A"}, .figures = 4};
  table.columns.insert(table.columns.end(), label_names.begin(), label_names.end());
  WeightedRows rows;
  for (const auto& [labels, pair] : times) {
    const auto [a, b] = pair;
    const auto shown = [](double time) { return time > 0 ? format_time(time) : "-"; };
    std::vector<std::string> row = {shown(a), shown(b), (b < a ? "-" : "+") + format_time(std::abs(b - a)),
                                    a > 0 && b > 0 ? format_number(b / a) : "-"};
    row.insert(row.end(), labels.begin(), labels.end());
    rows.emplace_back(std::abs(b - a), std::move(row));
  }
  add_sorted(table, std::move(rows));
  return table;
}

}  // namespace

void diff(const DiffOptions& options) {
  PairedTimes activities;
  PairedTimes modules;
  PairedTimes kernels;
  std::array<Trace, 2> traces;
  std::array<Steps, 2> steps;
  for (std::size_t side = 0; side < 2; ++side) {
    traces[side] = read_traces({&options.traces[side], 1}, static_cast<Time>(options.from * 1e9));
    steps[side] = steps_of(traces[side], options.per);
    if (steps[side].count == 0 && !options.per.empty())
      fail("--per: {} has no function or span named '{}'", options.traces[side].string(), excerpt(options.per));
  }
  const bool by_step = steps[0].count > 0 && steps[1].count > 0;
  for (std::size_t side = 0; side < 2; ++side) {
    const Trace& trace = traces[side];
    const std::string file = options.traces[side].string();
    const std::map<std::string_view, double> spent = time_by_activity(trace).times;
    if (spent.empty()) fail("{} has no calls or kernels of warmfuse", file);
    const auto count = static_cast<double>(by_step ? steps[side].count : 1);
    for (const auto& [activity, time] : spent) activities[{std::string(activity)}][side] += time / count;
    for (const Work& work : work_by_module(trace, options.modules)) modules[work.labels][side] += work.time / count;
    // The shapes may be just what differs, so they do not tell kernels apart.
    for (const Work& work : work_by_kernel(trace, false))
      kernels[{work.labels.begin(), work.labels.end() - 1}][side] += work.time / count;

    const std::string unit =
        by_step ? fmt::format("for each of {} of {}", counted(steps[side].count, "call", "calls"), steps[side].name)
                : "in all";
    fmt::print("{} is {}: {} {}.\n", "AB"[side], printable(file),
               format_time(static_cast<double>(trace.end - trace.start) / count), printable(unit));
    for (const std::string& note : trace.notes) fmt::print("Note: {}.\n", printable(note));
  }
  for (const Table& table :
       {comparison("Where the time went", {"activity"}, activities), comparison("By module", {"module"}, modules),
        comparison("By kernel", {"role", "ops", "module"}, kernels)}) {
    if (!table.rows.empty()) fmt::print("\n{}", to_text(table, options.top > 0 ? options.top : SIZE_MAX));
  }
}

}  // namespace warmfuse::tools
