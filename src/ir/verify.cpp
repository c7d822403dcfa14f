#include <algorithm>
#include <numeric>

#include "ir/attention.h"
#include "ir/collective.h"
#include "ir/layout.h"
#include "ir/program.h"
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

class NodeVerifier {
 public:
  NodeVerifier(const Program& program, Id id) : program_(program), id_(id), node_(program[id]) {}

  void run() const {
    const OpInfo& op = info(node_.op);
    require(op.arity < 0 ? !node_.inputs.empty() : std::ssize(node_.inputs) == op.arity, "wrong operand count");
    for (const Id input : node_.inputs) require(input >= 0 && input < id_, "an operand is not an earlier node");
    require(std::ranges::all_of(node_.shape, [](std::int64_t size) { return size >= 0; }), "negative size");
    require(!node_.tracked || is_floating(node_.dtype), "only reals have gradients");
    if (!node_.inputs.empty()) require(in_domain(in(0).dtype, op.domain), "the op does not take this dtype");
    if (is_exchange(node_.op) || node_.op == Op::Replicate)
      require(node_.attrs.size() == Ranks().attrs().size(), "wrong attribute count");
    switch (op.kind) {
      case OpKind::Source: source(); break;
      case OpKind::Elementwise: elementwise(); break;
      case OpKind::View: view(); break;
      case OpKind::Reduction: reduction(); break;
      case OpKind::Other: other(); break;
    }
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
  std::int64_t axis() const {
    require(!node_.attrs.empty() && node_.attrs[0] >= 0 && node_.attrs[0] < node_.shape.size(), "bad axis");
    for (const Id input : node_.inputs) require(program_[input].shape.size() == node_.shape.size(), "ranks differ");
    return node_.attrs[0];
  }

  void source() const {
    const int attrs = node_.op == Op::Input ? node_.shape.size() : node_.op == Op::Iota ? 0 : 1;
    require(node_.attrs.size() == attrs, "wrong attribute count");
    require(node_.op != Op::Iota || node_.dtype == DType::Int64, "iota is i64");
    require(node_.op != Op::Random || node_.dtype == DType::Float32, "random is f32");
  }

  void elementwise() const {
    const DType operand = program_[node_.inputs.back()].dtype;
    for (std::size_t i = 0; i < node_.inputs.size(); ++i) {
      require_type(in(i), node_.op == Op::Select && i == 0 ? DType::Bool : operand, node_.shape);
    }
    require(node_.op == Op::Cast || node_.dtype == (is_comparison(node_.op) ? DType::Bool : operand), "wrong dtype");
  }

  void view() const {
    const Shape& from = in(0).shape;
    require(node_.dtype == in(0).dtype, "a view changes the dtype");
    require(node_.op == Op::Reshape || from.size() == node_.shape.size(), "ranks differ");
    if (node_.op == Op::Alias || node_.op == Op::Replicate || node_.op == Op::TableRows || node_.op == Op::Graft)
      require(from == node_.shape, "shapes do not match");
    if (node_.op == Op::Reshape) require(from.numel() == node_.shape.numel(), "element counts differ");
    if (node_.op == Op::Permute) {
      Shape identity = from;
      std::iota(identity.begin(), identity.end(), 0);
      require(std::ranges::is_permutation(node_.attrs, identity), "not a permutation");
      require(permuted(from, node_.attrs) == node_.shape, "shapes do not match");
    }
    if (node_.op == Op::Broadcast) {
      for (int i = 0; i < from.size(); ++i) require(from[i] == 1 || from[i] == node_.shape[i], "cannot stretch");
    }
    if (node_.op == Op::Slice) {
      const std::int64_t length = node_.shape[axis()];
      require(node_.attrs.size() == 3 && from.with(axis(), length) == node_.shape, "shapes do not match");
      const auto [low, high] = std::minmax({node_.attrs[1], node_.attrs[1] + (length - 1) * node_.attrs[2]});
      require(length == 0 || (low >= 0 && high < from[axis()]), "out of bounds");
    }
  }

  void reduction() const {
    Shape shape = in(0).shape;
    const Shape& range = node_.attrs;
    require(range.size() == 2 && 0 <= range[0] && range[0] < range[1] && range[1] <= shape.size(), "bad axes");
    std::fill(shape.begin() + range[0], shape.begin() + range[1], 1);
    require_type(node_, in(0).dtype, shape);
  }

  void matmul() const {
    const Shape& a = in(0).shape;
    const int rank = a.size();
    require(rank >= 2 && node_.shape.size() == rank && is_floating(node_.dtype), "not matrices of reals");
    require_type(in(1), in(0).dtype, node_.shape.with(rank - 2, a.back()));
    require_type(node_, product_dtype(), a.with(rank - 1, in(1).shape.back()));
  }

  DType product_dtype() const {
    require(in(0).dtype != DType::Float16, "the op does not take this dtype");
    return widened(in(0).dtype);
  }

  void operand_sum() const {
    const Shape& product = in(0).shape;
    require(product.size() == 2 && (node_.attrs == Shape{1} || node_.attrs == Shape{2}), "no such result");
    require(node_.dtype == in(0).dtype && node_.shape.numel() == product[node_.attrs[0] - 1], "shapes do not match");
  }

  void attention() const {
    const Shape& query = in(AttentionOperand::query).shape;
    const int last = query.size() - 1;
    const Shape scores = query.with(last, in(AttentionOperand::key).shape[last - 1]);
    const Shape keys = query.with(last - 1, scores.back());
    const std::int64_t value_width = in(AttentionOperand::value).shape.back();
    require_type(in(AttentionOperand::key), in(0).dtype, keys);
    require_type(in(AttentionOperand::value), in(0).dtype, keys.with(last, value_width));
    const Shape result = node_.op == Op::Attention ? query.with(last, value_width) : query;
    if (node_.op == Op::AttentionGradient)
      require_type(in(AttentionOperand::gradient), in(0).dtype, query.with(last, value_width));
    require_type(node_, product_dtype(), permuted(result, heads_inside(last + 1)));
    require(std::ssize(sides_of(node_)) == AttentionForm::of(node_).side_count(), "wrong operand count");
    for (const Id side : sides_of(node_)) require(program_[side].shape == scores, "shapes do not match");
  }

  void other() const {
    if (node_.op == Op::Concat) {
      std::int64_t total = 0;
      for (const Id input : node_.inputs) {
        const std::int64_t length = program_[input].shape[node_.attrs[0]];
        require_type(program_[input], node_.dtype, node_.shape.with(node_.attrs[0], length));
        total += length;
      }
      require(total == node_.shape[axis()], "lengths do not add up");
    } else if (node_.op == Op::Put) {
      const std::int64_t length = in(1).shape[axis()];
      require_type(in(0), node_.dtype, node_.shape);
      require_type(in(1), node_.dtype, node_.shape.with(axis(), length));
      require(node_.attrs.size() == 2 && node_.attrs[1] >= 0 && node_.attrs[1] + length <= node_.shape[axis()],
              "out of bounds");
    } else if (node_.op == Op::Gather) {
      require_type(in(1), DType::Int64, node_.shape);
      require_type(in(0), node_.dtype, node_.shape.with(axis(), in(0).shape[axis()]));
    } else if (node_.op == Op::ScatterAdd) {
      require_type(in(0), node_.dtype, node_.shape);
      require_type(in(1), DType::Int64, node_.shape.with(axis(), in(1).shape[axis()]));
      require_type(in(2), node_.dtype, in(1).shape);
    } else if (node_.op == Op::Matmul) {
      matmul();
    } else if (node_.op == Op::Cumsum || node_.op == Op::Argsort) {
      axis();
      require_type(node_, node_.op == Op::Cumsum ? in(0).dtype : DType::Int64, in(0).shape);
    } else if (node_.op == Op::Check) {
      require(node_.attrs.size() == 4, "wrong attribute count");
      require_type(in(0), DType::Int64, node_.shape);
    } else if (node_.op == Op::Gradient) {
      require(in(0).op == Op::Backward, "not a marker's gradient");
    } else if (is_exchange(node_.op)) {
      require(in(0).shape.numel() > 0, "there is nothing to exchange");
      require_type(node_, in(0).dtype, exchanged_shape(node_.op, in(0).shape, Ranks::of(node_)));
    } else if (node_.op == Op::Await) {
      require(is_exchange(in(0).op) && in(0).inputs[0] == node_.inputs[1], "not an exchange and its operand");
      require_type(in(0), node_.dtype, node_.shape);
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
    if (input.op != Op::Input || !is_dense(input.shape, input.attrs) || input.dtype != program[value].dtype ||
        input.shape != program[value].shape) {
      internal_error("{} cannot be updated with {}", to_string(program, target), to_string(program, value));
    }
  }
}

}  // namespace warmfuse::ir
