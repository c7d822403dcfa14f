#include "ir/differentiate.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "ir/buffer_gradient.h"
#include "ir/derivatives.h"
#include "ir/gradient_path.h"
#include "ir/scan_derivative.h"

namespace warmfuse::ir {
namespace {

/// The gradient of a range of a value along one axis.
struct Piece {
  std::int64_t axis;
  std::int64_t start;
  Value grad;

  std::int64_t end() const { return start + grad.shape()[axis]; }
};

/// Puts `step - 1` zeros between neighbours along `axis`.
Value dilate(Value x, std::int64_t axis, std::int64_t step) {
  const Shape shape = x.shape();
  const std::int64_t length = shape[axis];
  const Shape spread{shape.product(0, axis + 1), 1, shape.product(axis + 1, shape.size())};
  const std::array parts{reshape(x, spread), x.builder->constant(0, x.dtype(), spread.with(1, step - 1))};
  return slice(reshape(concat(parts, 1), shape.with(axis, length * step)), axis, 0, (length - 1) * step + 1);
}

Piece piece_of(attr::Slice taken, Value grad) {
  const auto [axis, start, step] = taken;
  const std::int64_t length = grad.shape()[axis];
  Piece piece{.axis = axis, .start = length == 0 ? 0 : start, .grad = grad};
  if (step < 0) {
    piece.start += (length - 1) * step;
    piece.grad = slice(grad, axis, length - 1, length, -1);
  }
  if (std::abs(step) > 1) piece.grad = dilate(piece.grad, axis, std::abs(step));
  return piece;
}

/// Concatenates as many of the sorted `pieces` as do not overlap, with zeros between them, and removes those.
Value assemble(std::vector<Piece>& pieces, Value whole) {
  const std::int64_t axis = pieces.front().axis;
  std::vector<Value> parts;
  std::int64_t filled = 0;
  const auto zeros_up_to = [&](std::int64_t end) {
    if (end > filled)
      parts.push_back(whole.builder->constant(0, whole.dtype(), whole.shape().with(axis, end - filled)));
  };
  std::vector<Piece> left;
  for (const Piece& piece : pieces) {
    if (piece.axis != axis || piece.start < filled) {
      left.push_back(piece);
      continue;
    }
    zeros_up_to(piece.start);
    parts.push_back(piece.grad);
    filled = piece.end();
  }
  zeros_up_to(whole.shape()[axis]);
  pieces = std::move(left);
  return concat(parts, axis);
}

/// A Graft whose value has a history too has a carrier that is right only for the first derivative.
std::size_t grafted_operand(const Builder& builder, const Node& graft) {
  return builder.tracking && builder.program[graft.inputs[0]].tracked ? 0 : 1;
}

/// The contributions to each node's gradient so far.
class Gradients {
 public:
  explicit Gradients(const GradientPath& path) : path_(path), sums_(path.nodes().size()) {}

  void add(Id id, Value grad) {
    Value& sum = sum_of(id);
    sum = sum ? sum + grad : grad;
  }
  void add(Id id, const Piece& piece) { pieces_[id].push_back(piece); }

  void add(Id id, BufferPart part) { parts_[id].push_back(std::move(part)); }

  /// Passes the gradient of a view of a written buffer on to its operand, as parts of that.
  void pass_on(Value view) {
    const Id operand = view.node().inputs[0];
    std::vector<BufferPart> parts;
    if (sum_of(view.id) || pieces_.contains(view.id)) {
      parts.push_back({.views = {}, .grad = total(view)});
    } else if (auto entry = parts_.extract(view.id)) {
      parts = std::move(entry.mapped());
    }
    for (BufferPart& part : parts) {
      part.views.push_back(view.id);
      add(operand, std::move(part));
    }
  }

  /// Hands the gradient of one of a scan's values on to the scan.
  void add(Id scan, ScanSeed seed) { scan_seeds_[scan].push_back(seed); }

