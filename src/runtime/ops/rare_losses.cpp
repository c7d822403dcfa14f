#include <cmath>
#include <numbers>

#include "runtime/ops/common.h"
#include "runtime/ops/loss.h"
#include "warmfuse/autocast.h"
#include "warmfuse/ops/creation.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/indexing.h"
#include "warmfuse/ops/losses.h"
#include "warmfuse/ops/reduction.h"
#include "warmfuse/ops/vectors.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Reduces what `losses_of` makes of the tensors, which it gets in one dtype of at least 32 bits.
template <class Losses, class... Others>
Tensor wide_loss(std::string_view op, Reduction reduction, const Losses& losses_of, const Tensor& first,
                 const Others&... others) {
  shape_of(op, first);  // For its check.
  (shape_of(op, others), ...);
  DType dtype = first.dtype();
  ((dtype = promote_types(dtype, result_type(first, others))), ...);
  if (!is_floating(dtype)) fail("{}: needs floating-point tensors, got {}", op, dtype);
  const DeviceScope beside(first.device());
  return record([&] {
    const Tensor losses = losses_of(first.to(widened(dtype)), others.to(widened(dtype))...);
    const DType result = is_autocast_enabled() ? widened(dtype) : dtype;
    return compute([&] { return cast(reduce_losses(value_of(op, losses), reduction), result); });
  });
}

void check_broadcast(std::string_view op, const Tensor& a, const Tensor& b) {
  broadcast_shapes(op, shape_of(op, a), shape_of(op, b));
}

void check_one_rank(std::string_view op, const Tensor& a, const Tensor& b, const Tensor& c) {
  broadcast_shapes(op, broadcast_shapes(op, shape_of(op, a), shape_of(op, b)), shape_of(op, c));
  if (a.dim() != b.dim() || a.dim() != c.dim())
    fail("{}: {}, {} and {} must have one number of dimensions", op, a.shape(), b.shape(), c.shape());
}

/// The shape of scores of [N, C], [C] or [] as a matrix.
Shape score_matrix(std::string_view op, const Tensor& input) {
  const Shape shape = shape_of(op, input);
  if (shape.size() > 2 || (!shape.empty() && shape.back() == 0))
    fail("{}: the input is {}, and must be [N, C] or [C]", op, shape);
  return {shape.size() == 2 ? shape[0] : 1, shape.empty() ? 1 : shape.back()};
}

Tensor class_indices(std::string_view op, const Tensor& target, const Shape& shape) {
  return compute([&] { return reshape(cast(index_value(op, target), DType::Int64), shape); });
}

}  // namespace

Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const Tensor& weight, Reduction reduction) {
  constexpr std::string_view op = "binary_cross_entropy";
  if (shape_of(op, target) != shape_of(op, input))
    fail("{}: the target is {}, but the input is {}", op, target.shape(), input.shape());
  if (weight.defined() && !broadcasts_to(weight.shape(), input.shape()))
    fail("{}: the weight {} does not broadcast to {}", op, weight.shape(), input.shape());
  const auto losses = [&](const Tensor& x, const Tensor& t) {
    require("binary_cross_entropy: inputs and targets must lie in [0, 1]", (x >= 0) & (x <= 1) & (t >= 0) & (t <= 1));
    // Next to 0 and 1 the slope is not that of the limited logarithms, which is 0, but PyTorch's steepest.
    constexpr double least = 1e-12;
    const Tensor fixed = x.detach();
    const Tensor is_inner = fixed * (1 - fixed) >= least;
    const Tensor inner = where(is_inner, x, 0.5);
    const Tensor log_yes = where(is_inner, log(inner), clamp_min(log(fixed), -100));
    const Tensor log_no = where(is_inner, log1p(-inner), clamp_min(log1p(-fixed), -100));
    const Tensor slope = where(is_inner, 0, (x - fixed) * ((fixed - t.detach()) / least));
    const Tensor plain = (t - 1) * log_no - t * log_yes + slope;
    return weight.defined() ? plain * weight : plain;
  };
  return wide_loss(op, reduction, losses, input, target);
}

