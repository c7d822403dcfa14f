// Which of a file's tensors are parameters, buffers and constants.

#include <algorithm>
#include <array>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "onnx/operator.h"
#include "onnx/prepare.h"
#include "support/text.h"

namespace warmfuse::onnx {
namespace {

/// Whether its result has the elements of its first input, in the same order.
bool passes_on(const Node& node) {
  constexpr auto types =
      std::to_array<std::string_view>({"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"});
  return std::ranges::count(types, node.type) > 0 && !node.inputs.empty() && !node.outputs.empty() &&
         node.outputs[0] != no_slot;
}

/// How a graph reads its values, directly or through nodes that pass them on.
class Uses {
 public:
  explicit Uses(Graph& graph) { note(graph); }

  bool is_statistic(Slot slot) const { return (norm_inputs_of(slot) & inputs_from(mean_input)) != 0; }
  bool is_setting(Slot slot) const { return settings_.contains(slot); }

  /// Exporters merge equal tensors, such as a new norm's variance and its scale. One of those must not be moved.
  void give_norms(const std::unordered_set<Slot>& buffers) const {
    for (Node* const norm : norms_) {
      for (const std::size_t input : {mean_input, mean_input + 1}) {
        const Slot slot = input < norm->inputs.size() ? origin_of(norm->inputs[input]) : no_slot;
        norm->buffers.push_back(buffers.contains(slot) && norm_inputs_of(slot) == 1U << input ? slot : no_slot);
      }
    }
  }

 private:
  static constexpr int mean_input = 3;

  void note(Graph& graph) {
    for (Node& node : graph.nodes) {
      if (passes_on(node)) origins_.emplace(node.outputs[0], origin_of(node.inputs[0]));
      const bool is_norm = node.type == "BatchNormalization";
      if (is_norm) norms_.push_back(&node);
      const std::size_t count = std::min<std::size_t>(node.inputs.size(), std::numeric_limits<unsigned>::digits);
      for (std::size_t i = 0; i < count; ++i) {
        if (is_norm) norm_inputs_[origin_of(node.inputs[i])] |= 1U << i;
        if (((node.op->settings >> i) & 1) != 0) settings_.insert(origin_of(node.inputs[i]));
      }
      node.for_each_body([&](Graph& body) { note(body); });
    }
  }

  Slot origin_of(Slot slot) const { return origins_.contains(slot) ? origins_.at(slot) : slot; }
  unsigned norm_inputs_of(Slot slot) const { return norm_inputs_.contains(slot) ? norm_inputs_.at(slot) : 0; }

  std::unordered_map<Slot, Slot> origins_;
  std::unordered_set<Slot> settings_;
  /// A bit for each input of a batch norm that the value is.
  std::unordered_map<Slot, unsigned> norm_inputs_;
  std::vector<Node*> norms_;
};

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
  const Tensor tensor = stored.value.tensor();
  if (tensor.numel() > 1) return !is_additive_mask(tensor);
  // Most single numbers are such as an epsilon or a scale.
  return tensor.dim() > 0 && tensor.numel() == 1 && names_a_weight(stored.name);
}

Role role_of(const Stored& stored, const Uses& uses) {
  if (uses.is_statistic(stored.slot)) return Role::Buffer;
  if (stored.note != Stored::Note::None) return stored.note == Stored::Note::Weight ? Role::Parameter : Role::Constant;
  return !uses.is_setting(stored.slot) && looks_like_weight(stored) ? Role::Parameter : Role::Constant;
}

}  // namespace

std::vector<Role> assign_roles(Contents& contents, const LoadOptions& options) {
  const Uses uses(contents.graph);
  const std::unordered_set<std::string> asked(options.also_train.begin(), options.also_train.end());
  std::unordered_set<std::string> unseen = asked;
  std::unordered_set<Slot> buffers;
  std::vector<Role> roles;
  for (const Stored& stored : contents.stored) {
    Role& role = roles.emplace_back(Role::Constant);
    if (stored.name.empty() || !is_floating(stored.value.dtype())) continue;
    unseen.erase(stored.name);
    role = asked.contains(stored.name) ? Role::Parameter : role_of(stored, uses);
    if (role == Role::Buffer) buffers.insert(stored.slot);
  }
  if (!unseen.empty()) fail("also_train names '{}', which is no float initializer", excerpt(*unseen.begin()));
  uses.give_norms(buffers);
  return roles;
}

}  // namespace warmfuse::onnx
