#include <algorithm>
#include <unordered_map>

#include "onnx/operator.h"
#include "onnx/prepare.h"

namespace warmfuse::onnx {
namespace {

class SoftmaxJoiner {
 public:
  explicit SoftmaxJoiner(const Values& constants) : constants_(constants) {}

  void join(Graph& graph) {
    for (Node& node : graph.nodes) {
      node.for_each_body([&](Graph& body) { SoftmaxJoiner(constants_).join(body); });
      if (node.inputs.empty() || std::ranges::count(node.inputs, no_slot) > 0) continue;
      if (node.type == "Where" && node.inputs.size() == 3) join_guarded(node);
      if (node.type == "Sub" && node.inputs.size() == 2) join_logarithmic(node);
      if (node.outputs.size() == 1) makers_.emplace(node.outputs[0], &node);
    }
  }

 private:
  /// The node that makes the given input of `reader`. Null if either is missing, or it is of another type.
  const Node* maker(const Node* reader, std::size_t input, std::string_view type) const {
    if (reader == nullptr || input >= reader->inputs.size()) return nullptr;
    const auto found = makers_.find(reader->inputs[input]);
    return found != makers_.end() && found->second->type == type ? found->second : nullptr;
  }

  /// If the reduction has just one, and keeps it.
  std::optional<std::int64_t> kept_axis(const Node& reduction) const {
    const Attribute* const keeps = reduction.attribute("keepdims");
    if (keeps != nullptr && keeps->integers != Integers{1}) return std::nullopt;
    if (reduction.inputs.size() > 1) {
      const std::optional<Scalar> axis = constants_[reduction.inputs[1]].number();
      return axis && constants_[reduction.inputs[1]].dtype() == DType::Int64 ? std::optional(axis->integer())
                                                                             : std::nullopt;
    }
    const Attribute* const axes = reduction.attribute("axes");
    return axes != nullptr && axes->integers.size() == 1 ? std::optional(axes->integers[0]) : std::nullopt;
  }

  /// PyTorch's attention has where(isnan(y), 0, y), with y = softmax(x).
  void join_guarded(Node& node) const {
    const Node* const test = maker(&node, 0, "IsNaN");
    const Node* const softmax = maker(&node, 2, "Softmax");
    const Value& filling = constants_[node.inputs[1]];
    if (test == nullptr || softmax == nullptr || test->inputs[0] != node.inputs[2] || !filling.number() ||
        filling.number()->real() != 0 || filling.dim() > 1) {
      return;
    }
    node.op = &guarded_softmax;
    node.inputs = softmax->inputs;
    node.attributes = softmax->attributes;
    node.opset = softmax->opset;
  }

  /// z - log(sum(exp(z))), with z = x - max(x).
  void join_logarithmic(Node& node) const {
    const Node* const shifted = maker(&node, 0, "Sub");
    const Node* const top = maker(shifted, 1, "ReduceMax");
    const Node* const total = maker(maker(&node, 1, "Log"), 0, "ReduceSum");
    const Node* const powers = maker(total, 0, "Exp");
    if (top == nullptr || powers == nullptr || top->inputs[0] != shifted->inputs[0] ||
        powers->inputs[0] != node.inputs[0] || !kept_axis(*top) || kept_axis(*top) != kept_axis(*total)) {
      return;
    }
    node.op = operator_named("LogSoftmax");
    node.inputs = {shifted->inputs[0]};
    node.attributes = {{.name = "axis", .integers = {*kept_axis(*top)}}};
    node.opset = newest_opset;
  }

  const Values& constants_;
  std::unordered_map<Slot, const Node*> makers_;
};

}  // namespace

void join_softmaxes(Graph& graph, const Values& constants) { SoftmaxJoiner(constants).join(graph); }

}  // namespace warmfuse::onnx
