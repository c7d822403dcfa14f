// Products, norms, dropout and losses.

#include <algorithm>
#include <array>

#include "onnx/operator.h"
#include "runtime/ops/common.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/random.h"

namespace warmfuse::onnx {
namespace {

Outputs run_gemm(const Call& c) {
  const Tensor a = c.flag("transA") ? c[0].transpose(-2, -1) : c[0];
  const double alpha = c.real("alpha", 1);
  const double beta = c.real("beta", 1);
  const Tensor added = beta == 0 ? Tensor() : c.optional(2);
  if (alpha == 1 && beta == 1 && c[1].dim() == 2 && (!added.defined() || added.dim() == 1))
    return linear(a, c.flag("transB") ? c[1] : c[1].t(), added);
  const Tensor product = matmul(a, c.flag("transB") ? c[1].transpose(-2, -1) : c[1]);
  const auto scaled = [](const Tensor& x, double factor) { return factor == 1 ? x : (x * factor).to(x.dtype()); };
  return added.defined() ? scaled(product, alpha) + scaled(added, beta) : scaled(product, alpha);
}

Outputs run_einsum(const Call& c) {
  Tensors operands;
  for (std::size_t i = 0; i < c.size(); ++i) operands.push_back(c[i]);
  return einsum(c.text("equation"), operands).to(c[0].dtype());
}

/// Before opset 13, a row was all the axes from the given one on.
Tensor along_rows(const Call& c, Tensor (*function)(const Tensor&, std::int64_t)) {
  const Tensor x = c[0];
  if (c.node.opset >= 13) return function(x, c.axis(x.dim(), -1));
  const std::int64_t axis = c.axis(x.dim(), 1);
  return axis == x.dim() - 1 ? function(x, axis) : function(x.flatten(axis), axis).reshape(x.shape());
}

Tensor hardmax(const Tensor& x, std::int64_t axis) {
  const Tensor positions = arange(x.size(axis)).reshape(Shape::filled(x.dim(), 1).with(axis, x.size(axis)));
  return eq(positions, argmax(x, axis, true)).to(x.dtype());
}

Dims axes_from(std::int64_t first, int rank) {
  Dims axes;
  for (std::int64_t axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

double epsilon_of(const Call& c) { return c.real("epsilon", 1e-5F); }

/// The sizes from the node's axis on.
Shape normalized_sizes(const Call& c) {
  const Shape shape = c.value(0).shape();
  return Shape(std::span(shape.begin() + c.axis(shape.size(), -1), shape.end()));
}

Outputs run_layer_norm(const Call& c) {
  const Tensor x = c[0];
  const Shape sizes = normalized_sizes(c);
  Values results;
  if (c[1].shape() == sizes && (!c.has(2) || c[2].shape() == sizes)) {
    results.emplace_back(layer_norm(x, sizes, c[1], c.optional(2), epsilon_of(c)));
  } else {
    const Tensor scaled = layer_norm(x, sizes, {}, {}, epsilon_of(c)) * c[1];
    results.emplace_back(c.has(2) ? scaled + c[2] : scaled);
  }
  if (c.wants(1) || c.wants(2)) {
    const Tensor stashed = x.to(c.dtype("stash_type", DType::Float32));
    const Dims axes = axes_from(x.dim() - sizes.size(), x.dim());
    results.emplace_back(mean(stashed, axes, true));
    results.emplace_back(rsqrt(var(stashed, axes, 0, true) + epsilon_of(c)));
  }
  return results;
}

Outputs run_rms_norm(const Call& c) {
  const Shape sizes = normalized_sizes(c);
  if (c[1].shape() == sizes && c[1].dtype() == c[0].dtype()) return rms_norm(c[0], sizes, c[1], epsilon_of(c));
  return rms_norm(c[0], sizes, {}, epsilon_of(c)).to(c[1].dtype()) * c[1];
}

Outputs run_batch_norm(const Call& c) {
  const Tensor x = c[0];
  const auto as_input = [&](std::size_t input) { return c[input].to(ops::widened(x.dtype())); };
  // Before opset 14, asking for the running statistics meant training.
  const bool trains = c.run.training && c.flag("training_mode", c.node.opset < 14 && c.wants(1));
  const BatchNormOptions options{.weight = as_input(1), .bias = as_input(2), .training = trains, .eps = epsilon_of(c)};
  if (!c.flag("spatial", true)) fail("it is not spatial, which warmfuse lacks");
  if (!trains) return {batch_norm(x, as_input(3), as_input(4), options), c.value(3), c.value(4)};
  Values results{batch_norm(x, {}, {}, options)};
  const GradMode guard = no_grad();
  const double kept = c.real("momentum", 0.9F);
  const Dims axes = axes_from(1, x.dim()).with(0, 0);
  for (const std::size_t input : {3, 4}) {
    const Tensor old = c[input];
    const Tensor seen = input == 3 ? mean(x, axes) : var(x, axes, 0);
    const Tensor moved = ((old * kept) + (seen * (1 - kept))).to(old.dtype());
    if (c.run.is_buffer[c.node.inputs[input]]) old.copy_(moved);
    results.emplace_back(moved);
  }
  return results;
}

Outputs run_group_norm(const Call& c) {
  const std::int64_t groups = c.integer("num_groups");
  const Tensor x = c[0];
  if (c.node.opset >= 21) return group_norm(x, groups, c[1], c[2], epsilon_of(c));
  // There was a scale for each group.
  const std::int64_t each = x.size(1) / std::max<std::int64_t>(groups, 1);
  return group_norm(x, groups, repeat_interleave(c[1], each, 0), repeat_interleave(c[2], each, 0), epsilon_of(c));
}

Outputs run_lp_norm(const Call& c) {
  const Tensor length = norm(c[0], static_cast<double>(c.integer("p", 2)), c.integer("axis", -1), true);
  return c[0] / where(length == 0, 1, length);
}

Outputs run_mean_variance_norm(const Call& c) {
  const Dims axes = Shape(c.integers("axes", {0, 2, 3}));
  const Tensor centred = c[0] - mean(c[0], axes, true);
  return centred / (sqrt(mean(square(centred), axes, true)) + c.real("epsilon", 1e-9F));
}

Outputs run_dropout(const Call& c) {
  const bool drops = c.run.training && c.has(2) && c.value(2).item().integer() != 0;
  const double ratio = drops && c.has(1) ? c.value(1).item().real() : 0.5;
  if (!c.wants(1)) return drops ? Value(dropout(c[0], ratio)) : c.value(0);
  const Tensor factor = dropout(ones_like(c[0]), ratio, drops);
  return {drops ? Value(c[0] * factor) : c.value(0), factor.to(c.node.opset < 10 ? factor.dtype() : DType::Bool)};
}

Tensor random_of(const Call& c, bool is_normal) {
  const Shape shape = c.has(0) ? c.value(0).shape() : Shape(c.integers("shape"));
  const DType dtype = c.dtype("dtype", c.has(0) ? c.value(0).dtype() : DType::Float32);
  if (is_normal) return (randn(shape, dtype) * c.real("scale", 1)) + c.real("mean", 0);
  return (rand(shape, dtype) * (c.real("high", 1) - c.real("low", 0))) + c.real("low", 0);
}

Outputs run_uniform(const Call& c) { return random_of(c, false); }

Outputs run_normal(const Call& c) { return random_of(c, true); }

NllLossOptions loss_options(const Call& c) {
  const std::string_view reduction = c.text("reduction", "mean");
  return {.weight = c.optional(2),
          .ignore_index = c.integer("ignore_index", to_end),
          .reduction = reduction == "mean"  ? Reduction::Mean
                       : reduction == "sum" ? Reduction::Sum
                                            : Reduction::None};
}

Outputs run_cross_entropy(const Call& c) {
  const auto [weight, ignored, reduction] = loss_options(c);
  const Tensor loss = cross_entropy(c[0], c[1], {.weight = weight, .ignore_index = ignored, .reduction = reduction});
  return c.wants(1) ? Outputs{loss, log_softmax(c[0], 1)} : Outputs(loss);
}

Outputs run_guarded_softmax(const Call& c) {
  return along_rows(c, [](const Tensor& x, std::int64_t axis) {
    return ops::map_floating("softmax", ops::autocast_range(x),
                             [&](ir::Value rows) { return ops::softmax_along(rows, axis, true); });
  });
}

constexpr auto layer_table = std::to_array<Operator>({
    {"MatMul", [](const Call& c) -> Outputs { return matmul(c[0], c[1]); }},
    {"Einsum", run_einsum, "equation"},
    {"Gemm", run_gemm, "alpha beta transA transB"},
    {"Softmax", [](const Call& c) -> Outputs { return along_rows(c, softmax); }, "axis"},
    {"LogSoftmax", [](const Call& c) -> Outputs { return along_rows(c, log_softmax); }, "axis"},
    {"Hardmax", [](const Call& c) -> Outputs { return along_rows(c, hardmax); }, "axis"},
    {"LayerNormalization", run_layer_norm, "axis epsilon stash_type"},
    {"RMSNormalization", run_rms_norm, "axis epsilon stash_type"},
    {"BatchNormalization", run_batch_norm, "epsilon momentum training_mode spatial", inputs_from(3)},
    {"InstanceNormalization",
     [](const Call& c) -> Outputs { return group_norm(c[0], c[0].size(1), c[1], c[2], epsilon_of(c)); }, "epsilon"},
    {"GroupNormalization", run_group_norm, "epsilon num_groups stash_type"},
    {"LpNormalization", run_lp_norm, "axis p"},
    {"MeanVarianceNormalization", run_mean_variance_norm, "axes epsilon"},
    // ONNX does not say which numbers a seed gives. They come from `manual_seed`.
    {"Dropout", run_dropout, "ratio seed", inputs_from(1)},
    {"RandomUniform", run_uniform, "dtype high low seed shape"},
    {"RandomUniformLike", run_uniform, "dtype high low seed"},
    {"RandomNormal", run_normal, "dtype mean scale seed shape"},
    {"RandomNormalLike", run_normal, "dtype mean scale seed"},
    {"Bernoulli", [](const Call& c) -> Outputs { return bernoulli(c[0]).to(c.dtype("dtype", c[0].dtype())); },
     "dtype seed"},
    {"NegativeLogLikelihoodLoss", [](const Call& c) -> Outputs { return nll_loss(c[0], c[1], loss_options(c)); },
     "ignore_index reduction=none|sum|mean", inputs_from(1)},
    {"SoftmaxCrossEntropyLoss", run_cross_entropy, "ignore_index reduction=none|sum|mean", inputs_from(1)},
});

}  // namespace

const Operator guarded_softmax{.type = "Softmax", .run = run_guarded_softmax};

std::span<const Operator> layer_operators() { return layer_table; }

}  // namespace warmfuse::onnx
