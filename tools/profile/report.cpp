#include "tools/profile/report.h"

#include <algorithm>
#include <array>
#include <map>

#include "support/error.h"
#include "support/function_ref.h"

namespace warmfuse::tools {
namespace {

using Labels = std::vector<std::string>;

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

std::string percent(double part, double whole) { return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0); }

/// Billions a second.
std::string rate(double amount, double nanoseconds) {
  return amount > 0 && nanoseconds > 0 ? format_number(amount / nanoseconds) : "-";
}

void for_each_slice(const Trace& trace, FunctionRef<void(const Slice&, const Subject&)> visit) {
  for (const Track& track : trace.tracks) {
    for (const Slice& slice : track.slices) visit(slice, trace.subject(slice));
  }
}

/// Adds rows in descending order of their weights.
void add_sorted(Table& table, std::vector<std::pair<double, Labels>> rows) {
  std::ranges::stable_sort(rows, std::greater(), &std::pair<double, Labels>::first);
  for (auto& row : rows) table.rows.push_back(std::move(row.second));
}

bool is_miss(const Subject& subject) { return subject.category == "cache" && !subject.text("reason").empty(); }

Table calls(const Trace& trace) {
  std::map<std::pair<std::string, std::string>, std::vector<Time>> durations;
  std::map<std::string, int, std::less<>> misses;
  for_each_slice(trace, [&](const Slice& slice, const Subject& subject) {
    const bool is_pass = subject.category == "autograd" && subject.name == "backward";
    if (subject.category == "call" || subject.category == "user" || is_pass) {
      durations[{subject.category, subject.name}].push_back(slice.duration);
    }
    if (is_miss(subject) && subject.name == "miss") ++misses[std::string(subject.text("function"))];
  });
  std::vector<std::pair<double, Labels>> rows;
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

/// Of the threads that call warmfuse. Workers and devices run beside those, so their time would count twice.
Table breakdown(const Trace& trace, std::vector<std::string>& summary) {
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
      const auto* const found = std::ranges::find(activities, trace.subject(slice).category, &Activity::category);
      if (found != activities.end()) inside += static_cast<double>(slice.self);
      if (slice.self > 0)
        times[found != activities.end() ? found->label : "your code, in spans"] += static_cast<double>(slice.self);
    }
    const Time length = end - track.slices.front().start;
    wall += static_cast<double>(length);
    if (length > covered) times["your code, between calls"] += static_cast<double>(length - covered);
  }
  if (inside > 0) {
    summary.push_back(
        fmt::format("{} is spent in warmfuse, and {} of that is attributed to something other than overhead.",
                    format_time(inside), percent(inside - times[overhead], inside)));
  }
  std::vector<std::pair<double, Labels>> rows;
  for (const auto& [label, time] : times) {
    if (time > 0) rows.push_back({time, {format_time(time), percent(time, wall), std::string(label)}});
  }
  Table table = {.title = "Where the time went", .columns = {"time", "share", "activity"}, .figures = 2};
  add_sorted(table, std::move(rows));
  return table;
}

/// The instructions' runs, added up by their labels, the longest first.
std::vector<Work> work_by(const Trace& trace, FunctionRef<Labels(const Subject&)> labels_of) {
  std::vector<Work> per_subject(trace.subjects.size());
  for_each_slice(trace, [&](const Slice& slice, const Subject&) {
    ++per_subject[slice.subject].runs;
    per_subject[slice.subject].time += static_cast<double>(slice.duration);
  });
  std::map<Labels, Work> sums;
  for (std::size_t i = 0; i < per_subject.size(); ++i) {
    const Subject& subject = trace.subjects[i];
    if ((subject.category != "instruction" && subject.category != "collective") || per_subject[i].runs == 0) continue;
    Work& sum = sums[labels_of(subject)];
    sum.shapes[std::string(subject.text("shapes"))] += per_subject[i].time;
    sum.runs += per_subject[i].runs;
    sum.time += per_subject[i].time;
    sum.flops += static_cast<double>(per_subject[i].runs) * subject.number("flops");
    sum.bytes += static_cast<double>(per_subject[i].runs) * subject.number("bytes");
  }
  std::vector<Work> work;
  for (auto& [labels, sum] : sums) work.emplace_back(std::move(sum)).labels = labels;
  std::ranges::stable_sort(work, std::greater(), &Work::time);
  return work;
}

