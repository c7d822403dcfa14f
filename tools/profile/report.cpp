#include "tools/profile/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "support/error.h"
#include "support/function_ref.h"
#include "tools/profile/functions.h"
#include "tools/profile/ranks.h"

namespace warmfuse::tools {
namespace {

/// What the time in a category's spans, less that in the spans inside them, is spent on.
struct Activity {
  std::string_view category;
  std::string_view label;
};
constexpr std::string_view overhead = "overhead: arguments, buffers and tracing";
constexpr auto activities = std::to_array<Activity>({
    {"instruction", "running kernels"},
    {"compile", "compiling kernels"},
    {"load", "loading and storing kernels"},
    {"pass", "passes"},
    {"build", "planning cores"},
    {"record", "recording"},
    {"hash", "finding cores"},
    {"launch", "launching on a device"},
    {"wait", "waiting for a device"},
    {"transfer", "copying between devices"},
    {"collective", "collectives"},
    {"autograd", "walking the autograd graph"},
    {"call", overhead},
    {"run", overhead},
});

const Activity* activity_of(const Subject& subject) {
  return std::ranges::find(activities, subject.category, &Activity::category);
}

void for_each_slice(const Trace& trace, FunctionRef<void(const Slice&, const Subject&)> visit) {
  for (const Track& track : trace.tracks) {
    for (const Slice& slice : track.slices) visit(slice, trace.subject(slice));
  }
}

Table calls(const Trace& trace) {
  std::map<std::pair<std::string, std::string>, std::vector<Time>> durations;
  std::map<std::string, int, std::less<>> misses;
  for_each_slice(trace, [&](const Slice& slice, const Subject& subject) {
    if (subject.is_call() || subject.category == "user") {
      durations[{subject.category, subject.name}].push_back(slice.duration);
    }
    if (subject.is_miss() && subject.name == "miss") ++misses[std::string(subject.text("function"))];
  });
  WeightedRows rows;
  for (auto& [key, times] : durations) {
    const auto& [category, name] = key;
    std::ranges::sort(times);
    double total = 0;
    for (const Time time : times) total += static_cast<double>(time);
    rows.push_back({total,
                    {format_time(total), std::to_string(times.size()), format_time(times[(times.size() - 1) / 2]),
                     format_time(times.back()), category == "call" ? std::to_string(misses[name]) : "-",
                     category == "user" ? name + " (span)" : name}});
  }
  Table table = {.title = "Calls", .columns = {"time", "calls", "median", "slowest", "misses", "name"}, .figures = 5};
  add_sorted(table, std::move(rows));
  return table;
}

Table breakdown(const Trace& trace, std::vector<std::string>& summary) {
  auto [times, inside, wall] = time_by_activity(trace);
  if (inside > 0) {
    summary.push_back(
        fmt::format("{} is spent in warmfuse, and {} of that is attributed to something other than overhead.",
                    format_time(inside), format_percent(inside - times[overhead], inside)));
  }
  WeightedRows rows;
  for (const auto& [label, time] : times) {
    if (time > 0) rows.push_back({time, {format_time(time), format_percent(time, wall), std::string(label)}});
  }
  Table table = {.title = "Where the time went", .columns = {"time", "share", "activity"}, .figures = 2};
  add_sorted(table, std::move(rows));
  return table;
}

Table misses(const Trace& trace) {
  WeightedRows rows;
  for_each_slice(trace, [&](const Slice& slice, const Subject& subject) {
    if (!subject.is_miss()) return;
    const double cost = subject.number("ms") * 1e6;
    const auto count = [&](std::string_view key) {
      return subject.text(key).empty() ? "-" : std::string(subject.text(key));
    };
    rows.push_back({cost,
                    {cost > 0 ? format_time(cost) : "-",
                     fmt::format("{:.3f} s", std::max(static_cast<double>(slice.start) - cost, 0.0) / 1e9),
                     count("kernels_compiled"), count("kernels_loaded"), std::string(subject.text("function")),
                     std::string(subject.text("reason"))}});
  });
  Table table = {
      .title = "Misses", .columns = {"cost", "at", "compiled", "loaded", "function", "reason"}, .figures = 4};
  add_sorted(table, std::move(rows));
  return table;
}

/// Another program's trace, or a later version's, may have such spans.
void note_unknown_spans(const Trace& trace, std::vector<std::string>& summary) {
  std::set<std::string_view> unknown;
  for_each_slice(trace, [&](const Slice& slice, const Subject& subject) {
    const bool known = subject.category == "user" || activity_of(subject) != activities.end();
    if (!known && slice.duration > 0) unknown.insert(subject.category);
  });
  if (unknown.empty()) return;
  summary.push_back(
      fmt::format("Note: spans of unknown categories count as your code: '{}'.", fmt::join(unknown, "', '")));
}

Table memory(const Trace& trace) {
  Table table = {.title = "Memory", .columns = {"peak", "at the end", "counter"}, .figures = 2};
  for (const Counter& counter : trace.counters) {
    double peak = 0;
    for (const auto& [time, value] : counter.samples) peak = time <= trace.start ? value : std::max(peak, value);
    table.rows.push_back({format_bytes(peak), format_bytes(counter.samples.back().second), counter.name});
  }
  return table;
}

}  // namespace

ActivityTimes time_by_activity(const Trace& trace) {
  std::map<std::string_view, double> times;
  double inside = 0;
  double wall = 0;
  for (const Track& track : trace.tracks) {
    const auto is_of_caller = [&](const Slice& slice) {
      const std::string& category = trace.subject(slice).category;
      return category == "call" || category == "run" || category == "user";
    };
    if (std::ranges::none_of(track.slices, is_of_caller)) continue;
    Time end = 0;
    Time covered = 0;
    for (const Slice& slice : track.slices) {
      end = std::max(end, slice.start + slice.duration);
      if (slice.depth == 0) covered += slice.duration;
      const auto* const found = activity_of(trace.subject(slice));
      if (found != activities.end()) inside += static_cast<double>(slice.self);
      if (slice.self > 0)
        times[found != activities.end() ? found->label : "your code, in spans"] += static_cast<double>(slice.self);
    }
    const Time length = end - track.slices.front().start;
    wall += static_cast<double>(length);
    if (length > covered) times["your code, between calls"] += static_cast<double>(length - covered);
  }
  return {.times = std::move(times), .inside = inside, .wall = wall};
}

Report make_report(const Trace& trace, const ReportOptions& options) {
  std::map<std::string_view, std::int64_t> counts;
  for_each_slice(trace, [&](const Slice&, const Subject& subject) {
    ++counts[subject.category == "cache" ? subject.name : subject.category];
  });
  Report report;
  report.summary.push_back(fmt::format("{} traced: {}, {}, {} compiled.", format_time(trace.end - trace.start),
                                       counted(counts["hit"], "hit", "hits"), counted(counts["miss"], "miss", "misses"),
                                       counted(counts["compile"], "kernel", "kernels")));
  report.kernels = work_by_kernel(trace, options.by_shape);
  report.tables = {calls(trace),
                   breakdown(trace, report.summary),
                   stages_by_function(trace),
                   misses(trace),
                   not_batched(trace),
                   work_table("By kernel", {"role", "ops", "module", "shapes"}, report.kernels),
                   work_table("By module", {"module"}, work_by_module(trace, options.modules)),
                   work_table("By role", {"role"}, work_by_role(trace))};
  std::erase_if(report.tables, [](const Table& table) { return table.rows.empty(); });
  if (report.tables.empty()) {
    fail("the trace has no calls or kernels of warmfuse{}", trace.start > 0 ? " that begin after --from" : "");
  }
  report_ranks(trace, report);
  if (!trace.counters.empty()) report.tables.push_back(memory(trace));
  note_unknown_spans(trace, report.summary);
  for (const std::string& note : trace.notes) report.summary.push_back("Note: " + note + '.');
  return report;
}

}  // namespace warmfuse::tools
