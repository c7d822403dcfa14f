#include "ir/saved_values.h"

#include <algorithm>

#include "ir/differentiate.h"
#include "ir/gradient_path.h"
#include "ir/layout.h"
#include "ir/portions.h"
#include "ir/queries.h"
#include "ir/recompute.h"
#include "ir/rewriter.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

/// The forward, then one Input per seed, then the derivative. Its outputs are the gradients that exist.
struct Joint {
  Program program;
  std::vector<Id> gradients;  ///< Per wanted node; `no_id` where there is none.
};

Joint join(const Program& forward, const BackwardRequest& request) {
  Builder builder(Program{.nodes = forward.nodes, .outputs = {}, .updates = {}});
  builder.origin.role = Role::Backward;
  builder.tracking = request.create_graph;
  std::vector<Seed> seeds;
  for (const BackwardRequest::Seed& seed : request.seeds) {
    const Node& output = forward[seed.output];
    const Value grad = builder.append({.op = Op::Input,
                                       .dtype = output.dtype,
                                       .shape = output.shape,
                                       .attrs = attr::Strides{seed.strides},
                                       .tracked = seed.tracked});
    seeds.push_back({.value = seed.output, .grad = grad.id, .whole = seed.whole});
  }
  Joint joint;
  for (const Value gradient : differentiate(builder, seeds, request.wanted)) {
    joint.gradients.push_back(gradient.id);
    if (gradient) builder.program.outputs.push_back(gradient.id);
  }
  joint.program = std::move(builder.program);
  return joint;
}

/// What the outputs and the exchanges from `first` on are computed from, looking no further back than the nodes for
/// which `stops` holds.
PerNode<bool> needed_back_to(const Program& program, Id first, FunctionRef<bool(Id)> stops) {
  std::vector<Id> roots = program.outputs;
  for (Id id = first; id < program.size(); ++id) {
    if (is_exchange(program[id].op)) roots.push_back(id);
  }
  return ancestors_back_to(program, roots, stops);
}

void relate_outputs(const Program& forward, BackwardNeeds& needs) {
  const GradientPath path(forward, forward.outputs);
  for (const Id source : needs.sources) needs.reached.push_back(path.contains(source));
  PerNode<bool> feeds(forward.size());
  for (const Id id : path.nodes()) {
    for (const Id input : forward[id].inputs) feeds[input] = true;
  }
  for (int position = 0; position < std::ssize(forward.outputs); ++position) {
    const Id output = forward.outputs[position];
    if (forward[output].tracked) needs.outputs.push_back({.position = position, .feeds_another = feeds[output]});
  }
}

std::vector<bool> spent_outputs(const Program& forward, const BackwardNeeds& needs, const BackwardRequest& request) {
  std::vector<Id> roots;
  roots.reserve(request.seeds.size());
  for (const BackwardRequest::Seed& seed : request.seeds) roots.push_back(seed.output);
  const PerNode<bool> spent = behind(forward, GradientPath(forward, roots).used_up(forward, request.wanted));
  std::vector<bool> spends;
  spends.reserve(needs.outputs.size());
  for (const BackwardNeeds::Output& output : needs.outputs) spends.push_back(spent[forward.outputs[output.position]]);
  return spends;
}

}  // namespace

std::vector<Id> gradient_sources(const Program& program) {
  std::vector<Id> sources;
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    if (node.tracked && std::ranges::none_of(node.inputs, [&](Id input) { return program[input].tracked; }))
      sources.push_back(id);
  }
  return sources;
}

