#include <algorithm>
#include <numeric>

#include "ir/attention.h"
#include "ir/convolution.h"
#include "ir/grouped_matmul.h"
#include "ir/layout.h"
#include "ir/program.h"
#include "ir/scan.h"
#include "ir/shape_rule.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

bool in_domain(DType dtype, Domain domain) {
  switch (domain) {
    case Domain::Any: return true;
    case Domain::Number: return dtype != DType::Bool;
    case Domain::Floating: return is_floating(dtype);
    case Domain::Integer: return dtype != DType::Bool && !is_floating(dtype);
    case Domain::Bitwise: return !is_floating(dtype);
    case Domain::Wide: return size_of(dtype) >= 4;
  }
  return false;
}

/// Checks what each op asks of its operands and attributes, and then the result against the shape rule.
class NodeVerifier {
 public:
  NodeVerifier(const Program& program, Id id) : program_(program), id_(id), node_(program[id]) {}

  void run() const {
    const OpInfo& op = info(node_.op);
    require(op.arity < 0 ? !node_.inputs.empty() || node_.op == Op::Scan : std::ssize(node_.inputs) == op.arity,
            "wrong operand count");
    for (const Id input : node_.inputs) require(input >= 0 && input < id_, "an operand is not an earlier node");
    require(std::ranges::all_of(node_.shape, [](std::int64_t size) { return size >= 0; }), "negative size");
    require(!node_.tracked || is_floating(node_.dtype), "only reals have gradients");
    if (!node_.inputs.empty()) require(in_domain(in(0).dtype, op.domain), "the op does not take this dtype");
    require(node_.attrs.tag() == op.attrs, "wrong attributes");
    switch (op.kind) {
      case OpKind::Source: source(); break;
      case OpKind::Elementwise: elementwise(); break;
      case OpKind::View: view(); break;
      case OpKind::Reduction: reduction(); break;
      case OpKind::Other: other(); break;
    }
    const ValueType type = result_type(program_, node_.op, node_.inputs, node_.attrs, {node_.dtype, node_.shape});
    require_type(node_, type.dtype, type.shape);
  }

 private:
  const Node& in(std::size_t index) const { return program_[node_.inputs[index]]; }

  void require(bool condition, std::string_view fault) const {
    if (!condition) internal_error("{}: {}", to_string(program_, id_), fault);
  }
  void require_type(const Node& node, DType dtype, const Shape& shape) const {
    require(node.dtype == dtype, "dtypes do not match");
    require(node.shape == shape, "shapes do not match");
  }
  /// The attributes, once their axis is known to be one of the result and of every operand.
  template <class T>
  T along_axis() const {
    const T attrs = node_.attrs.as<T>();
    require(attrs.axis >= 0 && attrs.axis < node_.shape.size(), "bad axis");
    for (const Id input : node_.inputs) require(program_[input].shape.size() == node_.shape.size(), "ranks differ");
    return attrs;
  }
  /// That `part` has `dtype`, and the result's shape off the axis.
  void require_part(const Node& part, DType dtype, std::int64_t axis) const {
    require_type(part, dtype, node_.shape.with(axis, part.shape[axis]));
  }

  void source() const {
    require(node_.op != Op::Input || node_.attrs.size() == node_.shape.size(), "not one stride for each dimension");
  }

  void elementwise() const {
    const DType operand = program_[node_.inputs.back()].dtype;
    for (std::size_t i = 0; i < node_.inputs.size(); ++i) {
      require_type(in(i), node_.op == Op::Select && i == 0 ? DType::Bool : operand, node_.shape);
    }
  }

  void view() const {
    const Shape& from = in(0).shape;
    require(node_.op == Op::Reshape || from.size() == node_.shape.size(), "ranks differ");
    if (node_.op == Op::Reshape) require(from.numel() == node_.shape.numel(), "element counts differ");
    if (node_.op == Op::Permute) {
      Shape identity = from;
      std::iota(identity.begin(), identity.end(), 0);
      require(std::ranges::is_permutation(node_.attrs.as<attr::Order>().values, identity), "not a permutation");
    }
    if (node_.op == Op::Broadcast) {
      for (int i = 0; i < from.size(); ++i) require(from[i] == 1 || from[i] == node_.shape[i], "cannot stretch");
    }
    if (node_.op == Op::Slice) {
      const auto [axis, start, step] = along_axis<attr::Slice>();
      const std::int64_t length = node_.shape[axis];
      const auto [low, high] = std::minmax({start, start + (length - 1) * step});
      require(length == 0 || (low >= 0 && high < from[axis]), "out of bounds");
    }
  }

  void reduction() const {
    const auto [first, last] = node_.attrs.as<attr::Axes>();
    require(0 <= first && first < last && last <= in(0).shape.size(), "bad axes");
  }

  void matmul() const {
    const Shape& a = in(0).shape;
    require(a.size() >= 2 && node_.shape.size() == a.size(), "not matrices");
    require_type(in(1), in(0).dtype, node_.shape.with(-2, a.back()));
  }

  void grouped_matmul() const {
    const Shape& a = in(0).shape;
    require(a.size() >= 2 && in(1).shape.size() >= 2 && in(2).shape.size() == a.size() - 1, "not matrices and ends");
    const GroupedSizes sizes = GroupedSizes::of(program_, node_.inputs);
    const Shape b = a.with(-2, sizes.depth).with(-1, sizes.columns);
    require_type(in(1), in(0).dtype, sizes.by_rows ? b.inserted(a.size() - 2, sizes.groups) : b);
    require_type(in(2), DType::Int64, a.erased(a.size() - 1).with(-1, sizes.groups));
  }

