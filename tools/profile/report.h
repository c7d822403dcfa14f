#pragma once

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

/// Throws if warmfuse has recorded nothing in `trace`.
Report make_report(const Trace& trace, const ReportOptions& options);

/// A web page that needs no other file.
std::string make_page(const std::string& title, const Trace& trace, const Report& report, const ReportOptions& options);

}  // namespace warmfuse::tools
