#include "runtime/record/splits.h"

#include <algorithm>

#include "jit/ranks/group.h"
#include "runtime/record/generator.h"
#include "runtime/record/recorder.h"
#include "support/settings.h"

namespace warmfuse::runtime {
namespace {

int split_of_input(const Recording& r, std::size_t input) {
  if (const int user = r.readings[input].user; user >= 0) {
    for (const auto& listener : r.used[user]->storage->listeners) {
      if (const int split = listener->split(); split != 0) return split;
    }
  }
  return r.inputs[input].split;
}

/// Of two splits only one is kept. That may leave two shards with one mask, but never gives equal values two.
int split_of_result(const ir::Node& node, const std::vector<int>& known) {
  if (node.origin.role != ir::Role::Forward || node.op == ir::Op::Backward) return 0;
  int split = 0;
  for (const ir::Id input : node.inputs) split = std::max(split, known[input]);
  if (node.op == ir::Op::Replicate || node.op == ir::Op::ReduceScatter)
    return std::max(split, static_cast<int>(node.attrs.as<ir::attr::Ranks>().group));
  if (split == 0 || (node.op != ir::Op::AllReduce && node.op != ir::Op::AllGather && node.op != ir::Op::FromRoot))
    return split;
  const exec::ranks::Group& joined = exec::ranks::group(static_cast<int>(node.attrs.as<ir::attr::Ranks>().group));
  const auto is_joined = [&](int member) { return std::ranges::count(joined.members, member) != 0; };
  return std::ranges::count_if(exec::ranks::group(split).members, is_joined) > 1 ? 0 : split;
}

int split_of(Recording& r, ir::Id value) {
  if (settings().ranks == 1) return 0;
  std::vector<int>& known = r.splits.of_nodes;
  while (std::ssize(known) <= value) {
    const ir::Node& node = r.builder.program.nodes[known.size()];
    known.push_back(node.op == ir::Op::Input ? split_of_input(r, r.splits.inputs++) : split_of_result(node, known));
  }
  return known[value];
}

}  // namespace

std::vector<int> splits_of_outputs(Recording& r) {
  const std::vector<ir::Id>& outputs = r.builder.program.outputs;
  std::vector<int> splits;
  if (settings().ranks == 1 || std::ranges::none_of(outputs, [&](ir::Id id) { return split_of(r, id) != 0; }))
    return splits;
  splits.reserve(outputs.size());
  for (const ir::Id output : outputs) splits.push_back(split_of(r, output));
  return splits;
}

ir::Value dropout_values(ir::Value x) {
  const int split = split_of(recording(), x.id);
  return random_values(x.shape(), mask_salt(split == 0 ? 0 : exec::ranks::group(split).rank));
}

}  // namespace warmfuse::runtime
