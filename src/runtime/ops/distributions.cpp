#include "warmfuse/distributions.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "runtime/ops/common.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/ops.h"
#include "warmfuse/random.h"

namespace warmfuse::distributions {

using namespace ops;

namespace {

const double half_log_two_pi = std::log(2 * std::numbers::pi) / 2;

Shape with_samples(Shape sample_shape, const Shape& batch_shape) {
  for (const std::int64_t size : batch_shape) sample_shape.push_back(size);
  return sample_shape;
}

const Tensor& given_of(std::string_view name, const Chances& chances) {
  if (chances.probs.defined() == chances.logits.defined()) fail("{}: give either probs or logits", name);
  const Tensor& given = chances.probs.defined() ? chances.probs : chances.logits;
  if (!is_floating(given.dtype())) fail("{}: needs a floating-point tensor, got {}", name, given.dtype());
  return given;
}

/// As in PyTorch, a probability counts as at least the dtype's `eps` from 0 and 1, so that its logarithm is finite.
Tensor off_the_ends(const Tensor& probs) {
  const double eps = finfo(probs.dtype()).eps;
  return clamp(probs, eps, 1 - eps);
}

Tensors normal_parameters(const Operand& loc, const Operand& scale, bool validates) {
  const Joint joint = join("Normal", {&loc, &scale});
  const Operand& either = loc.is_tensor() ? loc : scale;
  const DeviceScope beside(either.is_tensor() ? either.tensor().device() : default_device());
  const auto as_tensor = [&](const Operand& given) {
    return given.is_tensor() ? given.tensor() : full({}, given.scalar(), floating_or_default(joint.dtype));
  };
  return record([&] {
    const Tensors both = {as_tensor(loc), as_tensor(scale)};
    if (validates) {
      require("Normal: loc is NaN", all(both[0] == both[0]));
      require("Normal: scale is not positive", all(both[1] > 0));
    }
    return broadcast_tensors(both);
  });
}

Chances normalised(const Chances& chances, bool validates) {
  const Tensor& given = given_of("Categorical", chances);
  if (given.dim() == 0) fail("Categorical: needs a dimension of choices, got {}", given.shape());
  return record([&] {
    const Tensor result = chances.probs.defined() ? given / given.sum(-1, true) : given.log_softmax(-1);
    if (validates && chances.probs.defined())
      require("Categorical: probs are negative, NaN or all 0", all(result >= 0));
    if (validates && chances.logits.defined())
      require("Categorical: logits are NaN or have no finite maximum", all(result == result));
    return chances.probs.defined() ? Chances{.probs = result} : Chances{.logits = result};
  });
}

/// `terms`, but infinity where q is 0, and 0 where p is.
Tensor relative_terms(const Tensor& terms, const Tensor& p, const Tensor& q) {
  return where(p == 0, 0, where(q == 0, infinity, terms));
}

}  // namespace

Normal::Normal(const Operand& loc, const Operand& scale, bool validate_args)
    : parameters_(normal_parameters(loc, scale, validate_args)), validates_(validate_args) {}

Tensor Normal::variance() const { return scale().square(); }

Tensor Normal::entropy() const {
  return record([&] { return scale().log() + (0.5 + half_log_two_pi); });
}

Tensor Normal::sample(const Shape& sample_shape) const {
  const GradMode guard = no_grad();
  return rsample(sample_shape);
}

Tensor Normal::rsample(const Shape& sample_shape) const {
  const DeviceScope beside(loc().device());
  return record([&] {
    return loc() + randn(with_samples(sample_shape, batch_shape()), floating_or_default(loc().dtype())) * scale();
  });
}

Tensor Normal::log_prob(const Tensor& value) const {
  return record([&] {
    if (validates_) require("Normal: a value is NaN", all(value == value));
    const Tensor exponent = ((value - loc()) / scale()).square() * -0.5;
    return exponent - scale().log() - half_log_two_pi;
  });
}

Tensor Normal::cdf(const Tensor& value) const {
  return record([&] { return erfc((loc() - value) / scale() / std::numbers::sqrt2) * 0.5; });
}

Tensor Normal::icdf(const Tensor& probability) const {
  return record([&] { return loc() + scale() * erfinv(probability * 2 - 1) * std::numbers::sqrt2; });
}

Categorical::Categorical(const Chances& chances, bool validate_args) : chances_(normalised(chances, validate_args)) {}

Tensor Categorical::probs() const { return chances_.probs.defined() ? chances_.probs : chances_.logits.softmax(-1); }

Tensor Categorical::logits() const {
  return chances_.logits.defined() ? chances_.logits : record([&] { return off_the_ends(chances_.probs).log(); });
}

Shape Categorical::batch_shape() const { return given_of("Categorical", chances_).shape().erased(-1); }

Tensor Categorical::mode() const { return given_of("Categorical", chances_).argmax(-1); }

Tensor Categorical::entropy() const {
  return record([&] {
    const Tensor logarithms = logits();
    return -(logarithms.clamp_min(finfo(logarithms.dtype()).min) * probs()).sum(-1);
  });
}

Tensor Categorical::sample(const Shape& sample_shape) const {
  const GradMode guard = no_grad();
  const Shape shape = with_samples(sample_shape, batch_shape());
  check_shape("Categorical", shape);
  return record([&] {
    const Tensor chances = probs();
    const Tensor rows = chances.reshape({batch_shape().numel(), chances.size(-1)});
    return multinomial(rows, sample_shape.numel(), true).t().reshape(shape);
  });
}

Tensor Categorical::log_prob(const Tensor& value) const {
  return record([&] {
    const Tensor logarithms = logits();
    const Shape batch = broadcast_shapes("Categorical", shape_of("Categorical", value), batch_shape());
    const Tensor chosen = value.to(DType::Int64);
    if (is_floating(value.dtype())) require("Categorical: a value is not a whole number", all(chosen == value));
    const Tensor table = logarithms.expand(batch.inserted(batch.size(), logarithms.size(-1)));
    return table.gather(-1, chosen.expand(batch).unsqueeze(-1)).squeeze(-1);
  });
}

Bernoulli::Bernoulli(Chances chances, bool validate_args) : chances_(std::move(chances)), validates_(validate_args) {
  const Tensor& given = given_of("Bernoulli", chances_);
  if (!validates_) return;
  runtime::with_recording([&] {
    if (chances_.logits.defined()) return require("Bernoulli: a logit is NaN", all(given == given));
    require("Bernoulli: a probability is not between 0 and 1", all((given >= 0) & (given <= 1)));
  });
}

Tensor Bernoulli::probs() const { return chances_.probs.defined() ? chances_.probs : chances_.logits.sigmoid(); }

Tensor Bernoulli::logits() const {
  return chances_.logits.defined() ? chances_.logits : record([&] { return logit(off_the_ends(chances_.probs)); });
}

Shape Bernoulli::batch_shape() const { return given_of("Bernoulli", chances_).shape(); }

Tensor Bernoulli::mode() const {
  return record([&] {
    const Tensor p = probs();
    return (p > 0.5).to(p.dtype()).masked_fill(p == 0.5, std::nan(""));
  });
}

Tensor Bernoulli::variance() const {
  return record([&] {
    const Tensor p = probs();
    return p * (1 - p);
  });
}

Tensor Bernoulli::entropy() const {
  return record([&] {
    const Tensor scores = logits();
    return binary_cross_entropy_with_logits(scores, probs(), {.reduction = Reduction::None});
  });
}

Tensor Bernoulli::sample(const Shape& sample_shape) const {
  const GradMode guard = no_grad();
  return record([&] { return bernoulli(probs().expand(with_samples(sample_shape, batch_shape()))); });
}

Tensor Bernoulli::log_prob(const Tensor& value) const {
  return record([&] {
    if (validates_) require("Bernoulli: a value is neither 0 nor 1", all((value == 0) | (value == 1)));
    const Tensors both = broadcast_tensors({logits(), value});
    return -binary_cross_entropy_with_logits(both[0], both[1].to(both[0].dtype()), {.reduction = Reduction::None});
  });
}

Tensor kl_divergence(const Normal& p, const Normal& q) {
  return record([&] {
    const Tensor ratio = (p.scale() / q.scale()).square();
    const Tensor distance = ((p.loc() - q.loc()) / q.scale()).square();
    return (ratio + distance - 1 - ratio.log()) * 0.5;
  });
}

Tensor kl_divergence(const Categorical& p, const Categorical& q) {
  return record([&] {
    const Tensor own = p.probs();
    const Tensor other = q.probs();
    // Logits of minus infinity would make the gradient NaN, though their terms are replaced.
    const Tensor gaps = where((own == 0) | (other == 0), 0, p.logits() - q.logits());
    return relative_terms(own * gaps, own, other).sum(-1);
  });
}

Tensor kl_divergence(const Bernoulli& p, const Bernoulli& q) {
  return record([&] {
    const Tensors chances = {p.probs(), q.probs()};
    const Tensors scores = {p.logits(), q.logits()};
    const Tensor of_one = chances[0] * (logsigmoid(scores[0]) - logsigmoid(scores[1]));
    const Tensor of_zero = (1 - chances[0]) * (logsigmoid(-scores[0]) - logsigmoid(-scores[1]));
    return relative_terms(of_one, chances[0], chances[1]) + relative_terms(of_zero, 1 - chances[0], 1 - chances[1]);
  });
}

}  // namespace warmfuse::distributions
