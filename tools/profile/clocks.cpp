#include "tools/profile/clocks.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "tools/profile/exchanges.h"

namespace warmfuse::tools {
namespace {

// Enough for a median, and too short for two clocks to drift apart by more than a message takes.
constexpr std::size_t least_readings = 16;
constexpr double shortest_stretch = 5e8;

/// What one collective shows of how far a clock is behind.
struct ClockReading {
  double time;
  double likely;
  double least;
  double most;
};

void add_stretch(ClockShift& shift, std::span<ClockReading> readings) {
  const double time = (readings.front().time + readings.back().time) / 2;
  const double least = std::ranges::max(readings, {}, &ClockReading::least).least;
  const double most = std::ranges::min(readings, {}, &ClockReading::most).most;
  const auto middle = readings.begin() + std::ssize(readings) / 2;
  std::ranges::nth_element(readings, middle, {}, &ClockReading::likely);
  shift.add(time, least <= most ? std::clamp(middle->likely, least, most) : middle->likely);
}

ClockShift shift_from(std::vector<ClockReading> readings) {
  ClockShift shift;
  if (std::ranges::all_of(readings, [](const ClockReading& each) { return each.least <= 0 && each.most >= 0; }))
    return shift;
  std::ranges::sort(readings, {}, &ClockReading::time);
  for (std::span<ClockReading> rest = readings; !rest.empty();) {
    std::size_t count = least_readings;
    while (count < rest.size() && rest[count].time - rest[0].time < shortest_stretch) ++count;
    if (count + least_readings > rest.size()) count = rest.size();
    add_stretch(shift, rest.first(count));
    rest = rest.subspan(count);
  }
  return shift;
}

}  // namespace

double ClockShift::offset_at(double time) const {
  if (points_.empty()) return 0;
  const auto next = std::ranges::upper_bound(points_, time, {}, &std::pair<double, double>::first);
  if (next == points_.begin()) return next->second;
  const auto [since, offset] = next[-1];
  return next == points_.end() ? offset : std::lerp(offset, next->second, (time - since) / (next->first - since));
}

Time ClockShift::operator()(Time time) const {
  constexpr long double furthest = 4.6e18;
  return std::llround(
      std::clamp(static_cast<long double>(time) + offset_at(static_cast<double>(time)), -furthest, furthest));
}

/// Each process in turn is set by those before it. So the ranks need no group that has them all.
std::vector<ClockShift> find_clock_shifts(const Trace& trace) {
  const Exchanges exchanges = find_exchanges(trace);
  const std::size_t count = trace.processes.size();
  std::vector<std::vector<std::pair<const Exchange*, const std::vector<std::size_t>*>>> attended(count);
  for (const auto& [key, parts] : exchanges.collectives) {
    for (const std::size_t part : parts)
      attended[exchanges.all[part].process].emplace_back(&exchanges.all[part], &parts);
  }

  std::vector<ClockShift> shifts(count);
  // For each collective, the part of the process that was set first.
  std::map<const std::vector<std::size_t>*, const Exchange*> references;
  std::vector<bool> is_queued(count);
  std::vector<std::size_t> queue;
  for (std::size_t turn = 0, root = 0; turn < count; ++turn) {
    for (; turn == queue.size(); ++root) {
      if (is_queued[root]) continue;
      is_queued[root] = true;
      queue.push_back(root);
    }
    const std::size_t process = queue[turn];
    std::vector<ClockReading> readings;
    for (const auto& [own, parts] : attended[process]) {
      const Exchange& other = *references.try_emplace(parts, own).first->second;
      if (&other != own) {
        const double base = shifts[other.process].offset_at(other.met);
        readings.push_back({.time = own->met,
                            .likely = base + other.met - own->met,
                            .least = base + other.asked - own->met,
                            .most = base + other.met - own->asked});
        continue;
      }
      for (const std::size_t part : *parts) {
        const auto next = static_cast<std::size_t>(exchanges.all[part].process);
        if (!is_queued[next]) queue.push_back(next);
        is_queued[next] = true;
      }
    }
    shifts[process] = shift_from(std::move(readings));
  }
  return shifts;
}

}  // namespace warmfuse::tools
