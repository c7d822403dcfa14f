#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/profile/trace.h"
#include "tools/profile/work.h"

namespace warmfuse::tools {

struct ReportOptions {
  ModuleOptions modules;
  /// Whether one kernel's runs at different shapes get a row each.
  bool by_shape = false;
  /// 0 for the best that the trace shows.
  double peak_gflops = 0;
  double peak_gbps = 0;
};

struct Report {
  /// One sentence each.
  std::vector<std::string> summary;
  /// Those without rows are left out.
  std::vector<Table> tables;
  std::vector<Work> kernels;
};

/// Of the threads that call warmfuse. Workers and devices run beside those, so their time would count twice.
struct ActivityTimes {
  std::map<std::string_view, double> times;
  /// All that is spent in warmfuse, and all that passes.
  double inside = 0;
  double wall = 0;
};
ActivityTimes time_by_activity(const Trace& trace);

/// Throws if warmfuse has recorded nothing in `trace`.
Report make_report(const Trace& trace, const ReportOptions& options);

/// A web page that needs no other file.
std::string make_page(const std::string& title, const Trace& trace, const Report& report, const ReportOptions& options);

}  // namespace warmfuse::tools
