#include <algorithm>
#include <array>

#include "ir/differentiate.h"
#include "ir/gradient_path.h"
#include "ir/portions.h"
#include "ir/recompute.h"
#include "passes/head/logits.h"
#include "passes/passes.h"
#include "passes/report.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// The rows whose loss is thrown away, and the other values that their gradient is computed with.
struct IgnoredRows {
  /// The condition of `select(ignored, 0, loss)`, and the rows that it is for.
  Id ignored = no_id;
  RowRange rows;
  std::vector<Id> operands;
  std::vector<Id> divisors;
  bool has_float16 = false;
};

/// A row that is thrown away has a gradient of zero times what the row's derivative is. So it has no effect only if
/// that is finite, which this can tell of a cross entropy: from a bound on the logits, and on each other operand.
class IgnoredRowFinder {
 public:
  IgnoredRowFinder(const Program& program, const Head& head) : program_(program), head_(head), open_(program.size()) {}

  std::optional<IgnoredRows> find() {
    const auto is_open = [&](Id id) { return open_[id]; };
    for (const Id id : head_.nodes) {
      const Node& node = program_[id];
      if (id != head_.product && (std::ranges::none_of(node.inputs, is_open) || throws_away(id))) continue;
      if (!head_.uses[id].is_by_row() || (id != head_.product && !stays_finite(id))) return std::nullopt;
      found_.has_float16 = found_.has_float16 || node.dtype == DType::Float16;
      open_[id] = true;
    }
    if (found_.ignored == no_id || std::ranges::any_of(program_.outputs, is_open) ||
        std::ranges::any_of(program_.updates, is_open, &Update::value)) {
      return std::nullopt;
    }
    return found_;
  }

 private:
  bool is_given(Id id) const { return head_.uses[id].kind == LogitUse::Kind::None; }

  bool throws_away(Id id) {
    const Node& node = program_[id];
    if (node.op != Op::Select || head_.uses[id].kind != LogitUse::Kind::Narrow || !is_given(node.inputs[0]) ||
        !is_given(node.inputs[1])) {
      return false;
    }
    if (found_.ignored != no_id) return found_.ignored == node.inputs[0] && found_.rows == head_.uses[id].rows;
    found_.ignored = node.inputs[0];
    found_.rows = head_.uses[id].rows;
    return true;
  }

  /// Whether `id` is exp(x - max(x)), which is at most 1, and is 1 somewhere.
  bool is_power(Id id) const {
    if (program_[id].op != Op::Exp || program_[program_[id].inputs[0]].op != Op::Sub) return false;
    const IdList& terms = program_[program_[id].inputs[0]].inputs;
    const auto behind_views = [&](Id view) {
      while (program_[view].op == Op::Broadcast || program_[view].op == Op::Alias) view = program_[view].inputs[0];
      return view;
    };
    const Node& shift = program_[behind_views(terms[1])];
    return shift.op == Op::Max && behind_views(shift.inputs[0]) == behind_views(terms[0]);
  }

  bool stays_finite(Id id) {
    const Node& node = program_[id];
    const Node& first = program_[node.inputs[0]];
    // After the log, values are only added and scaled, so no derivative reads one that has no gradient itself.
    const bool cannot_fail =
        kind(node.op) == OpKind::Elementwise && (is_floating(first.dtype) || node.op == Op::Select);
    if (has_log_ && !node.tracked && cannot_fail) return true;
    if (node.op == Op::Exp) return !has_log_ && is_power(id);
    if (node.op == Op::Log) return has_log_ = first.op == Op::Sum && is_power(first.inputs[0]);
    if (kind(node.op) == OpKind::View || node.op == Op::Cast || node.op == Op::Neg) return is_floating(node.dtype);
    if (node.op == Op::Max) return !node.tracked;
    if (node.op == Op::Sum) return has_log_ || is_power(node.inputs[0]);
    if (node.op == Op::Select) return has_log_ && is_given(node.inputs[0]) && note_operands(node, 1);
    // Before the softmax, more terms than a bias and the shift could overflow.
    if (node.op == Op::Add || node.op == Op::Sub) return (has_log_ || ++early_sums_ <= 2) && note_operands(node, 0);
    if ((node.op != Op::Mul && node.op != Op::Div) || !has_log_ || !is_given(node.inputs[1])) return false;
    (node.op == Op::Mul ? found_.operands : found_.divisors).push_back(node.inputs[1]);
    return !program_[node.inputs[1]].tracked;
  }

  bool note_operands(const Node& node, std::size_t first) {
    for (const Id input : std::span(node.inputs).subspan(first)) {
      if (!open_[input] && !is_given(input)) return false;
      if (is_given(input) && !is_constant(program_[input], 0)) found_.operands.push_back(input);
    }
    return true;
  }

