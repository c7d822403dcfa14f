#include <algorithm>
#include <utility>

#include "ir/convolution.h"
#include "ir/layout.h"
#include "ir/queries.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// Whether it is a batch of images that an earlier program has left channels-last.
bool is_channels_last_input(const Node& node) {
  if (node.op != Op::Input || node.shape.size() < 4 || node.shape.size() > 5) return false;
  const Shape strides = node.attrs.as<attr::Strides>().values;
  const Shape order = channels_last_order(node.shape.size());
  return !is_dense(node.shape, strides) && is_dense(permuted(node.shape, order), permuted(strides, order));
}

/// Keeps up to two values for each node: as it was recorded, and channels-last. Each is made when it is first needed,
/// since a permute that nothing reads would still make the backward save its operand.
class PermuteSinker {
 public:
  explicit PermuteSinker(const Program& program)
      : old_(program),
        rewriter_(program),
        builder_(rewriter_.builder()),
        recorded_(program.size(), no_id),
        last_(program.size(), no_id),
        sinks_(program.size()),
        observed_(program.size()) {
    for (const Id result : result_nodes(program)) observed_[result] = true;
    for (const Node& node : program.nodes) {
      if (node.op != Op::Backward) continue;
      for (const Id input : node.inputs) observed_[input] = true;
    }
  }

  Program run() {
    rewriter_.visit([&](Id id, Node&& node) {
      place(id, std::move(node));
      if (!observed_[id]) return builder_[recorded_[id]];
      // A gradient may be asked for here, so all readers must pass through this very node.
      const Value value = as_recorded(id);
      last_[id] = no_id;
      return value;
    });
    return rewriter_.finish();
  }

 private:
  /// A permute that stands for the old node `id`, and so has its origin and passes its gradient.
  Value view(Id id, Id operand, const Shape& order) {
    return builder_.append({.op = Op::Permute,
                            .dtype = old_[id].dtype,
                            .shape = permuted(builder_.program[operand].shape, order),
                            .inputs = {operand},
                            .attrs = attr::Order{order},
                            .tracked = old_[id].tracked,
                            .origin = old_[id].origin});
  }

  Value as_recorded(Id id) {
    if (recorded_[id] == no_id) recorded_[id] = view(id, last_[id], channels_first_order(old_[id].shape.size())).id;
    return builder_[recorded_[id]];
  }

  Value as_last(Id id) {
    if (last_[id] != no_id) return builder_[last_[id]];
    const Node& node = old_[id];
    const bool is_stretched = has(node.op, Uniform) || (node.op == Op::Broadcast && passes_gradient(node));
    if (is_stretched && !observed_[id] && (!node.tracked || node.op == Op::Broadcast)) {
      last_[id] = turned(node).id;
    } else {
      last_[id] = view(id, recorded_[id], channels_last_order(node.shape.size())).id;
    }
    return builder_[last_[id]];
  }

  /// The same op on channels-last operands.
  Value turned(Node node) {
    const bool may_skip =
        !node.inputs.empty() && old_[node.inputs[0]].op == Op::Sum && passes_gradient(old_[node.inputs[0]]);
    for (Id& input : node.inputs) input = as_last(input).id;
    const Shape place = channels_first_order(node.shape.size());
    node.shape = permuted(node.shape, channels_last_order(node.shape.size()));
    if (node.op == Op::Concat) node.attrs = attr::Axis{place[node.attrs.as<attr::Axis>().axis]};
    if (node.op == Op::Slice) {
      const auto [axis, start, step] = node.attrs.as<attr::Slice>();
      node.attrs = attr::Slice{place[axis], start, step};
    }
    if (kind(node.op) == OpKind::Reduction) {
      const auto [first, last] = node.attrs.as<attr::Axes>();
      node.attrs = attr::Axes{place[first], place[last - 1] + 1};
      // The batch and the pixels are now neighbours, and one sum over both can be a matmul's epilogue.
      const Node& inner = builder_.program[node.inputs[0]];
      if (first == 0 && node.op == Op::Sum && inner.op == Op::Sum && inner.tracked == node.tracked &&
          inner.attrs.as<attr::Axes>().first == 1 && may_skip) {
        node.attrs = attr::Axes{0, inner.attrs.as<attr::Axes>().last};
        node.inputs = inner.inputs;
      }
    }
    return builder_.append(std::move(node));
  }

