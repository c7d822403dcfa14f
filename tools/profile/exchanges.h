#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "tools/profile/trace.h"

namespace warmfuse::tools {

/// One rank's part in a collective, or its receipt of a send. The moments are in nanoseconds, on that rank's clock.
struct Exchange {
  const Subject* subject = nullptr;
  int process = 0;
  /// When the program asked for it. It began once those before it were done.
  double asked = 0;
  double begun = 0;
  /// When all its ranks were known to have asked.
  double met = 0;
  /// When a thread began to wait for it, or else its end.
  double awaited = 0;
  double end = 0;
};

struct Exchanges {
  std::vector<Exchange> all;
  /// The parts of each collective, as places in `all`, by its group and number.
  std::map<std::pair<std::string_view, std::string_view>, std::vector<std::size_t>> collectives;
  /// False if the parts do not fit together. There are then no `collectives`.
  bool is_one_job = true;
};

/// It refers to the trace's subjects.
Exchanges find_exchanges(const Trace& trace);

}  // namespace warmfuse::tools
