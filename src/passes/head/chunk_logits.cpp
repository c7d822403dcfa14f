#include <algorithm>
#include <array>
#include <map>

#include "ir/layout.h"
#include "ir/reorder.h"
#include "ir/scan.h"
#include "passes/head/ignored_rows.h"
#include "passes/passes.h"
#include "passes/report.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// Adds a scan that computes some of a head's results, a chunk of rows in each turn.
/// In its body every value is a matrix with a row for each of the chunk's, even if the original is a slice.
class ChunkWriter {
 public:
  using Kind = LogitUse::Kind;

  ChunkWriter(Builder& outer, const Head& head, const HeadLimits& limits)
      : outer_(outer),
        head_(head),
        all_(head.uses[head.product].rows),
        turns_(divide_up(head.rows, limits.chunk_rows)),
        rows_(divide_up(head.rows, turns_)) {
    const Id blank = blanked_rows(outer.program, node(head.product).inputs[0]);
    if (blank == no_id || !limits.skips_rows) return;
    // The rows that matter go first, so that the last turns have nothing to do.
    order_ = argsort(outer_[blank], 0, false);
    const Value matters = cast(apply(Op::Xor, {outer_[blank], constant_like(outer_[blank], true)}), DType::Int32);
    guard_ = reduce(Op::Max, by_turn_of(matters, all_), {1});
  }

  std::int64_t turns() const { return turns_; }

