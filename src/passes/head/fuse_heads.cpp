#include <algorithm>
#include <array>

#include "ir/differentiate.h"
#include "ir/gradient_path.h"
#include "ir/portions.h"
#include "ir/recompute.h"
#include "ir/reorder.h"
#include "passes/head/ignored_rows.h"
#include "passes/passes.h"
#include "passes/report.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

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

void fuse_head(Program& program, std::vector<Id>& products, std::size_t index, const HeadLimits& limits) {
  std::optional<Head> head = follow_logits(program, products[index], "fuse_heads");
  const auto is_marker = [&](Id id) { return program[id].op == Op::Backward; };
  const auto is_product = [&](Id id) { return program[id].op == Op::Matmul; };
  if (!head || std::ranges::any_of(head->results, is_product)) return;
  const bool is_deferred = reaches_an_output(program, head->product);
  if (is_deferred && std::ranges::any_of(head->nodes, is_marker)) return;

  const auto ignored = limits.skips_rows ? find_ignored_rows(program, *head) : std::nullopt;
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
