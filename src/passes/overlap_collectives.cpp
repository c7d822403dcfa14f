#include <algorithm>
#include <deque>
#include <map>

#include "ir/collective.h"
#include "ir/portions.h"
#include "ir/queries.h"
#include "ir/reorder.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

// A sharded model has an exchange for each weight, and each holds a whole one's memory until it is awaited.
constexpr std::size_t most_under_way = 2;

/// The early exchanges, and the nodes that do nothing but fill their operands.
PerNode<bool> feeders_of_exchanges(const Program& program) {
  PerNode<bool> feeds(program.size());
  PerNode<bool> has_other_use(program.size());
  for (const Id result : result_nodes(program)) has_other_use[result] = true;
  for (Id id = program.size() - 1; id >= 0; --id) {
    const Node& node = program[id];
    const bool only_passes_on =
        kind(node.op) == OpKind::Elementwise || kind(node.op) == OpKind::View || node.op == Op::Concat;
    feeds[id] = is_exchange(node.op)
                    ? node.attrs.as<attr::Ranks>().early && !is_gather_for_read(node)
                    : feeds[id] && !has_other_use[id] && only_passes_on && node.origin.role == Role::Backward;
    for (const Id input : node.inputs) (feeds[id] ? feeds : has_other_use)[input] = true;
  }
  return feeds;
}

/// Has the sum that takes in a scattered gradient follow a later scatter, and not wait for the end of the backward.
void accumulate_early(const Program& program, PerNode<std::int64_t>& places) {
  std::vector<Id> scatters;
  for (Id id = 0; id < program.size(); ++id) {
    if (program[id].op == Op::ReduceScatter && program[id].attrs.as<attr::Ranks>().early) scatters.push_back(id);
  }
  for (Id id = 0; id < program.size() && !scatters.empty(); ++id) {
    const Node& node = program[id];
    if (node.op != Op::Add || program[node.inputs[0]].op != Op::Input) continue;
    const auto scatter = std::ranges::lower_bound(scatters, node.inputs[1]);
    if (static_cast<std::size_t>(scatters.end() - scatter) > most_under_way && *scatter == node.inputs[1])
      places[id] = std::min(places[id], places[scatter[most_under_way]]);
  }
}

/// Each feeder follows its last operand, and so shares the kernel that finishes a gradient. None passes a check.
Program start_early(Program program) {
  const PerNode<bool> feeds = feeders_of_exchanges(program);
  PerNode<std::int64_t> places(program.size(), -1);
  Id last_check = no_id;
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    if (kind(node.op) == OpKind::Source) continue;
    if (node.op == Op::Check) last_check = id;
    places[id] = feeds[id] ? last_check : id;
    for (const Id input : node.inputs) places[id] = std::max(places[id], places[input]);
  }
  accumulate_early(program, places);
  return reorder(std::move(program), places);
}

/// The exchanges of portions that nothing awaits soon: of gradients, of updates, and of weights whose readers are gone.
PerNode<bool> limited_exchanges(const Program& program) {
  PerNode<bool> limited(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    limited[id] = (node.op == Op::ReduceScatter || node.op == Op::AllGather) && node.attrs.as<attr::Ranks>().early;
    for (const Id input : std::span(node.inputs).first(is_exchange(node.op) ? 1 : node.inputs.size())) {
      if (is_gather_for_read(program[input])) limited[input] = false;
    }
  }
  return limited;
}

Program await_late(Program program) {
  const PerNode<bool> limited = limited_exchanges(program);
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  std::map<Id, Id> awaits;  // By the new id of each exchange.
  const auto await = [&](Id& id) {
    if (!is_exchange(builder.program[id].op)) return;
    if (awaits.at(id) == no_id) {
      const Node& exchange = builder.program[id];
      awaits[id] = builder
                       .append({.op = Op::Await,
                                .dtype = exchange.dtype,
                                .shape = exchange.shape,
                                .inputs = {id, exchange.inputs[0]},
                                .origin = exchange.origin})
                       .id;
    }
    id = awaits[id];
  };
  std::deque<Id> under_way;
  rewriter.visit([&](Id id, Node&& node) {
    const bool starts = is_exchange(node.op);
    if (starts) node.inputs = {node.inputs[0]};
    std::ranges::for_each(node.inputs, await);
    const Value value = builder.append(std::move(node));
    if (starts) awaits[value.id] = no_id;
    if (limited[id]) under_way.push_back(value.id);
    if (under_way.size() > most_under_way) {
      await(under_way.front());
      under_way.pop_front();
    }
    return value;
  });
  for (const auto& entry : awaits) {
    Id exchange = entry.first;
    await(exchange);
  }
  std::ranges::for_each(builder.program.outputs, await);
  std::ranges::for_each(builder.program.updates, await, &Update::value);
  return rewriter.finish();
}

}  // namespace

Program overlap_collectives(Program program) {
  if (!has_exchange(program)) return program;
  return await_late(start_early(std::move(program)));
}

}  // namespace warmfuse::passes
