#pragma once

#include <utility>
#include <vector>

#include "tools/profile/trace.h"

namespace warmfuse::tools {

/// Turns one process's times into those of the first rank.
class ClockShift {
 public:
  /// At `time`, the clock is behind by `offset`. Times must increase from call to call.
  void add(double time, double offset) { points_.emplace_back(time, offset); }
  double offset_at(double time) const;
  /// The result is at most 2^62 from 0, so that the difference of two is a Time.
  Time operator()(Time time) const;

 private:
  std::vector<std::pair<double, double>> points_;
};

/// One for each process. Each host counts from its own start, at its own rate. But the ranks of a collective all learn
/// at nearly one moment that they have met, and none before the last has come. Clocks that keep to this are left
/// alone.
std::vector<ClockShift> find_clock_shifts(const Trace& trace);

}  // namespace warmfuse::tools