Tensor kl_div(const Tensor& input, const Tensor& target, KlReduction reduction, bool log_target) {
  check_broadcast("kl_div", input, target);
  const auto losses = [&](const Tensor& x, const Tensor& t) {
    const Tensor terms = log_target ? exp(t) * (t - x) : t * log(where(t == 0, 1, t)) - t * x;
    return reduction == KlReduction::BatchMean && x.dim() > 0 ? sum(terms) / x.size(0) : terms;
  };
  const Reduction whole = reduction == KlReduction::Mean ? Reduction::Mean : Reduction::Sum;
  return wide_loss("kl_div", reduction == KlReduction::None ? Reduction::None : whole, losses, input, target);
}

Tensor poisson_nll_loss(const Tensor& input, const Tensor& target, const PoissonNllOptions& options) {
  check_broadcast("poisson_nll_loss", input, target);
  const auto losses = [&](const Tensor& x, const Tensor& t) {
    const Tensor plain = options.log_input ? exp(x) - t * x : x - t * log(x + options.eps);
    if (!options.full) return Tensor(plain);
    const Tensor count = where(t <= 1, 1, t);
    return plain + where(t <= 1, 0, count * log(count) - count + 0.5 * log(2 * std::numbers::pi * count));
  };
  return wide_loss("poisson_nll_loss", options.reduction, losses, input, target);
}

Tensor gaussian_nll_loss(const Tensor& input, const Tensor& target, const Operand& variance,
                         const GaussianNllOptions& options) {
  constexpr std::string_view op = "gaussian_nll_loss";
  check_broadcast(op, input, target);
  const Shape shape = input.shape();
  const Shape given = variance.is_tensor() ? shape_of(op, variance.tensor()) : shape;
  const bool lacks_last = !shape.empty() && given == shape.erased(shape.size() - 1);
  if (!lacks_last && (given.size() != shape.size() || !broadcasts_to(given, shape)))
    fail("{}: a variance of {} does not fit an input of {}", op, given, shape);
  const auto losses = [&](const Tensor& x, const Tensor& t, const Tensor& v) {
    require("gaussian_nll_loss: a variance is negative", ~(v < 0));
    const Tensor aligned = lacks_last ? v.unsqueeze(-1) : v;
    const Tensor fixed = aligned.detach();  // As in PyTorch, the gradient does not see the limit.
    const Tensor spread = where(fixed < options.eps, aligned - fixed + options.eps, aligned);
    const Tensor plain = 0.5 * (log(spread) + square(x - t) / spread);
    return options.full ? plain + 0.5 * std::log(2 * std::numbers::pi) : plain;
  };
  return record([&] {
    const Tensor variances = variance.is_tensor() ? variance.tensor() : full_like(input, variance.scalar());
    return wide_loss(op, options.reduction, losses, input, target, variances);
  });
}

Tensor soft_margin_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  check_broadcast("soft_margin_loss", input, target);
  const auto losses = [](const Tensor& x, const Tensor& t) { return -logsigmoid(t * x); };
  return wide_loss("soft_margin_loss", reduction, losses, input, target);
}

Tensor hinge_embedding_loss(const Tensor& input, const Tensor& target, double margin, Reduction reduction) {
  check_broadcast("hinge_embedding_loss", input, target);
  const auto losses = [&](const Tensor& x) {
    return where(target != 1, clamp_min(margin - x, 0), 0) + where(target != -1, x, 0);
  };
  return wide_loss("hinge_embedding_loss", reduction, losses, input);
}

Tensor margin_ranking_loss(const Tensor& a, const Tensor& b, const Tensor& target, double margin, Reduction reduction) {
  check_one_rank("margin_ranking_loss", a, b, target);
  const auto losses = [&](const Tensor& x, const Tensor& y, const Tensor& t) {
    return clamp_min(margin - t * (x - y), 0);
  };
  return wide_loss("margin_ranking_loss", reduction, losses, a, b, target);
}

Tensor cosine_embedding_loss(const Tensor& a, const Tensor& b, const Tensor& target, double margin,
                             Reduction reduction) {
  constexpr std::string_view op = "cosine_embedding_loss";
  check_broadcast(op, a, b);
  if (shape_of(op, target).size() > 1 || a.dim() != target.dim() + 1 || b.dim() != a.dim()) {
    fail("{}: {}, {} and {} are not [N, D], [N, D] and [N], or [D], [D] and []", op, a.shape(), b.shape(),
         target.shape());
  }
  const auto losses = [&](const Tensor& x, const Tensor& y) {
    const auto squared_length = [](const Tensor& v) { return sum(square(v), -1) + 1e-12; };
    const Tensor cosine = sum(x * y, -1) / sqrt(squared_length(x) * squared_length(y));
    return where(target == 1, 1 - cosine, 0) + where(target == -1, clamp_min(cosine - margin, 0), 0);
  };
  return wide_loss(op, reduction, losses, a, b);
}