  const Program& program_;
  const Head& head_;
  /// The values that still depend on the rows that are thrown away.
  PerNode<bool> open_;
  IgnoredRows found_;
  bool has_log_ = false;
  int early_sums_ = 0;
};

/// The size of each distinct element.
Value sizes_of(Value x) {
  while (x.node().op == Op::Broadcast || has(x.node().op, Rearranges)) x = (*x.builder)[x.node().inputs[0]];
  if (has(x.node().op, Uniform)) x = x.builder->add(x.node().op, x.dtype(), {1, 1}, {}, x.node().attrs);
  return apply(Op::Abs, {cast(x, widened(x.dtype()))});
}

/// Max or Min of all elements, as [1, 1]. It is NaN if one is.
Value extreme_of(Op op, Value x) {
  const std::int64_t width = x.rank() == 0 ? 1 : x.shape().back();
  return reduce(op, reduce(op, reshape(x, {x.shape().numel() / width, width}), {1}), {0});
}

/// Gives the head's matmul zeros in the rows that have no effect, which spares multiplying them.
void blank_ignored_rows(Builder& builder, const Head& head, const IgnoredRows& found) {
  const Node product = builder.program[head.product];
  const Value x = builder[product.inputs[0]];
  const double limit = found.has_float16 ? 1e4 : 1e12;
  const auto is_small = [&](Value size) { return apply(Op::Less, {size, constant_like(size, limit)}); };
  // The bound is on all rows, as a second derivative would carry a NaN from one to the others.
  const Value row_size = extreme_of(Op::Max, reduce(Op::Sum, apply(Op::Abs, {cast(x, product.dtype)}), {1}));
  const Value weight_size = extreme_of(Op::Max, sizes_of(builder[product.inputs[1]]));
  Value harmless = is_small(row_size * cast(weight_size, product.dtype));
  const auto require = [&](Value condition) { harmless = apply(Op::And, {harmless, condition}); };
  for (const Id id : found.operands) require(is_small(extreme_of(Op::Max, sizes_of(builder[id]))));
  for (const Id id : found.divisors) require(is_small(1 / extreme_of(Op::Min, sizes_of(builder[id]))));
  const Value unused = spread_rows(builder[found.ignored], found.rows, true);
  builder.tracking = true;
  const Value blanked = blank_rows(x, unused, broadcast(harmless, unused.shape()));
  builder.program.nodes[head.product].inputs[0] = blanked.id;
}

bool reaches_an_output(const Program& program, Id product, Id unless_through = no_id) {
  PerNode<bool> reached(program.size());
  reached[product] = program[product].tracked;
  for (Id id = product + 1; id < program.size(); ++id) {
    reached[id] = id != unless_through && program[id].tracked &&
                  std::ranges::any_of(program[id].inputs, [&](Id input) { return reached[input]; });
  }
  return std::ranges::any_of(program.outputs, [&](Id output) { return reached[output]; });
}

/// A single number through which all of a head's gradient passes, and what that gradient is wanted for.
struct ScalarLoss {
  Id loss;
  std::vector<Id> operands;
};

std::optional<ScalarLoss> scalar_loss_of(const Program& program, const Head& head) {
  const auto loss =
      std::ranges::find_if(head.nodes, [&](Id id) { return program[id].tracked && program[id].shape.numel() == 1; });
  if (loss == head.nodes.end() || reaches_an_output(program, head.product, *loss)) return std::nullopt;
  // A second derivative starts from the inputs again, and a snapshot's may have changed by then.
  const PerNode<bool> involved = ancestors(program, std::array{*loss});
  for (Id id = 0; id < *loss; ++id) {
    if (involved[id] && is_snapshot(program[id])) return std::nullopt;
  }
  ScalarLoss found{.loss = *loss, .operands = {}};
  const GradientPath path(program, std::array{*loss}, head.product);
  for (const Id id : head.nodes) {
    const Node& node = program[id];
    if (!path.contains(id)) continue;
    // A gradient in float16 must get the loss's scale first, or it underflows.
    if (node.dtype == DType::Float16 || node.origin.saving == Saving::Recompute) return std::nullopt;
    if (!head.uses[id].is_by_row() && node.op != Op::Sum && node.op != Op::Slice && !has(node.op, Rearranges) &&
        kind(node.op) != OpKind::Elementwise) {
      return std::nullopt;
    }
    for (Id input : node.inputs) {
      if (!program[input].tracked || head.uses[input].kind != LogitUse::Kind::None) continue;
      if (program[input].op == Op::Broadcast && id != head.product) input = program[input].inputs[0];
      if (id != head.product && 2 * program[input].shape.numel() > head.rows * head.classes) return std::nullopt;
      if (std::ranges::find(found.operands, input) == found.operands.end()) found.operands.push_back(input);
    }
  }
  // Each gradient must be a partial one.
  std::vector<Id> sources;
  for (const Id operand : found.operands) std::ranges::copy(program[operand].inputs, std::back_inserter(sources));
  const GradientPath earlier(program, sources);
  if (std::ranges::any_of(found.operands, [&](Id operand) { return earlier.contains(operand); })) return std::nullopt;
  return found;
}

