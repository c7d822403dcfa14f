#include "ir/scan.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/gradient_path.h"
#include "ir/layout.h"

namespace warmfuse::ir {
namespace {

/// A value of a scan is tracked only if the body's `node` is.
Value scan_result(Value scan, Op op, std::int64_t number, Id node) {
  const bool passes_gradients = scan.node().body->program[node].tracked;
  const Value result = scan.builder->add(op, {scan.id}, attr::Number{number});
  Node& added = scan.builder->program.nodes.back();
  added.origin = scan.node().origin;
  added.tracked = added.tracked && passes_gradients;
  return result;
}

}  // namespace

BodyPtr make_body(Program program, std::size_t carried, std::size_t scanned, bool guarded) {
  // The scan's own role and chunk count, and differing ones would keep the body's nodes from fusing.
  for (Node& node : program.nodes) node.origin = {.saving = node.origin.saving, .module = node.origin.module};
  program.nodes.shrink_to_fit();
  cache::Hasher hasher;
  hash_into(hasher, program);
  std::vector<Id> inputs = inputs_of(program);
  return std::make_shared<const Body>(Body{.program = std::move(program),
                                           .carried = carried,
                                           .scanned = scanned,
                                           .inputs = std::move(inputs),
                                           .id = hasher.add(carried).add(scanned).add(guarded).finish(),
                                           .guarded = guarded});
}

Value scan(Builder& builder, BodyPtr body, std::span<const Value> operands, attr::Scan turns) {
  IdList inputs;
  for (const Value operand : operands) inputs.push_back(operand.id);
  const Value node = builder.add(Op::Scan, DType::Float32, {}, std::move(inputs), turns);
  builder.program.nodes.back().body = std::move(body);
  return node;
}

Value final_carry(Value scan, std::size_t input) {
  return scan_result(scan, Op::ScanCarry, static_cast<std::int64_t>(input), scan.node().body->program.outputs[input]);
}

Value stack_of(Value scan, Id node) { return scan_result(scan, Op::ScanStack, node, node); }

std::vector<bool> inputs_reached(const Body& body, std::span<const Taken> seeded) {
  std::vector<Id> roots;
  for (const auto& [op, number] : seeded) roots.push_back(op == Op::ScanCarry ? body.program.outputs[number] : number);
  std::vector<bool> found(body.inputs.size());
  for (std::size_t known = 0; known != roots.size();) {
    known = roots.size();
    const GradientPath path(body.program, roots);
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (found[i] || !path.contains(body.inputs[i])) continue;
      found[i] = true;
      if (i < body.carried) roots.push_back(body.program.outputs[i]);
    }
  }
  return found;
}

PerNode<bool> leading_to_inputs(const Body& body, const std::vector<bool>& marked) {
  PerNode<bool> leads(body.program.size());
  for (std::size_t i = 0; i < marked.size(); ++i) leads[body.inputs[i]] = marked[i];
  for (bool grew = true; grew;) {
    grew = false;
    leads = behind(body.program, std::move(leads));
    for (std::size_t i = 0; i < body.carried; ++i) {
      const Id input = body.inputs[i];
      if (leads[body.program.outputs[i]] && body.program[input].tracked && !leads[input]) leads[input] = grew = true;
    }
  }
  return leads;
}

Outline outline(const Program& whole, std::span<const Id> carried, std::span<const Id> outputs,
                FunctionRef<Cut(Id)> cut) {
  const std::unordered_set<Id> is_carried(carried.begin(), carried.end());
  std::unordered_set<Id> seen = is_carried;
  std::vector<Id> inside;
  for (std::vector<Id> next(outputs.begin(), outputs.end()); !next.empty();) {
    const Id id = next.back();
    next.pop_back();
    if (!seen.insert(id).second || cut(id) != Cut::Inside) continue;
    inside.push_back(id);
    // The derivative of a region looks for its statistics.
    if (is_region(whole[id].op) && id + 1 < whole.size() && whole[id + 1].op == Op::Result) next.push_back(id + 1);
    next.insert(next.end(), whole[id].inputs.begin(), whole[id].inputs.end());
  }
  std::ranges::sort(inside);

  // In the order of their first use, which does not depend on where the larger program made them.
  Outline part;
  part.sources.assign(carried.begin(), carried.end());
  std::vector<Id> shared;
  const auto note_use = [&](Id id) {
    if (is_carried.contains(id) || cut(id) == Cut::Inside || seen.erase(id) == 0) return;
    (cut(id) == Cut::Scanned ? part.sources : shared).push_back(id);
  };
  for (const Id id : inside) std::ranges::for_each(whole[id].inputs, note_use);
  std::ranges::for_each(outputs, note_use);
  part.scanned = part.sources.size() - carried.size();
  part.sources.insert(part.sources.end(), shared.begin(), shared.end());

  Builder builder;
  std::unordered_map<Id, Id> place;
  for (const Id id : part.sources) {
    place[id] = builder.input(whole[id].dtype, whole[id].shape, dense_strides(whole[id].shape)).id;
    builder.program.nodes.back().tracked = whole[id].tracked;
  }
  for (const Id id : inside) {
    Node node = whole[id];
    for (Id& operand : node.inputs) operand = place.at(operand);
    place[id] = builder.append(std::move(node)).id;
  }
  part.program = std::move(builder.program);
  for (const Id output : outputs) part.program.outputs.push_back(place.at(output));
  return part;
}

std::vector<ScanUse> scans_of(const Program& program) {
  std::vector<ScanUse> uses;
  for (Id id = 0; id < program.size(); ++id) {
    if (program[id].op == Op::Scan) uses.push_back({.scan = id, .results = {}});
    if (has(program[id].op, OfScan))
      std::ranges::lower_bound(uses, program[id].inputs[0], {}, &ScanUse::scan)->results.push_back(id);
  }
  return uses;
}

Program change_bodies(Program program, FunctionRef<Program(const Program&)> change) {
  std::unordered_map<cache::Key, BodyPtr, cache::KeyHash> changed;
  for (ScanUse& use : scans_of(program)) {
    std::erase_if(use.results, [&](Id result) { return program[result].op != Op::ScanStack; });
    BodyPtr& body = program.nodes[use.scan].body;
    std::vector<Id> outputs(body->program.outputs.begin(),
                            body->program.outputs.end() - std::ssize(body->further_outputs()));
    for (const Id stack : use.results) outputs.push_back(number_of(program[stack]));

    BodyPtr& made = changed[cache::Hasher().add(body->id).add_all(outputs).finish()];
    if (!made) {
      made = make_body(change({.nodes = body->program.nodes, .outputs = outputs, .updates = {}}), body->carried,
                       body->scanned);
    }
    body = made;
    for (std::size_t i = 0; i < use.results.size(); ++i)
      program.nodes[use.results[i]].attrs = attr::Number{body->further_outputs()[i]};
  }
  return program;
}

}  // namespace warmfuse::ir