  void operand_sum() const {
    const Shape& product = in(0).shape;
    const std::int64_t number = node_.attrs.as<attr::Number>().number;
    require(product.size() == 2 && (number == 1 || number == 2), "no such result");
    require(node_.shape.numel() == product[number - 1], "shapes do not match");
  }

  void attention() const {
    const Shape& query = in(AttentionOperand::query).shape;
    const int last = query.size() - 1;
    const Shape scores = query.with(last, in(AttentionOperand::key).shape[last - 1]);
    Shape keys = query.with(last - 1, scores.back());
    if (last >= 2 && query[-3] % in(AttentionOperand::key).shape[-3] == 0) keys[-3] /= heads_per_key(program_, node_);
    const std::int64_t value_width = in(AttentionOperand::value).shape.back();
    require_type(in(AttentionOperand::key), in(0).dtype, keys);
    require_type(in(AttentionOperand::value), in(0).dtype, keys.with(last, value_width));
    if (node_.op == Op::AttentionGradient)
      require_type(in(AttentionOperand::gradient), in(0).dtype, query.with(last, value_width));
    require(std::ssize(sides_of(node_)) == AttentionForm::of(node_).side_count(), "wrong operand count");
    for (const Id side : sides_of(node_)) require(program_[side].shape == scores, "shapes do not match");
  }

  void scan() const {
    require(node_.body && node_.body->inputs.size() == node_.inputs.size(), "wrong operand count");
    const Body& body = *node_.body;
    const std::int64_t turns = node_.attrs.as<attr::Scan>().length;
    require(turns > 0, "there is no turn");
    for (std::size_t i = 0; i < body.inputs.size(); ++i) {
      const Node& input = body.program[body.inputs[i]];
      require_type(in(i), input.dtype, body.feed(i) == Feed::Scanned ? Shape{turns, input.shape.numel()} : input.shape);
      if (body.feed(i) == Feed::Carried) require_type(body.program[body.program.outputs[i]], input.dtype, input.shape);
    }
    for (const Node& inner : body.program.nodes)
      require(!has(inner.op, HasEffects) && !has(inner.op, ReadsSlot), "the body has an op that it may not");
    verify(body.program);
  }

  void scan_result() const {
    require(in(0).op == Op::Scan, "not a scan's result");
    const Body& body = *in(0).body;
    const Id count = node_.op == Op::ScanCarry ? static_cast<Id>(body.carried) : body.program.size();
    require(number_of(node_) >= 0 && number_of(node_) < count, "no such result");
  }

  void other() const {
    if (node_.op == Op::Concat) {
      const std::int64_t axis = along_axis<attr::Axis>().axis;
      for (const Id input : node_.inputs) require_part(program_[input], node_.dtype, axis);
    } else if (node_.op == Op::Put) {
      const auto [axis, start] = along_axis<attr::Put>();
      require_part(in(1), node_.dtype, axis);
      require(start >= 0 && start + in(1).shape[axis] <= node_.shape[axis], "out of bounds");
    } else if (node_.op == Op::Gather) {
      require(in(1).dtype == DType::Int64, "the index is not i64");
      require_part(in(0), node_.dtype, along_axis<attr::Axis>().axis);
    } else if (node_.op == Op::ScatterAdd) {
      require_part(in(1), DType::Int64, along_axis<attr::Axis>().axis);
      require_type(in(2), node_.dtype, in(1).shape);
    } else if (node_.op == Op::Matmul) {
      matmul();
    } else if (node_.op == Op::GroupedMatmul) {
      grouped_matmul();
    } else if (has(node_.op, Convolves)) {
      require(in(1).dtype == in(0).dtype, "dtypes do not match");
      require(ConvolutionSizes::of(program_, node_).is_valid(), "not an image, a weight and an output");
    } else if (node_.op == Op::Cumsum) {
      along_axis<attr::Axis>();
    } else if (node_.op == Op::Argsort) {
      along_axis<attr::Sort>();
    } else if (node_.op == Op::Check) {
      require(in(0).dtype == DType::Int64, "the operand is not i64");
    } else if (node_.op == Op::Scan) {
      scan();
    } else if (has(node_.op, OfScan)) {
      scan_result();
    } else if (node_.op == Op::Gradient) {
      require(in(0).op == Op::Backward, "not a marker's gradient");
    } else if (is_exchange(node_.op)) {
      require(in(0).shape.numel() > 0, "there is nothing to exchange");
    } else if (node_.op == Op::Await) {
      require(is_exchange(in(0).op) && in(0).inputs[0] == node_.inputs[1], "not an exchange and its operand");
    } else if (node_.op == Op::Result && in(0).op == Op::Matmul) {
      operand_sum();
    } else if (node_.op == Op::Result) {
      require(is_region(in(0).op), "not a region's result");
    } else if (is_region(node_.op)) {
      attention();
    }
  }

  const Program& program_;
  Id id_;
  const Node& node_;
};

}  // namespace

void verify(const Program& program) {
  for (Id id = 0; id < program.size(); ++id) NodeVerifier(program, id).run();
  const auto exists = [&](Id id) { return id >= 0 && id < program.size(); };
  if (!std::ranges::all_of(program.outputs, exists)) internal_error("an output is not a node");
  for (const auto& [target, value] : program.updates) {
    if (!exists(target) || !exists(value)) internal_error("an update is not of nodes");
    const Node& input = program[target];
    if (input.op != Op::Input || !is_dense(input.shape, input.attrs.as<attr::Strides>().values) ||
        input.dtype != program[value].dtype || input.shape != program[value].shape) {
      internal_error("{} cannot be updated with {}", to_string(program, target), to_string(program, value));
    }
  }
}

}  // namespace warmfuse::ir
