// Running a graph's nodes, and how long their results are held.

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "onnx/operator.h"
#include "onnx/prepare.h"
#include "support/text.h"

namespace warmfuse::onnx {
namespace {

/// Also what the graphs inside it read.
void for_each_read(const Node& node, FunctionRef<void(Slot)> visit) {
  for (const Slot slot : node.inputs) {
    if (slot != no_slot) visit(slot);
  }
  node.for_each_body([&](const Graph& body) {
    for (const Node& inner : body.nodes) for_each_read(inner, visit);
    for (const Port& port : body.outputs) visit(port.slot);
  });
}

}  // namespace

void plan_lifetimes(Graph& graph) {
  std::unordered_set<Slot> unread;
  for (const Node& node : graph.nodes) unread.insert(node.outputs.begin(), node.outputs.end());
  unread.erase(no_slot);
  for (const Port& port : graph.outputs) unread.erase(port.slot);
  std::vector<Node> needed;
  for (Node& node : graph.nodes | std::views::reverse) {
    bool may_write = !node.buffers.empty();
    node.for_each_body([&](Graph& body) {
      plan_lifetimes(body);
      may_write = true;
    });
    const auto is_read = [&](Slot slot) { return slot != no_slot && !unread.contains(slot); };
    if (!may_write && std::ranges::none_of(node.outputs, is_read)) continue;
    const auto note = [&](Slot slot) {
      if (unread.erase(slot) > 0) node.last_reads.push_back(slot);
    };
    std::ranges::for_each(node.outputs, note);
    for_each_read(node, note);
    needed.push_back(std::move(node));
  }
  std::ranges::reverse(needed);
  graph.nodes = std::move(needed);
}

Values Run::operator()(const Graph& graph, const Values& inputs) {
  if (inputs.size() != graph.inputs.size())
    fail("its graph takes {} inputs, and gets {}", graph.inputs.size(), inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) slots[graph.inputs[i].slot] = inputs[i];
  for (const Node& node : graph.nodes) {
    try {
      Outputs results = node.op->run({.node = node, .run = *this});
      for (std::size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] == no_slot) continue;
        if (i >= results.values.size() || !results.values[i].defined()) fail("it has no output {}", i);
        slots[node.outputs[i]] = std::move(results.values[i]);
      }
    } catch (const Error& error) {
      fail("onnx: {} '{}': {}", node.type, excerpt(node.name), error.what());
    }
    for (const Slot slot : node.last_reads) slots[slot] = {};
  }
  Values outputs;
  for (const Port& port : graph.outputs) outputs.push_back(slots[port.slot]);
  return outputs;
}

}  // namespace warmfuse::onnx