  /// Gives the values that stand for `results`.
  std::vector<Value> write(std::span<const Id> results) {
    for (const Id id : head_.nodes) {
      // In order, so that no chain of them deepens the recursion.
      if (head_.uses[id].is_by_row() && head_.uses[id].round == 0) in_body(id, head_.uses[id].rows);
    }
    std::vector<Id> outputs;
    std::vector<Id> carried;
    for (const Id id : results) {
      if (head_.uses[id].kind != Kind::Total) continue;
      const Value part = part_of_total(id);
      const Value before = feed(outer_.constant(0, part.dtype(), part.shape()), part.shape(), Feed::Carried);
      carried.push_back(before.id);
      outputs.push_back((before + part).id);
    }
    for (const Id id : results) {
      if (head_.uses[id].kind != Kind::Total) outputs.push_back(in_body(id, head_.uses[id].rows).id);
    }
    const Value loop = add_scan(carried, outputs);

    std::vector<Value> values;
    auto stacked = body_->further_outputs().begin();
    std::size_t carries = 0;
    for (const Id id : results)
      values.push_back(head_.uses[id].kind == Kind::Total ? final_carry(loop, carries++) : stack_of(loop, *stacked++));
    const Value places = order_ ? argsort(order_, 0, false) : Value();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Node result = node(results[i]);
      outer_.origin.role = result.origin.role;
      if (head_.uses[results[i]].kind != Kind::Total)
        values[i] = unstack(values[i], head_.uses[results[i]].rows, places);
      values[i] = reshape(values[i], result.shape);
    }
    return values;
  }

 private:
  Node node(Id id) const { return outer_.program[id]; }

  /// [turns, the elements of a chunk]. Rows that `value` lacks are zeros.
  Value by_turn_of(Value value, const RowRange& range) {
    value = spread_rows(value, range, 0);
    const Shape shape = value.shape();
    if (order_) value = gather(value, broadcast(order_, shape), 0);
    if (const std::int64_t missing = turns_ * rows_ - head_.rows; missing > 0)
      value = concat(std::array{value, outer_.constant(0, value.dtype(), shape.with(0, missing))}, 0);
    return reshape(value, {turns_, rows_ * shape[1]});
  }

  /// The inverse. `places` has where each row went.
  Value unstack(Value stack, const RowRange& range, Value places) const {
    const std::int64_t width = stack.shape()[1] / rows_;
    Value value = slice(reshape(stack, {turns_ * rows_, width}), 0, 0, head_.rows);
    if (places) value = gather(value, broadcast(places, value.shape()), 0);
    if (range.is_all()) return value;
    return slice(reshape(value, {range.outer, range.size, range.inner * width}), 1, range.start, range.length);
  }

  Value feed(Value operand, const Shape& shape, Feed how) {
    const Value input = inner_.input(operand.dtype(), shape, dense_strides(shape));
    operands_[input.id] = {operand, how};
    return input;
  }

  Value scanned(Value value, const RowRange& range) {
    const Value stack = by_turn_of(value, range);
    return feed(stack, {rows_, stack.shape()[1] / rows_}, Feed::Scanned);
  }

  /// A matrix that all turns read.
  Value shared(Id id) {
    if (node(id).op == Op::Permute) return transpose(shared(node(id).inputs[0]));
    Value& found = shared_[id];
    if (!found) found = feed(outer_[id], node(id).shape, Feed::Shared);
    return found;
  }

  /// `value`, with zeros in the rows that `range` lacks, and in those that only fill up the last chunk.
  Value within(Value value, const RowRange& range) {
    if (range.is_all() && turns_ * rows_ == head_.rows) return value;
    Value& mask = masks_[range];
    if (!mask) mask = scanned(outer_.constant(true, DType::Bool, {range.count(), 1}), range);
    const Value condition = broadcast(mask, value.shape());
    return select(condition, value, constant_like(value, 0));
  }

  /// The same for an operand of a product or a total, which then all read one matrix.
  Value factor(Id id) {
    if (head_.uses[id].kind == Kind::Transposed) return transpose(factor(node(id).inputs[0]));
    return within(in_body(id, head_.uses[id].rows), head_.uses[id].rows);
  }

  Value part_of_total(Id id) {
    const Node total = node(id);
    const RowRange& range = head_.uses[id].rows;
    const Id a = total.inputs[0];
    if (total.op == Op::Sum) return reduce(Op::Sum, factor(a), total.shape.back() == 1 ? Shape{0, 1} : Shape{0});
    const Id b = total.inputs[1];
    if (head_.uses[a].is_wide()) {
      const Value wide = factor(a);
      return wide_matmul(wide, in_body(b, range));
    }
    const Value other =
        node(a).op == Op::Permute ? in_body(node(a).inputs[0], range) : scanned(transpose(outer_[a]), range);
    const Value wide = factor(b);
    return wide_matmul(transpose(other), wide);
  }

  /// A chunk of a value that has a row for each of `range`.
  Value in_body(Id id, const RowRange& range, int depth = 0) {
    Value& found = values_[{id, range}];
    if (found) return found;
    const Node original = node(id);
    const Shape shape{rows_, original.shape.numel() / range.count()};
    const Kind use = head_.uses[id].kind;
    if (use == Kind::Transposed) return found = transpose(in_body(original.inputs[0], range));
    if (use == Kind::Wide || use == Kind::Narrow || use == Kind::Projected) {
      // The rows of a value that is read as of other rows are not the chunk's.
      if (head_.uses[id].rows != range) internal_error("{}: the rows do not line up", to_string(outer_.program, id));
      return found = repeat(id, range, shape, 0);
    }
    if (original.op == Op::Constant) return found = inner_.add(Op::Constant, original.dtype, shape, {}, original.attrs);
    if (original.op == Op::Scalar) {
      const Value number = outer_.add(Op::Scalar, original.dtype, {1, 1}, {}, original.attrs);
      return found = broadcast(feed(number, {1, 1}, Feed::Shared), shape);
    }
    if (original.op == Op::Broadcast && original.shape.back() == shape[1]) {
      const Value source = outer_[original.inputs[0]];
      const Shape row{1, source.shape().back()};
      if (source.shape().numel() == row[1]) {
        return found = broadcast(
                   source.node().op == Op::Iota ? inner_.iota(row) : feed(reshape(source, row), row, Feed::Shared),
                   shape);
      }
      if (row[1] == 1 && shape[1] > 1)
        return found = broadcast(scanned(broadcast(source, original.shape.with(-1, 1)), range), shape);
    }
    constexpr int max_depth = 32;
    if (depth < max_depth && is_wide_work(original, shape[1])) return found = repeat(id, range, shape, depth + 1);
    return found = scanned(outer_[id], range);
  }

  /// Whether a node that needs no logits is better computed in the body too, as the comparison with the labels is.
  bool is_wide_work(const Node& original, std::int64_t width) const {
    if (original.inputs.empty()) return false;
    const Shape from = node(original.inputs[0]).shape;
    if (!head_.is_wide(from) || original.shape.empty() || original.shape.back() != width) return false;
    if (kind(original.op) == OpKind::Reduction) return original.attrs.as<attr::Axes>().first == from.size() - 1;
    if (original.op == Op::ScatterAdd) return original.attrs.as<attr::Axis>().axis == from.size() - 1;
    return kind(original.op) == OpKind::Elementwise || (original.op == Op::Reshape && from.back() == width);
  }

  /// Node `id`, done on a chunk.
  Value repeat(Id id, const RowRange& range, const Shape& shape, int depth) {
    const Node original = node(id);
    const auto along_rows = [&](std::int64_t axis) { return axis != original.shape.size() - 1; };
    if (original.op == Op::Matmul) {
      const Id a = original.inputs[0];
      const Value rows = id == head_.product ? in_body(a, range) : factor(a);
      const Value weight = shared(original.inputs[1]);
      inner_.origin = original.origin;
      return wide_matmul(rows, weight);
    }
    if (original.op == Op::Slice && along_rows(original.attrs.as<attr::Slice>().axis))
      return in_body(original.inputs[0], all_);
    if (original.op == Op::Concat && along_rows(original.attrs.as<attr::Axis>().axis)) {
      const Id part = *std::ranges::find_if(original.inputs, [&](Id input) { return head_.uses[input].is_wide(); });
      return within(in_body(part, head_.uses[part].rows), head_.uses[part].rows);
    }

    IdList inputs;
    for (const Id input : original.inputs) inputs.push_back(in_body(input, range, depth).id);
    if (has(original.op, KeepsOrder)) return inner_[inputs[0]];
    Attributes attrs = original.attrs;
    if (attrs.tag() == attr::Tag::Axis) attrs = attr::Axis{1};
    if (attrs.tag() == attr::Tag::Axes) attrs = attr::Axes{1, 2};
    if (original.op == Op::Slice) attrs = attr::Slice{1, attrs.as<attr::Slice>().start, attrs.as<attr::Slice>().step};
    inner_.origin = {.module = original.origin.module};
    return inner_.add(original.op, original.dtype, shape, std::move(inputs), attrs);
  }

  Value add_scan(std::span<const Id> carried, std::span<const Id> outputs) {
    Outline part = outline(inner_.program, carried, outputs, [&](Id id) {
      const auto found = operands_.find(id);
      return found == operands_.end()                ? Cut::Inside
             : found->second.second == Feed::Scanned ? Cut::Scanned
                                                     : Cut::Shared;
    });
    std::vector<Value> operands;
    operands.reserve(part.sources.size() + 1);
    for (const Id source : part.sources) operands.push_back(operands_.at(source).first);
    Builder body(std::move(part.program));
    if (guard_) {
      operands.push_back(guard_);
      body.input(guard_.dtype(), guard_.shape(), dense_strides(guard_.shape()));
    }
    body_ = make_body(std::move(body.program), carried.size(), part.scanned, static_cast<bool>(guard_));
    return scan(outer_, body_, operands, {.length = turns_, .reverse = false});
  }

  Builder& outer_;
  const Head& head_;
  RowRange all_;
  std::int64_t turns_;
  std::int64_t rows_;
  /// If some rows do not matter: the rows in the order of the turns, and whether each turn has one that does.
  Value order_;
  Value guard_;
  Builder inner_;
  BodyPtr body_;
  /// By the body's inputs.
  std::map<Id, std::pair<Value, Feed>> operands_;
  std::map<std::pair<Id, RowRange>, Value> values_;
  std::map<Id, Value> shared_;
  std::map<RowRange, Value> masks_;
};

