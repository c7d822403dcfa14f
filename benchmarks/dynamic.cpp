// What a change of shape or depth costs: kernels, planning time and memory. Prints lines of JSON.

#include <warmfuse/warmfuse.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "measure.h"
#include "models.h"

namespace benchmarks {
namespace {

using Row = nlohmann::ordered_json;

/// Counts those read from the disk cache too, so that the figure does not depend on what that holds.
std::int64_t kernels_made() { return wf::stats().kernels_compiled + wf::stats().kernels_loaded; }

/// Steps gpt-small at every batch from 19 down to 2 and every length from 64 down to 8.
void sweep_shapes() {
  const Workload workload = make_workload(
      {{"model", "gpt"}, {"batch", 19}, {"time", 64}, {"width", 128}, {"heads", 4}, {"layers", 4}, {"vocab", 65}});
  const Step step = make_training_step(workload, Mode::Once);
  std::int64_t kernels = 0;
  std::int64_t kernels_of_one = 0;
  std::vector<double> plan_ms;
  std::vector<double> peak_mb;
  for (int batch = 19; batch >= 2; --batch) {
    for (int length = 64; length >= 8; --length) {
      const auto cut = [&](const wf::Tensor& t) { return t.slice(0, 0, batch).slice(1, 0, length).contiguous(); };
      const wf::Tensor x = cut(workload.x);
      const wf::Tensor y = cut(workload.y);
      const std::int64_t kernels_before = kernels_made();
      const auto timed_step = [&] {
        const Clock::time_point start = Clock::now();
        step(x, y).item<float>();
        return ms_since(start);
      };
      const double first_ms = timed_step();  // Records, misses and plans; the second call only runs.
      plan_ms.push_back(first_ms - timed_step());
      kernels += kernels_made() - kernels_before;
      if (kernels_of_one == 0) kernels_of_one = kernels;
    }
    if (batch % 4 == 2) peak_mb.push_back(rounded(peak_rss_mb()));
  }
  std::cout << Row{{"benchmark", "shapes"},
                   {"shapes", plan_ms.size()},
                   {"kernels_of_one_shape", kernels_of_one},
                   {"kernels_of_all_shapes", kernels},
                   {"replan_ms", rounded(median(plan_ms))},
                   {"peak_rss_mb_along_the_way", peak_mb}}
            << '\n';
}

/// The first step of ever deeper networks, after a shallow one has loaded the kernels that they all share.
void sweep_depths() {
  for (const int layers : {4, 10, 30, 100, 300, 1000}) {
    const Workload workload =
        make_workload({{"model", "ffn"}, {"tokens", 8}, {"width", 16}, {"layers", layers}, {"dropout", 0.1}});
    const Step step = make_training_step(workload, Mode::Once);
    const std::int64_t kernels_before = kernels_made();
    const Clock::time_point start = Clock::now();
    step(workload.x, workload.y).item<float>();
    const double first_ms = ms_since(start);
    if (layers < 10) continue;
    std::cout << Row{{"benchmark", "depth"},
                     {"layers", layers},
                     {"first_step_ms", rounded(first_ms)},
                     {"ms_per_layer", rounded(first_ms / layers)},
                     {"new_kernels", kernels_made() - kernels_before}}
              << '\n';
  }
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  const std::string_view sweep = argc == 2 ? argv[1] : "";
  if (sweep != "shapes" && sweep != "depth") {
    std::cerr << "usage: warmfuse-bench-dynamic shapes|depth\n";
    return 2;
  }
  try {
    warmfuse::manual_seed(0);
    (sweep == "shapes" ? benchmarks::sweep_shapes : benchmarks::sweep_depths)();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "warmfuse-bench-dynamic: " << error.what() << '\n';
    return 1;
  }
}
