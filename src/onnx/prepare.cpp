#include "onnx/prepare.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "onnx/operator.h"
#include "support/function_ref.h"
#include "support/text.h"

namespace warmfuse::onnx {
namespace {

void for_each_body(const Node& node, FunctionRef<void(Graph&)> visit) {
  for (const Attribute& attribute : node.attributes) {
    if (attribute.graph) visit(*attribute.graph);
  }
}

/// Also what the graphs inside it read.
void for_each_read(const Node& node, FunctionRef<void(Slot)> visit) {
  for (const Slot slot : node.inputs) {
    if (slot != no_slot) visit(slot);
  }
  for_each_body(node, [&](const Graph& body) {
    for (const Node& inner : body.nodes) for_each_read(inner, visit);
    for (const Port& port : body.outputs) visit(port.slot);
  });
}

/// Notes the slots that some node reads as something other than a weight.
void note_other_uses(const Graph& graph, std::unordered_map<Slot, Role>& uses) {
  for (const Node& node : graph.nodes) {
    for (std::size_t i = 0; i < std::min<std::size_t>(node.inputs.size(), std::numeric_limits<unsigned>::digits); ++i) {
      if (((node.op->settings >> i) & 1) != 0)
        uses.emplace(node.inputs[i], node.type == "BatchNormalization" ? Role::Buffer : Role::Constant);
    }
    for_each_body(node, [&](const Graph& body) { note_other_uses(body, uses); });
  }
}

/// A mask that is added to scores has -inf, or the least number of its dtype, and otherwise zeros. Old ones have
/// -10000.
bool is_additive_mask(const Tensor& tensor) {
  constexpr double least_magnitude = 1e4;
  const auto fits = [](double x) { return x == 0 || x <= -least_magnitude; };
  // A look at the start spares reading all of a weight.
  const Tensor start = tensor.reshape({-1}).slice(0, 0, Known::most_elements);
  if (!std::ranges::all_of(start.to_vector<double>(), fits)) return false;
  const std::vector<float> all = tensor.to_vector<float>();
  return std::ranges::all_of(all, fits) && std::ranges::any_of(all, [](float x) { return x != 0; });
}

bool looks_like_weight(const Stored& stored) {
  if (stored.note != Stored::Note::None) return stored.note == Stored::Note::Weight;
  const Tensor tensor = stored.value.tensor();
  if (tensor.numel() > 1) return !is_additive_mask(tensor);
  // Most single numbers are such as an epsilon or a scale.
  return tensor.dim() > 0 && tensor.numel() == 1 && names_a_weight(stored.name);
}

}  // namespace

std::vector<Role> roles_of(const Contents& contents, const LoadOptions& options) {
  std::unordered_map<Slot, Role> uses;
  note_other_uses(contents.graph, uses);
  const std::unordered_set<std::string> asked(options.also_train.begin(), options.also_train.end());
  std::unordered_set<std::string> unseen = asked;
  std::vector<Role> roles;
  for (const Stored& stored : contents.stored) {
    Role& role = roles.emplace_back(Role::Constant);
    if (stored.name.empty() || !is_floating(stored.value.dtype())) continue;
    unseen.erase(stored.name);
    if (asked.contains(stored.name)) {
      role = Role::Parameter;
    } else if (const auto use = uses.find(stored.slot); use != uses.end()) {
      role = use->second;
    } else if (looks_like_weight(stored)) {
      role = Role::Parameter;
    }
  }
  if (!unseen.empty()) fail("also_train names '{}', which is no float initializer", excerpt(*unseen.begin()));
  return roles;
}

void join_guarded_softmaxes(Graph& graph, const Values& constants) {
  std::unordered_map<Slot, const Node*> makers;
  const auto made_by = [&](Slot slot, std::string_view type) {
    const auto found = makers.find(slot);
    return found != makers.end() && found->second->type == type ? found->second : nullptr;
  };
  for (Node& node : graph.nodes) {
    for_each_body(node, [&](Graph& body) { join_guarded_softmaxes(body, constants); });
    if (node.outputs.size() == 1 && node.inputs.size() == 1) makers.emplace(node.outputs[0], &node);
    if (node.type != "Where" || node.inputs.size() != 3 || node.inputs[1] == no_slot) continue;
    const Node* const test = made_by(node.inputs[0], "IsNaN");
    const Node* const softmax = made_by(node.inputs[2], "Softmax");
    const Value& filling = constants[node.inputs[1]];
    if (test == nullptr || softmax == nullptr || test->inputs[0] != node.inputs[2] || !filling.number() ||
        filling.number()->real() != 0 || filling.dim() > 1) {
      continue;
    }
    // The other two stay, for whatever else reads them. If nothing does, they are recorded and never run.
    node.op = &guarded_softmax;
    node.inputs = softmax->inputs;
    node.attributes = softmax->attributes;
    node.opset = softmax->opset;
  }
}

void note_last_reads(Graph& graph) {
  std::unordered_set<Slot> held;
  for (const Node& node : graph.nodes) held.insert(node.outputs.begin(), node.outputs.end());
  held.erase(no_slot);
  for (const Port& port : graph.outputs) held.erase(port.slot);
  for (Node& node : graph.nodes | std::views::reverse) {
    const auto note = [&](Slot slot) {
      if (held.erase(slot) > 0) node.last_reads.push_back(slot);
    };
    std::ranges::for_each(node.outputs, note);
    for_each_read(node, note);
    for_each_body(node, [](Graph& body) { note_last_reads(body); });
  }
}

}  // namespace warmfuse::onnx