/// Computes the gradients of the loss in the forward, and returns a stand-in for it whose derivative only scales those.
Id with_gradients_ready(Builder& builder, const ScalarLoss& found) {
  const Value loss = builder[found.loss];
  const std::array seeds{Seed{.value = loss.id, .grad = constant_like(loss, 1).id}};
  const std::vector<Value> gradients = differentiate(builder, seeds, found.operands);
  builder.tracking = true;
  Value tangent;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Value x = builder[found.operands[i]];
    Value slope = gradients[i];
    if (x.node().op == Op::Permute && x.rank() == 2) {
      x = builder[x.node().inputs[0]];
      slope = transpose(slope);
    }
    x = cast(x, widened(x.dtype()));
    slope = cast(slope, x.dtype());
    // A zero stays one, even if all labels are ignored and the mean divides by 0.
    const Value zero = constant_like(x, 0);
    const Value terms = select(apply(Op::Equal, {slope, zero}), zero, x) * slope;
    const Value total = cast(reduce(Op::Sum, reshape(terms, {x.shape().numel()}), {0}), loss.dtype());
    tangent = tangent ? tangent + total : total;
  }
  tangent = reshape(tangent, loss.shape());
  builder.origin.saving = Saving::Keep;  // Or a backward that needs the loss would need the tangent's value.
  return builder.add(Op::Graft, {loss.id, tangent.id}).id;
}

Builder builder_beside(Program program, Id product) {
  const Origin origin = program[product].origin;
  Builder builder(std::move(program));
  builder.origin = {.role = origin.role, .chunk = origin.chunk, .module = origin.module};
  return builder;
}

void fuse_head(Program& program, std::vector<Id>& products, std::size_t index, const HeadLimits& limits) {
  std::optional<Head> head = follow_logits(program, products[index], "fuse_heads");
  const auto is_marker = [&](Id id) { return program[id].op == Op::Backward; };
  const auto is_product = [&](Id id) { return program[id].op == Op::Matmul; };
  if (!head || std::ranges::any_of(head->results, is_product)) return;
  const bool is_deferred = reaches_an_output(program, head->product);
  if (is_deferred && std::ranges::any_of(head->nodes, is_marker)) return;

  const auto ignored = limits.skips_rows ? IgnoredRowFinder(program, *head).find() : std::nullopt;
  if (ignored) {
    const Id old_size = program.size();
    Builder builder = builder_beside(std::move(program), head->product);
    blank_ignored_rows(builder, *head, *ignored);
    program = std::move(builder.program);
    restore_order(program, old_size, products);
    report_fused("fuse_heads", program, products[index], "a loss that skips its ignored rows");
    head = follow_logits(program, products[index], "fuse_heads");
  }
  if (!head || !is_deferred) return;

  // That would spare the backward a gather, which a rank with a smaller batch still makes.
  if (const auto scalar = reads_portions(program) ? std::nullopt : scalar_loss_of(program, *head)) {
    const Id old_size = program.size();
    Builder builder = builder_beside(std::move(program), head->product);
    PerNode<Id> stand_ins(old_size, no_id);
    stand_ins[scalar->loss] = with_gradients_ready(builder, *scalar);
    program = std::move(builder.program);
    redirect(program, old_size, stand_ins);
    restore_order(program, old_size, products);
    return report_fused("fuse_heads", program, products[index], "a loss whose gradients the forward computes");
  }
  for (const Id id : head->nodes) {
    if (head->uses[id].is_by_row()) program.nodes[id].origin.saving = Saving::Recompute;
  }
  report_fused("fuse_heads", program, head->product, "a loss whose logits the backward computes again");
}

Program fuse_heads_within(Program program, const HeadLimits& limits) {
  std::vector<Id> products = large_products(program, limits);
  for (std::size_t i = 0; i < products.size(); ++i) fuse_head(program, products, i, limits);
  return program;
}

}  // namespace

Program fuse_heads(Program program) { return fuse_heads_within(std::move(program), cpu_head_limits); }
Program fuse_heads_for_gpu(Program program) { return fuse_heads_within(std::move(program), gpu_head_limits); }

}  // namespace warmfuse::passes