  /// Passes what a scan has been handed on to the operands that are `wanted`.
  void pass_through(Value scan, FunctionRef<bool(Id)> wanted) {
    const auto seeds = scan_seeds_.extract(scan.id);
    if (!seeds) return;
    const IdList operands = scan.node().inputs;
    const std::vector<Value> grads = scans_(scan, seeds.mapped(), wanted);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i]) add(operands[i], grads[i]);
    }
  }

  /// Gives each part of a concatenation that is `wanted` its slice of `grad`.
  void split(const Node& concat, Value grad, FunctionRef<bool(Id)> wanted) {
    const std::int64_t axis = concat.attrs.as<attr::Axis>().axis;
    std::int64_t start = concat.shape[axis];
    for (const Id part : concat.inputs | std::views::reverse) {
      const std::int64_t length = grad.builder->program[part].shape[axis];
      start -= length;
      if (wanted(part)) add(part, slice(grad, axis, start, length));
    }
  }

  /// Call once every user of `value` has contributed.
  Value total(Value value) {
    const Id id = value.id;
    Value& sum = sum_of(id);
    if (auto entry = parts_.extract(id)) sum = add_parts(value, sum, entry.mapped());
    if (auto entry = pieces_.extract(id)) {
      std::vector<Piece>& pieces = entry.mapped();
      std::ranges::stable_sort(pieces, {}, &Piece::start);
      while (!pieces.empty()) add(id, assemble(pieces, value));
    }
    return sum;
  }

 private:
  Value& sum_of(Id id) { return sums_[path_.find(id).value()]; }

  const GradientPath& path_;
  std::vector<Value> sums_;
  std::unordered_map<Id, std::vector<Piece>> pieces_;
  std::unordered_map<Id, std::vector<BufferPart>> parts_;
  std::unordered_map<Id, std::vector<ScanSeed>> scan_seeds_;
  ScanDerivatives scans_;
};

}  // namespace

std::vector<Value> differentiate(Builder& builder, std::span<const Seed> seeds, std::span<const Id> wanted) {
  if (wanted.empty()) return {};
  std::vector<Id> roots;
  std::unordered_set<Id> closed;
  for (const Seed& seed : seeds) {
    roots.push_back(seed.value);
    if (seed.whole) closed.insert(seed.value);
  }
  GradientPath path(builder.program, roots, std::ranges::min(wanted));
  path.narrow_to(builder.program, wanted);
  std::vector<bool> passes_parts = views_of_buffers(builder.program, path);
  for (const Id id : wanted) {
    if (const std::optional<std::size_t> at = path.find(id)) passes_parts[*at] = false;
  }
  Gradients gradients(path);
  for (const Seed& seed : seeds) {
    if (path.contains(seed.value)) gradients.add(seed.value, builder[seed.grad]);
  }

  const Origin outer = builder.origin;
  for (std::size_t at = path.nodes().size(); at-- > 0;) {
    const Id id = path.nodes()[at];
    const Node node = builder.program[id];  // A copy: the rules append.
    builder.origin = {.role = outer.role, .chunk = node.origin.chunk, .module = node.origin.module};
    const auto is_wanted = [&](Id input) { return path.find_operand(input, at) && !closed.contains(input); };
    if (passes_parts[at]) {
      if (is_wanted(node.inputs[0])) gradients.pass_on(builder[id]);
      continue;
    }
    if (node.op == Op::Scan) gradients.pass_through(builder[id], is_wanted);
    const Value grad = gradients.total(builder[id]);
    if (!grad) continue;
    if (node.op == Op::Concat) {
      gradients.split(node, grad, is_wanted);
      continue;
    }
    // The last operand first: a bias's sum then follows at once on its gradient, and can share that kernel.
    for (std::size_t operand = node.inputs.size(); operand-- > 0;) {
      const Id input = node.inputs[operand];
      if (!is_wanted(input) || (node.op == Op::Graft && operand != grafted_operand(builder, node))) continue;
      if (has(node.op, OfScan)) {
        gradients.add(input, ScanSeed{.result = id, .grad = grad});
      } else if (node.op == Op::Slice) {
        gradients.add(input, piece_of(node.attrs.as<attr::Slice>(), grad));
      } else {
        gradients.add(input, derivative(builder[id], operand, grad));
      }
    }
  }
  builder.origin = outer;

  std::vector<Value> results;
  results.reserve(wanted.size());
  for (const Id id : wanted) results.push_back(path.contains(id) ? gradients.total(builder[id]) : Value());
  return results;
}

}  // namespace warmfuse::ir
