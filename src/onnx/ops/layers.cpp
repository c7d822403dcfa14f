// Products, norms, dropout and random numbers.

#include <algorithm>
#include <array>

#include "onnx/operator.h"
#include "runtime/ops/common.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/random.h"

namespace warmfuse::onnx {
namespace {

Outputs run_gemm(const Call& c) {
  const double alpha = c.real("alpha", 1);
  const double beta = c.real("beta", 1);
  const auto factor = [&](std::size_t input, bool is_transposed) {
    const Tensor x = alpha == 1 ? c[input] : c.wide(input);
    return is_transposed ? x.transpose(-2, -1) : x;
  };
  const Tensor a = factor(0, c.flag("transA"));
  const Tensor added = beta == 0 ? Tensor() : c.optional(2);
  if (alpha == 1 && beta == 1 && c[1].dim() == 2 && (!added.defined() || added.dim() == 1))
    return linear(a, factor(1, !c.flag("transB")), added);
  const auto scaled = [&](const Tensor& x, double scale) { return scale == 1 ? x : (x * scale).to(c[0].dtype()); };
  const Tensor product = scaled(matmul(a, factor(1, c.flag("transB"))), alpha);
  return added.defined() ? product + scaled(added, beta) : product;
}

Outputs run_einsum(const Call& c) {
  Tensors operands;
  for (std::size_t i = 0; i < c.size(); ++i) operands.push_back(c[i]);
  return einsum(c.text("equation"), operands).to(c[0].dtype());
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
  const Shape shape = c.value(0).shape();
  require_rank("the input", shape, 1, max_rank);
  // A list has one channel. In a norm that is not spatial, each element of an example is one.
  const bool is_flat = shape.size() == 1 || (!c.flag("spatial", true) && c.value(1).dim() > 1);
  const Tensor x = is_flat ? c[0].reshape({shape[0], shape.product(1, shape.size())}) : c[0];
  const auto list = [&](std::size_t input) {
    return (is_flat ? c[input].flatten() : c[input]).to(ops::widened(x.dtype()));
  };
  // Before opset 14, asking for the running statistics meant training. The last two outputs are those that were used.
  const bool trains = c.run.training && c.flag("training_mode", c.node.opset < 14 && c.wants(1));
  const BatchNormOptions options{.weight = list(1), .bias = list(2), .training = trains, .eps = epsilon_of(c)};
  const Tensor normalized = trains ? batch_norm(x, {}, {}, options) : batch_norm(x, list(3), list(4), options);
  Values results{is_flat ? normalized.reshape(shape) : normalized, c.value(3), c.value(4), c.value(3), c.value(4)};
  if (!trains) return results;
  const GradMode guard = no_grad();
  const double kept = c.real("momentum", 0.9F);
  const Tensor wide = x.to(ops::widened(x.dtype()));
  const Dims axes = axes_from(1, x.dim()).with(0, 0);
  for (const std::size_t i : {0, 1}) {
    const Tensor given = c[3 + i];
    const Slot buffer = c.node.buffers.at(i);
    const Tensor old = buffer == no_slot ? given : c.run.slots[buffer].tensor();
    const Tensor seen = i == 0 ? mean(wide, axes) : var(wide, axes, 0);
    const Tensor moved = (old * kept) + (seen.reshape(old.shape()) * (1 - kept));
    if (buffer != no_slot) old.copy_(moved);
    results[1 + i] = moved.reshape(given.shape()).to(given.dtype());
    results[3 + i] = seen.reshape(given.shape()).to(given.dtype());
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
  const Tensor length = norm(c.wide(0), static_cast<double>(c.integer("p", 2)), c.integer("axis", -1), true);
  return (c.wide(0) / where(length == 0, 1, length)).to(c[0].dtype());
}

Outputs run_mean_variance_norm(const Call& c) {
  const Dims axes = Shape(c.integers("axes", {0, 2, 3}));
  const Tensor x = c.wide(0);
  return ((x - mean(x, axes, true)) / (warmfuse::std(x, axes, 0, true) + c.real("epsilon", 1e-9F))).to(c[0].dtype());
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

constexpr auto layer_table = std::to_array<Operator>({
    {"MatMul", [](const Call& c) -> Outputs { return matmul(c[0], c[1]); }},
    {"Einsum", run_einsum, "equation"},
    {"Gemm", run_gemm, "alpha beta transA transB"},
    {"LayerNormalization", run_layer_norm, "axis epsilon stash_type"},
    {"RMSNormalization", run_rms_norm, "axis epsilon stash_type"},
    {"BatchNormalization", run_batch_norm, "epsilon momentum training_mode spatial"},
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
});

}  // namespace

std::span<const Operator> layer_operators() { return layer_table; }

}  // namespace warmfuse::onnx
