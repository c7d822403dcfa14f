#include "ir/recompute.h"

#include <algorithm>

#include "ir/layout.h"

namespace warmfuse::ir {
namespace {

// About one activation function: a longer chain costs more to repeat than its result costs to store and load.
constexpr int max_cost = 48;

/// The values that the forward pass writes to memory anyway, or that are small beside their users.
PerNode<bool> stored_by_forward(const Program& program) {
  PerNode<bool> stored(program.size());
  for (const Id output : program.outputs) stored[output] = true;
  for (Id id = program.size() - 1; id >= 0; --id) {
    const Node& node = program[id];
    if (node.origin.role != Role::Forward) continue;
    const bool passes_on = has(node.op, KeepsOrder);
    const bool fuses =
        kind(node.op) == OpKind::Elementwise || kind(node.op) == OpKind::Reduction || node.op == Op::Concat;
    if (passes_on ? stored[id] : !fuses) {
      for (const Id input : node.inputs) stored[input] = true;
    }
  }
  return stored;
}

/// The values that another chunk reads. Its backward may run on another rank, which has only what it was sent.
PerNode<bool> read_by_other_chunks(const Program& program) {
  PerNode<bool> read(program.size());
  for (Id id = program.size() - 1; id >= 0; --id) {
    const Node& node = program[id];
    for (const Id input : node.inputs) {
      if (program[input].origin.chunk != node.origin.chunk || (read[id] && kind(node.op) == OpKind::View))
        read[input] = true;
    }
  }
  return read;
}

/// The snapshots, and those views of them that are no larger.
PerNode<bool> parts_of_snapshots(const Program& program) {
  PerNode<bool> parts(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    parts[id] =
        is_snapshot(node) || (kind(node.op) == OpKind::View && node.op != Op::Broadcast && parts[node.inputs[0]]);
  }
  return parts;
}

/// The Puts, and the views that show all of one.
PerNode<bool> whole_puts(const Program& program) {
  PerNode<bool> whole(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    whole[id] = node.op == Op::Put || (kind(node.op) == OpKind::View && node.op != Op::Slice && whole[node.inputs[0]]);
  }
  return whole;
}

/// What recomputing a value reads and costs.
struct Chain {
  Id source = no_id;  ///< The one full-size value, if any.
  int cost = 0;
};

}  // namespace

PerNode<bool> choose_recomputed(const Program& program) {
  const PerNode<bool> stored = stored_by_forward(program);
  const PerNode<bool> crosses = read_by_other_chunks(program);
  const PerNode<bool> fleeting = parts_of_snapshots(program);
  const PerNode<bool> is_put = whole_puts(program);
  PerNode<bool> recomputed(program.size());
  PerNode<Chain> chains(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    chains[id] = {.source = id};
    // A scan is no value that could be saved. The backward reads its results, or else has to run it again.
    recomputed[id] = node.op == Op::Scan && node.origin.role == Role::Forward;
    if (node.origin.role != Role::Forward || node.op == Op::Input || node.origin.saving == Saving::Keep) continue;
    // Saving a slice of a Put spares writing out each state of a buffer.
    if (fleeting[id] || (node.op == Op::Slice && is_put[node.inputs[0]])) continue;

    if (is_virtual(node) || kind(node.op) == OpKind::View) {
      recomputed[id] = true;
      if (is_virtual(node) || node.op == Op::Broadcast) chains[id] = {};
      if (has(node.op, KeepsOrder)) chains[id] = chains[node.inputs[0]];
    } else if (crosses[id]) {
      continue;
    } else if (node.origin.saving == Saving::Recompute) {
      recomputed[id] = !has(node.op, HasEffects);
    } else if (kind(node.op) == OpKind::Elementwise && !stored[id]) {
      Chain chain;
      bool one_source = true;
      for (const Id input : node.inputs) {
        const auto [source, cost] = chains[input];
        one_source = one_source && (source == no_id || chain.source == no_id || source == chain.source);
        chain = {.source = std::max(source, chain.source), .cost = std::max(cost, chain.cost)};
      }
      chain.cost += info(node.op).cost;
      recomputed[id] = one_source && chain.cost <= max_cost &&
                       std::ranges::none_of(node.inputs, [&](Id input) { return fleeting[input]; });
      if (recomputed[id]) chains[id] = chain;
    }
  }
  return recomputed;
}

}  // namespace warmfuse::ir
