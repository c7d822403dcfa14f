#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/profile/trace.h"
#include "tools/table.h"

// A trace's instructions, added up in several ways. Each list has the longest first.
namespace warmfuse::tools {

/// The runs of some instructions, added up.
struct Work {
  /// What they have in common.
  std::vector<std::string> labels;
  /// The time at each shape.
  std::map<std::string, double> shapes;
  std::int64_t runs = 0;
  double time = 0;
  double flops = 0;
  double skipped_flops = 0;  ///< On zero rows. They are not among `flops`.
  double bytes = 0;
};

struct ModuleOptions {
  /// How many parts of a path count; 0 for all.
  int depth = 0;
  bool merge_layers = false;
};

/// One piece of machine code in one place of the model, over all layers. Labelled by role, ops, module and shapes.
std::vector<Work> work_by_kernel(const Trace& trace, bool by_shape);
/// An instruction that spans several modules is divided among them by their FLOPs.
std::vector<Work> work_by_module(const Trace& trace, const ModuleOptions& options);
std::vector<Work> work_by_role(const Trace& trace);

Table work_table(std::string title, const std::vector<std::string>& label_names, const std::vector<Work>& work);

}  // namespace warmfuse::tools