Tensor multi_margin_loss(const Tensor& input, const Tensor& target, const MultiMarginOptions& options) {
  constexpr std::string_view op = "multi_margin_loss";
  const Shape matrix = score_matrix(op, input);
  if (options.p != 1 && options.p != 2) fail("{}: p is {}, and must be 1 or 2", op, options.p);
  if (shape_of(op, target).size() > 1 || target.numel() != matrix[0])
    fail("{}: the target is {}, and must have a class for each row of {}", op, target.shape(), input.shape());
  if (options.weight.defined() && (options.weight.dim() > 1 || options.weight.numel() != matrix[1]))
    fail("{}: the weight is {}, but there are {} classes", op, options.weight.shape(), matrix[1]);
  const auto losses = [&](const Tensor& x) {
    const Tensor scores = x.reshape(matrix);
    const Tensor classes = class_indices(op, target, {matrix[0], 1});
    const Tensor lacks = relu(options.margin - gather(scores, 1, classes) + scores);
    const Tensor means = mean(where(arange(matrix[1]) == classes, 0, options.p == 2 ? square(lacks) : lacks), 1);
    if (!options.weight.defined()) return means.reshape(target.shape());
    return (means * index_select(options.weight.reshape({-1}), 0, classes.squeeze(1))).reshape(target.shape());
  };
  return wide_loss(op, options.reduction, losses, input);
}

Tensor multilabel_margin_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  constexpr std::string_view op = "multilabel_margin_loss";
  const Shape matrix = score_matrix(op, input);
  if (score_matrix(op, target) != matrix)
    fail("{}: the target is {}, but the input is {}", op, target.shape(), input.shape());
  const auto losses = [&](const Tensor& x) {
    const Tensor scores = x.reshape(matrix);
    const Tensor given = class_indices(op, target, matrix);
    const Tensor is_listed = cumsum(given == -1, 1) == 0;
    const Tensor classes = where(is_listed, given, 0);
    const Tensor is_other = scatter_add(zeros_like(classes), 1, classes, is_listed.to(DType::Int64)) == 0;
    const Tensor lacks = relu(1 - gather(scores, 1, classes).unsqueeze(2) + scores.unsqueeze(1));
    const Tensor means = sum(where(is_listed.unsqueeze(2) & is_other.unsqueeze(1), lacks, 0), {1, 2}) / matrix[1];
    return x.dim() == 2 ? means : means.squeeze(0);
  };
  return wide_loss(op, reduction, losses, input);
}

Tensor multilabel_soft_margin_loss(const Tensor& input, const Tensor& target, const Tensor& weight,
                                   Reduction reduction) {
  check_broadcast("multilabel_soft_margin_loss", input, target);
  const auto losses = [&](const Tensor& x, const Tensor& t) {
    const Tensor plain = (t - 1) * logsigmoid(-x) - t * logsigmoid(x);
    return mean(weight.defined() ? plain * weight : plain, -1);
  };
  return wide_loss("multilabel_soft_margin_loss", reduction, losses, input, target);
}

Tensor triplet_margin_loss(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                           const TripletMarginOptions& options) {
  constexpr std::string_view op = "triplet_margin_loss";
  check_one_rank(op, anchor, positive, negative);
  if (!(options.margin > 0)) fail("{}: the margin {} must be positive", op, options.margin);
  const auto losses = [&](const Tensor& x, const Tensor& like, const Tensor& unlike) {
    const auto distance = [&](const Tensor& a, const Tensor& b) {
      return pairwise_distance(a, b, options.p, options.eps);
    };
    const Tensor far = distance(x, unlike);
    const Tensor lead = options.swap ? minimum(far, distance(like, unlike)) : far;
    return clamp_min(options.margin + distance(x, like) - lead, 0);
  };
  return wide_loss(op, options.reduction, losses, anchor, positive, negative);
}

}  // namespace warmfuse
