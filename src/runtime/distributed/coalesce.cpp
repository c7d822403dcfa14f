#include <map>
#include <unordered_set>

#include "support/arithmetic.h"
#include "support/error.h"
#include "warmfuse/distributed/data_parallel.h"

namespace warmfuse::distributed {
namespace {

constexpr std::int64_t member_alignment = 256;

/// The gradients of one layer and dtype, by their positions.
struct Unit {
  DType dtype;
  std::vector<std::size_t> members;
};

std::vector<Unit> units_of(const NamedTensors& parameters) {
  std::vector<Unit> units;
  std::map<std::pair<std::string_view, DType>, std::size_t> positions;
  std::unordered_set<std::string_view> names;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const std::string_view name = parameters[i].first;
    if (!parameters[i].second.defined()) fail("coalesce_gradients: \"{}\" is undefined", name);
    if (!names.insert(name).second) fail("coalesce_gradients: \"{}\" comes twice", name);
    const DType dtype = parameters[i].second.dtype();
    const auto [position, is_new] = positions.try_emplace({name.substr(0, name.rfind('.')), dtype}, units.size());
    if (is_new) units.push_back({.dtype = dtype, .members = {}});
    units[position->second].members.push_back(i);
  }
  return units;
}

}  // namespace

std::vector<GradientGroup> coalesce_gradients(const NamedTensors& parameters, const CoalesceOptions& options) {
  if (options.size_limit < 1) fail("coalesce_gradients: size_limit {} must be positive", options.size_limit);
  if (options.count_limit.value_or(1) < 1)
    fail("coalesce_gradients: count_limit {} must be positive", *options.count_limit);

  struct Open {
    GradientGroup group;
    std::int64_t gradient_bytes = 0;
    std::size_t last_unit = 0;
  };
  std::map<DType, Open> open;
  // By the first member of their last unit.
  std::map<std::size_t, GradientGroup> closed;
  for (const Unit& unit : units_of(parameters)) {
    auto& [group, gradient_bytes, last_unit] = open[unit.dtype];
    group.dtype = unit.dtype;
    last_unit = unit.members.front();
    for (const std::size_t member : unit.members) {
      const std::int64_t bytes = parameters[member].second.numel() * size_of(unit.dtype);
      group.names.push_back(parameters[member].first);
      group.offsets.push_back(group.bytes);
      group.bytes += round_up(bytes, member_alignment);
      gradient_bytes += bytes;
    }
    const bool is_full = gradient_bytes >= options.size_limit ||
                         (options.count_limit && std::ssize(group.names) >= *options.count_limit);
    if (options.mode == Grouping::PerLayer || (options.mode == Grouping::BySize && is_full)) {
      closed[last_unit] = std::move(group);
      open.erase(unit.dtype);
    }
  }
  for (auto& [dtype, rest] : open) closed[rest.last_unit] = std::move(rest.group);
  std::vector<GradientGroup> groups;
  groups.reserve(closed.size());
  for (auto& [last_unit, group] : closed) groups.push_back(std::move(group));
  return groups;
}

}  // namespace warmfuse::distributed
