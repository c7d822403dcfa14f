#include "tools/profile/work.h"

#include <fmt/format.h>

#include <algorithm>

#include "support/function_ref.h"

namespace warmfuse::tools {
namespace {

using Labels = std::vector<std::string>;
/// The rows that an instruction counts in, each with its share.
using Shares = std::map<Labels, double>;

std::vector<Work> add_up(const Trace& trace, FunctionRef<Shares(const Subject&)> shares_of) {
  std::vector<std::pair<std::int64_t, double>> runs_and_time(trace.subjects.size());
  for (const Track& track : trace.tracks) {
    for (const Slice& slice : track.slices) {
      ++runs_and_time[slice.subject].first;
      runs_and_time[slice.subject].second += static_cast<double>(slice.duration);
    }
  }
  std::map<Labels, Work> sums;
  for (std::size_t i = 0; i < trace.subjects.size(); ++i) {
    const Subject& subject = trace.subjects[i];
    const auto [runs, time] = runs_and_time[i];
    if ((subject.category != "instruction" && subject.category != "collective") || runs == 0) continue;
    for (const auto& [labels, share] : shares_of(subject)) {
      Work& sum = sums[labels];
      sum.runs += runs;
      sum.time += share * time;
      sum.shapes[std::string(subject.text("shapes"))] += share * time;
      const double skipped = share * static_cast<double>(runs) * subject.number("skipped flops");
      sum.skipped_flops += skipped;
      sum.flops += share * static_cast<double>(runs) * subject.number("flops") - skipped;
      sum.bytes += share * static_cast<double>(runs) * subject.number("bytes");
    }
  }
  std::vector<Work> work;
  work.reserve(sums.size());
  for (auto& [labels, sum] : sums) work.emplace_back(std::move(sum)).labels = labels;
  std::ranges::stable_sort(work, std::greater(), &Work::time);
  return work;
}

std::string module_label(std::string_view path, const Subject& subject, const ModuleOptions& options) {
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

Shares module_shares(const Subject& subject, const ModuleOptions& options) {
  constexpr std::string_view prefix = "flops in ";
  const double total = subject.number("flops");
  double rest = total;
  Shares shares;
  for (const auto& [key, value] : subject.args) {
    const double flops = key.starts_with(prefix) ? std::min(number_in(value), rest) : 0;
    if (flops <= 0) continue;
    shares[{module_label(std::string_view(key).substr(prefix.size()), subject, options)}] += flops / total;
    rest -= flops;
  }
  if (shares.empty()) return {{{module_label(subject.text("module"), subject, options)}, 1}};
  if (rest > 0) shares[{module_label("", subject, options)}] += rest / total;
  return shares;
}

/// Billions a second.
std::string rate(double amount, double nanoseconds) {
  return amount > 0 && nanoseconds > 0 ? format_number(amount / nanoseconds) : "-";
}

std::string and_more(std::string first, std::size_t count) {
  return count > 1 ? fmt::format("{} +{}", first, count - 1) : std::move(first);
}

}  // namespace

std::vector<Work> work_by_kernel(const Trace& trace, bool by_shape) {
  std::vector<Work> work = add_up(trace, [&](const Subject& subject) -> Shares {
    constexpr ModuleOptions merged = {.merge_layers = true};
    const Labels labels = {
        std::string(subject.text("role")), subject.name,
        and_more(module_label(subject.text("module"), subject, merged), module_shares(subject, merged).size()),
        std::string(subject.text("kernels")).append(by_shape ? subject.text("shapes") : "")};
    return {{labels, 1}};
  });
  for (Work& each : work) {
    const auto time_of = [](const auto& entry) { return entry.second; };
    each.labels.back() = and_more(std::ranges::max_element(each.shapes, {}, time_of)->first, each.shapes.size());
  }
  return work;
}

std::vector<Work> work_by_module(const Trace& trace, const ModuleOptions& options) {
  return add_up(trace, [&](const Subject& subject) { return module_shares(subject, options); });
}

std::vector<Work> work_by_role(const Trace& trace) {
  return add_up(trace, [](const Subject& subject) { return Shares{{Labels{std::string(subject.text("role"))}, 1}}; });
}

Table work_table(std::string title, const Labels& label_names, const std::vector<Work>& work) {
  Table table = {.title = std::move(title), .columns = {"time", "share", "runs", "each", "GFLOP/s", "GB/s"}};
  const bool any_skipped = std::ranges::any_of(work, [](const Work& each) { return each.skipped_flops > 0; });
  if (any_skipped) table.columns.emplace_back("skipped");
  table.figures = table.columns.size();
  table.columns.insert(table.columns.end(), label_names.begin(), label_names.end());
  double total = 0;
  for (const Work& each : work) total += each.time;
  for (const Work& each : work) {
    Labels& row = table.rows.emplace_back(Labels{format_time(each.time), format_percent(each.time, total),
                                                 std::to_string(each.runs),
                                                 format_time(each.time / static_cast<double>(each.runs)),
                                                 rate(each.flops, each.time), rate(each.bytes, each.time)});
    if (any_skipped)
      row.push_back(each.skipped_flops > 0 ? format_percent(each.skipped_flops, each.flops + each.skipped_flops) : "-");
    row.insert(row.end(), each.labels.begin(), each.labels.end());
  }
  return table;
}

}  // namespace warmfuse::tools