BackwardNeeds backward_needs(const Program& forward) {
  BackwardNeeds needs;
  if (std::ranges::none_of(forward.outputs, [&](Id output) { return forward[output].tracked; })) return needs;
  needs.sources = gradient_sources(forward);
  relate_outputs(forward, needs);

  BackwardRequest everything{.seeds = {}, .wanted = needs.sources};
  for (const BackwardNeeds::Output& output : needs.outputs) {
    const Id id = forward.outputs[output.position];
    everything.seeds.push_back(
        {.output = id, .strides = dense_strides(forward[id].shape), .tracked = false, .whole = false});
  }
  const Program joint = join(forward, everything).program;
  const PerNode<bool> recomputed = choose_recomputed(forward);
  const PerNode<Id> gathers = gathers_behind(forward);
  const auto must_be_kept = [&](Id id) { return id < forward.size() && !recomputed[id] && gathers[id] == no_id; };
  const PerNode<bool> read = needed_back_to(joint, forward.size(), must_be_kept);
  const PerNode<bool> involved = needed_back_to(joint, forward.size(), [](Id) { return false; });
  PerNode<bool> unrepeatable(forward.size());
  for (Id id = 0; id < forward.size(); ++id) {
    unrepeatable[id] = is_snapshot(forward[id]) ||
                       std::ranges::any_of(forward[id].inputs, [&](Id input) { return unrepeatable[input]; });
    if (forward[id].op == Op::Input) {
      if (involved[id]) needs.inputs.push_back(id);
    } else if (read[id] && must_be_kept(id)) {
      needs.saved.push_back(id);
      if (unrepeatable[id]) needs.unrepeatable.push_back(id);
    }
  }
  return needs;
}

BackwardProgram backward_program(const Program& forward, const BackwardNeeds& needs, const BackwardRequest& request) {
  const Joint joint = join(forward, request);
  const std::vector<Id>& saved = request.create_graph ? needs.unrepeatable : needs.saved;
  const auto is_saved = [&](Id id) { return request.use_saved && std::ranges::binary_search(saved, id); };
  const PerNode<bool> needed = needed_back_to(joint.program, forward.size(), is_saved);

  PerNode<bool> starts_history(joint.program.size());
  for (const std::vector<Id>* values : {&forward.outputs, &saved}) {
    for (const Id id : *values) starts_history[id] = request.create_graph && forward[id].tracked;
  }

  BackwardProgram result;
  result.spends = spent_outputs(forward, needs, request);
  std::vector<Id> origins;
  PerNode<Id> computed(joint.program.size(), no_id);
  Rewriter rewriter(joint.program);
  Builder& builder = rewriter.builder();
  rewriter.visit([&](Id id, Node&& node) -> Value {
    // If this program is differentiated in turn, a region's derivative will look for its statistics.
    const Id region = node.op == Op::Result ? joint.program[id].inputs[0] : no_id;
    if (!needed[id] && !(region != no_id && request.create_graph && needed[region] && !is_saved(region))) return {};
    if (region != no_id) node.inputs = {computed[region]};
    if (is_saved(id))
      node = {
          .op = Op::Input, .dtype = node.dtype, .shape = node.shape, .attrs = attr::Strides{dense_strides(node.shape)}};
    if (id < forward.size() && has(node.op, PointToPoint)) {
      fail("backward: this pass would have to repeat a compiled function's {}; call that outside the function",
           info(node.op).name);
    }
    if (node.op == Op::Input) result.inputs.push_back(id);
    // One role lets the recomputed forward fuse with its users; a program that has a history is a forward.
    builder.origin.role = node.origin.role = request.create_graph ? Role::Forward : Role::Backward;
    Value value = builder.append(std::move(node));
    computed[id] = value.id;
    if (starts_history[id]) {
      value = builder.add(Op::Alias, {detach(value).id});
      builder.program.nodes.back().tracked = true;
    }
    origins.resize(builder.program.nodes.size(), id);
    return value;
  });

  // Each tracked output becomes a node of its own, in order; without create_graph none stays tracked.
  builder.tracking = request.create_graph;
  for (Id& output : builder.program.outputs) {
    const Value value = builder[output];
    output = builder.add(Op::Alias, {value.id}).id;
  }
  result.program = rewriter.finish();
  for (const Id source : gradient_sources(result.program)) result.sources.push_back(origins[source]);
  int position = 0;
  for (const Id gradient : joint.gradients) result.gradients.push_back(gradient == no_id ? -1 : position++);
  return result;
}

}  // namespace warmfuse::ir