/// Replaces the results that one pass over the rows can give. `products[index]` is the head's.
bool chunk_one_round(Program& program, std::vector<Id>& products, std::size_t index, const HeadLimits& limits) {
  const std::optional<Head> head = follow_logits(program, products[index], "chunk_logits");
  if (!head) return false;
  std::vector<Id> results;
  int last_round = 0;
  for (const Id id : head->results) {
    last_round = std::max(last_round, head->uses[id].round);
    if (head->uses[id].round == 0) results.push_back(id);
  }
  // A gradient that depends on all the losses needs the logits twice. Attention and the like are not worth that.
  const auto is_narrow = [&](Id id) { return head->uses[id].kind == LogitUse::Kind::Narrow; };
  if (results.empty() || last_round > 1 || (last_round == 1 && !std::ranges::all_of(results, is_narrow))) {
    report_refused("chunk_logits", program, head->product, "the logits would be computed too often");
    return false;
  }

  const Id old_size = program.size();
  Builder builder = builder_beside(std::move(program), head->product);
  ChunkWriter writer(builder, *head, limits);
  const std::vector<Value> values = writer.write(results);
  program = std::move(builder.program);
  report_fused("chunk_logits", program, head->product, fmt::format("its logits in {} chunks", writer.turns()));
  PerNode<Id> stand_ins(old_size, no_id);
  for (std::size_t i = 0; i < results.size(); ++i) stand_ins[results[i]] = values[i].id;
  redirect(program, old_size, stand_ins);
  restore_order(program, old_size, products);
  return true;
}

Program chunk_logits_within(Program program, const HeadLimits& limits) {
  std::vector<Id> products = large_products(program, limits);
  bool changed = false;
  for (std::size_t i = 0; i < products.size(); ++i) {
    for (int round = 0; round < 2 && chunk_one_round(program, products, i, limits); ++round) changed = true;
  }
  if (!changed) return program;
  return eliminate_dead_code(std::move(program));
}

}  // namespace

Program chunk_logits(Program program) { return chunk_logits_within(std::move(program), cpu_head_limits); }
Program chunk_logits_for_gpu(Program program) { return chunk_logits_within(std::move(program), gpu_head_limits); }

}  // namespace warmfuse::passes
