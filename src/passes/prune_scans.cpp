#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/queries.h"
#include "ir/rewriter.h"
#include "ir/scan.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// The values that are taken from a scan, each with its new node.
using Results = std::map<Taken, Value>;

/// A body with only what some of its values need.
struct Pruned {
  BodyPtr body;
  /// The positions that its inputs had.
  std::vector<std::size_t> operands;
};

Pruned prune(const Body& body, const Results& taken) {
  std::vector<bool> kept(body.carried);
  std::vector<Id> stacked;
  for (const auto& [result, value] : taken) {
    if (result.op == Op::ScanStack) stacked.push_back(result.number);
    if (result.op == Op::ScanCarry) kept[result.number] = true;
  }
  std::vector<Id> carried;
  std::vector<Id> outputs;
  for (bool grew = true; grew;) {
    grew = false;
    carried.clear();
    outputs.clear();
    for (std::size_t i = 0; i < body.carried; ++i) {
      if (!kept[i]) continue;
      carried.push_back(body.inputs[i]);
      outputs.push_back(body.program.outputs[i]);
    }
    outputs.insert(outputs.end(), stacked.begin(), stacked.end());
    const PerNode<bool> needed = ancestors(body.program, outputs);
    for (std::size_t i = 0; i < body.carried; ++i) {
      if (!kept[i] && needed[body.inputs[i]]) kept[i] = grew = true;
    }
  }

  const auto position = [&](Id input) -> std::size_t {
    return std::ranges::lower_bound(body.inputs, input) - body.inputs.begin();
  };
  Outline part = outline(body.program, carried, outputs, [&](Id id) {
    if (body.program[id].op != Op::Input) return Cut::Inside;
    return body.feed(position(id)) == Feed::Scanned ? Cut::Scanned : Cut::Shared;
  });
  Pruned pruned{.body = make_body(std::move(part.program), carried.size(), part.scanned), .operands = {}};
  std::ranges::transform(part.sources, std::back_inserter(pruned.operands), position);
  return pruned;
}

class ScanPruner {
 public:
  explicit ScanPruner(const Program& program) : program_(program), live_(program.size()), rewriter_(program) {}

  Program run() {
    find_live_nodes();
    rewriter_.visit([&](Id id, Node&& node) -> Value {
      if (!live_[id] && node.op != Op::Input) return {};
      if (has(node.op, OfScan)) return taken_.at(program_[id].inputs[0]).at(Taken::by(node));
      return node.op == Op::Scan ? append_scan(id, node) : rewriter_.builder().append(std::move(node));
    });
    return rewriter_.finish();
  }

 private:
  void find_live_nodes() {
    for (const Id result : result_nodes(program_)) live_[result] = true;
    for (Id id = program_.size() - 1; id >= 0; --id) {
      const Node& node = program_[id];
      live_[id] = live_[id] || has(node.op, HasEffects);
      if (!live_[id]) continue;
      if (has(node.op, OfScan)) taken_[node.inputs[0]].try_emplace(Taken::by(node));
      if (node.op == Op::Scan) {
        for (const std::size_t operand : pruned(id).operands) live_[node.inputs[operand]] = true;
      } else {
        for (const Id input : node.inputs) live_[input] = true;
      }
    }
  }

  const Pruned& pruned(Id scan) {
    const Body& body = *program_[scan].body;
    cache::Hasher request;
    request.add(body.id);
    for (const auto& [result, value] : taken_[scan]) request.add(result.op).add(result.number);
    const auto [entry, is_new] = bodies_.try_emplace(request.finish());
    if (is_new) entry->second = prune(body, taken_[scan]);
    return entry->second;
  }

  Value append_scan(Id id, const Node& node) {
    const auto& [body, positions] = pruned(id);
    std::vector<Value> operands;
    operands.reserve(positions.size());
    for (const std::size_t position : positions) operands.push_back(rewriter_.builder()[node.inputs[position]]);
    const Value made = scan(rewriter_.builder(), body, operands, node.attrs.as<attr::Scan>());
    auto stacked = body->further_outputs().begin();
    for (auto& [result, value] : taken_.at(id)) {
      value = result.op == Op::ScanStack
                  ? stack_of(made, *stacked++)
                  : final_carry(made, std::ranges::find(positions, result.number) - positions.begin());
    }
    return made;
  }

  const Program& program_;
  PerNode<bool> live_;
  std::unordered_map<Id, Results> taken_;
  std::unordered_map<cache::Key, Pruned, cache::KeyHash> bodies_;
  Rewriter rewriter_;
};

}  // namespace

Program prune_scans(Program program) {
  if (!contains(program, Op::Scan)) return program;
  return ScanPruner(program).run();
}

}  // namespace warmfuse::passes
