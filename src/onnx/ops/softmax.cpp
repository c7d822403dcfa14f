// The softmaxes, and the losses of their results.

#include <array>

#include "onnx/operator.h"
#include "runtime/ops/common.h"

namespace warmfuse::onnx {
namespace {

/// Before opset 13, a row was all the axes from the given one on.
Tensor along_rows(const Call& c, Tensor (*function)(const Tensor&, std::int64_t)) {
  const Tensor x = c[0];
  if (c.node.opset >= 13) return function(x, c.axis(x.dim(), -1));
  const std::int64_t axis = c.axis(x.dim(), 1);
  return axis == x.dim() - 1 ? function(x, axis) : function(x.flatten(axis), axis).reshape(x.shape());
}

Tensor hardmax(const Tensor& x, std::int64_t axis) {
  if (x.numel() == 0) return x;
  return eq(along_axis(arange(x.size(axis)), axis, x.dim()), argmax(x, axis, true)).to(x.dtype());
}

/// The greatest element adds 1 to the sum of the powers, which rounds away what the others add if that is small. So a
/// log-probability of -3e-8 is 0 in `log_softmax`, as in PyTorch. ONNX wants its digits, which a second sum keeps.
Tensor fine_log_softmax(const Tensor& x, std::int64_t axis) {
  return ops::map_floating("log_softmax", ops::autocast_range(x), [&](ir::Value rows) {
    using ir::Op;
    using ops::call;
    const Shape shape = rows.shape();
    if (shape[axis] == 0) return rows;
    const ir::Value shifted = rows - broadcast(reduce(Op::Max, detach(rows), {axis}), shape);
    const ir::Value powers = call(Op::Exp, shifted);
    const ir::Value total = reduce(Op::Sum, powers, {axis});
    const ir::Value logarithm = call(Op::Log, total);
    // What was rounded away has no gradient. With a total of 2 or more it is of no account, and 1 may be there twice.
    const auto if_below = [](ir::Value tested, double limit, ir::Value kept) {
      return select(call(Op::Less, tested, constant_like(tested, limit)), kept, ops::zero_like(kept));
    };
    const ir::Value terms = detach(powers);
    const ir::Value rounded = detach(total);
    const ir::Value lost = reduce(Op::Sum, if_below(terms, 1, terms), {axis}) - (rounded - 1.0);
    return shifted - broadcast(logarithm + if_below(rounded, 2, lost / rounded), shape);
  });
}

NllLossOptions loss_options(const Call& c) {
  const std::string_view reduction = c.text("reduction", "mean");
  return {.weight = c.optional(2),
          .ignore_index = c.integer("ignore_index", to_end),
          .reduction = reduction == "mean"  ? Reduction::Mean
                       : reduction == "sum" ? Reduction::Sum
                                            : Reduction::None};
}

Outputs run_cross_entropy(const Call& c) {
  const DType dtype = ops::autocast_up(c[0]).dtype();
  const Tensor logarithms = fine_log_softmax(c.wide(0), axis_among(1, c[0].dim()));
  const Tensor loss = nll_loss(logarithms, c[1], loss_options(c)).to(dtype);
  return c.wants(1) ? Outputs{loss, logarithms.to(dtype)} : Outputs(loss);
}

Outputs run_guarded_softmax(const Call& c) {
  return along_rows(c, [](const Tensor& x, std::int64_t axis) {
    return ops::map_floating("softmax", ops::autocast_range(x),
                             [&](ir::Value rows) { return ops::softmax_along(rows, axis, true); });
  });
}

constexpr auto softmax_table = std::to_array<Operator>({
    {"Softmax", [](const Call& c) -> Outputs { return along_rows(c, softmax); }, "axis"},
    {"LogSoftmax", [](const Call& c) -> Outputs { return along_rows(c, fine_log_softmax); }, "axis"},
    {"Hardmax", [](const Call& c) -> Outputs { return along_rows(c, hardmax); }, "axis"},
    {"NegativeLogLikelihoodLoss", [](const Call& c) -> Outputs { return nll_loss(c[0], c[1], loss_options(c)); },
     "ignore_index reduction=none|sum|mean", inputs_from(1)},
    {"SoftmaxCrossEntropyLoss", run_cross_entropy, "ignore_index reduction=none|sum|mean", inputs_from(1)},
});

}  // namespace

const Operator guarded_softmax{.type = "Softmax", .run = run_guarded_softmax};

std::span<const Operator> softmax_operators() { return softmax_table; }

}  // namespace warmfuse::onnx