Table work_table(std::string title, const Labels& label_names, const std::vector<Work>& work) {
  Table table = {.title = std::move(title), .columns = {"time", "share", "runs", "each", "GFLOP/s", "GB/s"}};
  table.figures = table.columns.size();
  table.columns.insert(table.columns.end(), label_names.begin(), label_names.end());
  double total = 0;
  for (const Work& each : work) total += each.time;
  for (const Work& each : work) {
    Labels& row =
        table.rows.emplace_back(Labels{format_time(each.time), percent(each.time, total), std::to_string(each.runs),
                                       format_time(each.time / static_cast<double>(each.runs)),
                                       rate(each.flops, each.time), rate(each.bytes, each.time)});
    row.insert(row.end(), each.labels.begin(), each.labels.end());
  }
  return table;
}

std::string module_label(const Subject& subject, const ReportOptions& options) {
  std::string_view path = subject.text("module");
  if (path.empty()) return subject.text("role") == "optimizer" ? "(optimizer)" : "(top level)";
  std::string label;
  for (int parts = 1;; ++parts) {
    const std::string_view part = path.substr(0, path.find('.'));
    const bool is_index = !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
    label += options.merge_layers && is_index ? "*" : part;
    if (part.size() == path.size() || parts == options.depth) return label;
    label += '.';
    path.remove_prefix(part.size() + 1);
  }
}

/// A row is one piece of machine code in one place of the model, over all layers and, as a rule, all shapes.
std::vector<Work> kernels(const Trace& trace, const ReportOptions& options) {
  std::vector<Work> work = work_by(trace, [&](const Subject& subject) {
    return Labels{std::string(subject.text("role")), subject.name, module_label(subject, {.merge_layers = true}),
                  std::string(subject.text("kernels")).append(options.by_shape ? subject.text("shapes") : "")};
  });
  for (Work& each : work) {
    const auto time_of = [](const auto& entry) { return entry.second; };
    each.labels.back() = std::ranges::max_element(each.shapes, {}, time_of)->first;
    if (each.shapes.size() > 1) each.labels.back() += fmt::format(" and {} more", each.shapes.size() - 1);
  }
  return work;
}

Table misses(const Trace& trace) {
  std::vector<std::pair<double, Labels>> rows;
  for_each_slice(trace, [&](const Slice& slice, const Subject& subject) {
    if (!is_miss(subject)) return;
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

Report make_report(const Trace& trace, const ReportOptions& options) {
  std::map<std::string_view, std::int64_t> counts;
  for_each_slice(trace, [&](const Slice&, const Subject& subject) {
    ++counts[subject.category == "cache" ? subject.name : subject.category];
  });
  Report report;
  report.summary.push_back(fmt::format("{} traced: {}, {}, {} compiled.", format_time(trace.end - trace.start),
                                       counted(counts["hit"], "hit", "hits"), counted(counts["miss"], "miss", "misses"),
                                       counted(counts["compile"], "kernel", "kernels")));
  report.kernels = kernels(trace, options);
  const auto by_module = [&](const Subject& subject) { return Labels{module_label(subject, options)}; };
  const auto by_role = [](const Subject& subject) { return Labels{std::string(subject.text("role"))}; };
  report.tables = {calls(trace),
                   breakdown(trace, report.summary),
                   misses(trace),
                   work_table("By kernel", {"role", "ops", "module", "shapes"}, report.kernels),
                   work_table("By module", {"module"}, work_by(trace, by_module)),
                   work_table("By role", {"role"}, work_by(trace, by_role))};
  std::erase_if(report.tables, [](const Table& table) { return table.rows.empty(); });
  if (report.tables.empty()) {
    fail("the trace has no calls or kernels of warmfuse{}", trace.start > 0 ? " that begin after --from" : "");
  }
  if (!trace.counters.empty()) report.tables.push_back(memory(trace));
  for (const std::string& note : trace.notes) report.summary.push_back("Note: " + note + '.');
  return report;
}

}  // namespace warmfuse::tools