  /// Not so for a node at which a history starts or ends.
  bool passes_gradient(const Node& node) const {
    return node.tracked == std::ranges::any_of(node.inputs, [&](Id input) { return old_[input].tracked; });
  }

  bool can_turn(const Node& node) const {
    if (std::ranges::none_of(node.inputs, [&](Id input) { return sinks_[input]; })) return false;
    if (node.op == Op::Copy) return false;                     // It promises a layout.
    if (node.tracked && !passes_gradient(node)) return false;  // A leaf's gradient keeps its shape.
    if (kind(node.op) == OpKind::Reduction) {                  // Its axes must stay neighbours.
      const auto [first, last] = node.attrs.as<attr::Axes>();
      return first >= 2 || last - first == 1;
    }
    return kind(node.op) == OpKind::Elementwise || node.op == Op::Alias || node.op == Op::Broadcast ||
           node.op == Op::Slice || node.op == Op::Concat;
  }

  void place(Id id, Node&& node) {
    const Node& own = old_[id];
    const int rank = own.shape.size();
    const auto has_order = [&](const Shape& order) { return own.attrs.as<attr::Order>().values == order; };
    if (own.op == Op::Permute && rank >= 3 && passes_gradient(own)) {
      const Id operand = own.inputs[0];
      if (sinks_[operand] && has_order(channels_last_order(rank)) && !observed_[id]) {
        recorded_[id] = as_last(operand).id;
        return;
      }
      // Transposed matrices are not taken for images, unless a convolution has made them.
      if (has_order(channels_first_order(rank)) && (rank > 3 || comes_from_convolution(operand))) {
        last_[id] = as_recorded(operand).id;
        sinks_[id] = true;
        return;
      }
    }
    if (can_turn(own)) {
      last_[id] = turned(own).id;
      sinks_[id] = true;
      return;
    }
    for (std::size_t i = 0; i < node.inputs.size(); ++i) node.inputs[i] = as_recorded(own.inputs[i]).id;
    if (own.op == Op::Convolution) absorb_padding(own.inputs[0], node);
    recorded_[id] = builder_.append(std::move(node)).id;
    sinks_[id] = is_channels_last_input(own);
  }

  /// Has a convolution read an image from before zeros were put around it. `permuted` is its old operand.
  void absorb_padding(Id permuted, Node& convolution) {
    const auto is_passed = [&](Id id, Op op) {
      return old_[id].op == op && !observed_[id] && passes_gradient(old_[id]);
    };
    if (!is_passed(permuted, Op::Permute) ||
        old_[permuted].attrs.as<attr::Order>().values != channels_last_order(convolution.shape.size()))
      return;
    auto window = convolution.attrs.as<attr::Window>();
    const auto is_data = [&](Id id) { return !is_constant(old_[id], 0) || old_[id].tracked; };
    for (Id image = old_[permuted].inputs[0]; is_passed(image, Op::Concat);) {
      const IdList& parts = old_[image].inputs;
      const std::int64_t axis = old_[image].attrs.as<attr::Axis>().axis;
      if (axis < 2 || std::ranges::count_if(parts, is_data) != 1) return;
      std::int64_t before = window.padding.at(axis - 2);
      for (std::size_t i = 0; !is_data(image = parts[i]); ++i) before += old_[image].shape[axis];
      if (!std::in_range<std::int32_t>(before)) return;
      window.padding.at(axis - 2) = static_cast<std::int32_t>(before);
      convolution.inputs[0] = as_last(image).id;
      convolution.attrs = window;
    }
  }

  bool comes_from_convolution(Id id) const {
    const Node& node = old_[id];
    return has(node.op, Convolves) || (node.op == Op::Cast && has(old_[node.inputs[0]].op, Convolves));
  }

  const Program& old_;
  Rewriter rewriter_;
  Builder& builder_;
  PerNode<Id> recorded_;
  PerNode<Id> last_;
  PerNode<bool> sinks_;  ///< Whether it lies channels-last, so that its readers had best work so.
  PerNode<bool> observed_;
};

}  // namespace

Program sink_permutes(Program program) {
  const auto has_images = [](const Node& node) { return has(node.op, Convolves) || is_channels_last_input(node); };
  if (std::ranges::none_of(program.nodes, has_images)) return program;
  return PermuteSinker(program).run();
}

}  // namespace warmfuse::passes
