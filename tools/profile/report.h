#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/profile/trace.h"
#include "tools/table.h"

namespace warmfuse::tools {

struct ReportOptions {
  /// How many parts of a module's path count; 0 for all.
  int depth = 0;
  bool merge_layers = false;
  /// Whether one kernel's runs at different shapes get a row each.
  bool by_shape = false;
  /// 0 for the best that the trace shows.
  double peak_gflops = 0;
  double peak_gbps = 0;
};

/// The runs of some instructions, added up.
struct Work {
  /// What they have in common.
  std::vector<std::string> labels;
  /// The time at each shape.
  std::map<std::string, double> shapes;
  std::int64_t runs = 0;
  double time = 0;
  double flops = 0;
  double bytes = 0;
};

struct Report {
  /// One sentence each.
  std::vector<std::string> summary;
  /// Those without rows are left out.
  std::vector<Table> tables;
  /// Labelled by role, ops, module and shapes; the longest first.
  std::vector<Work> kernels;
};

/// Throws if warmfuse has recorded nothing in `trace`.
Report make_report(const Trace& trace, const ReportOptions& options);

/// A web page that needs no other file.
std::string make_page(const std::string& title, const Trace& trace, const Report& report, const ReportOptions& options);

}  // namespace warmfuse::tools
