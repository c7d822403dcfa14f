#include <cmath>

#include "runtime/ops/common.h"
#include "warmfuse/optim.h"

// Each rule records all of a parameter's 0-d arithmetic, in float64, before its full-size arithmetic, so that the
// latter is one unbroken kernel.
namespace warmfuse::optim {

using namespace ops;

namespace {

struct SgdValues {
  explicit SgdValues(std::span<const double> values)
      : momentum(values[0]), dampening(values[1]), weight_decay(values[2]), nesterov(values[3] != 0) {}

  double momentum;
  double dampening;
  double weight_decay;
  bool nesterov;
};

struct AdamValues {
  explicit AdamValues(std::span<const double> values)
      : beta1(values[0]), beta2(values[1]), eps(values[2]), weight_decay(values[3]) {}

  double beta1;
  double beta2;
  double eps;
  double weight_decay;
};

template <class Options>
std::vector<Hyperparameter> adam_hyperparameters(const Options& options) {
  return {{.name = "beta1", .value = options.betas[0], .limit = 1},
          {.name = "beta2", .value = options.betas[1], .limit = 1},
          {.name = "eps", .value = options.eps},
          {.name = "weight_decay", .value = options.weight_decay}};
}

Value times(Value x, double factor) { return x * scalar_like(x, factor); }

/// `x` times a 0-d value of its dtype.
Value times(Value x, Value factor) { return x * broadcast(factor, x.shape()); }

/// Adds 1 to `step`, and returns the new count.
Value count_step(std::string_view op, const Tensor& step) {
  const Value count = value_of(op, step) + 1.0;
  runtime::assign(op, step, count);
  return count;
}

/// 1 - beta^count.
Value bias_correction(Value count, double beta) { return -call(Op::Expm1, times(count, std::log(beta))); }

/// Stores beta * buffer + (1 - beta) * x in `buffer`, and returns it.
Value update_average(std::string_view op, const Tensor& buffer, Value x, double beta) {
  const Value past = times(value_of(op, buffer), beta);
  const Value average = past + times(x, 1 - beta);
  runtime::assign(op, buffer, average);
  return average;
}

void adam_update(std::string_view op, const ParameterState& state, const Tensor& grad, const Tensor& lr,
                 const AdamValues& options, bool decoupled) {
  const auto& [parameter, step, moments] = state;
  const DType dtype = widened(parameter.dtype());
  const bool decays = options.weight_decay != 0;
  const Value rate = value_of(op, lr);
  const Value count = count_step(op, step);
  const Value step_size = cast(rate / bias_correction(count, options.beta1), dtype);
  const Value root_scale = cast(1.0 / call(Op::Sqrt, bias_correction(count, options.beta2)), dtype);
  const Value shrink = decays && decoupled ? cast(1.0 - times(rate, options.weight_decay), dtype) : Value();

  Value p = widen(value_of(op, parameter));
  Value g = cast(value_of(op, grad), dtype);
  if (shrink) p = times(p, shrink);
  if (decays && !decoupled) g = g + times(p, options.weight_decay);
  const Value m = update_average(op, moments[0], g, options.beta1);
  const Value v = update_average(op, moments[1], g * g, options.beta2);
  const Value root = times(call(Op::Sqrt, v), root_scale);
  const Value denominator = root + scalar_like(root, options.eps);
  runtime::assign(op, parameter, cast(p - times(m, step_size) / denominator, parameter.dtype()));
}

}  // namespace

SGD::SGD(const Tensors& parameters, const SGDOptions& options) : Optimizer("SGD") {
  add_param_group(parameters, options);
}

void SGD::add_param_group(const Tensors& parameters, const SGDOptions& options) {
  add_group(parameters, options.lr,
            {{.name = "momentum", .value = options.momentum},
             {.name = "dampening", .value = options.dampening},
             {.name = "weight_decay", .value = options.weight_decay},
             {.name = "nesterov", .value = options.nesterov ? 1.0 : 0.0}},
            options.momentum == 0 ? std::vector<std::string>() : std::vector<std::string>{"momentum_buffer"});
}

void SGD::check_combination(std::span<const double> hyperparameters, std::size_t buffers) const {
  const SgdValues options(hyperparameters);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail("SGD: nesterov needs momentum and no dampening, got {} and {}", options.momentum, options.dampening);
  }
  if (options.momentum != 0 && buffers == 0) {
    fail("SGD: cannot give momentum {} to a group that started without any", options.momentum);
  }
}

void SGD::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                 std::span<const double> hyperparameters) const {
  const SgdValues options(hyperparameters);
  const std::string_view op = name();
  const DType dtype = widened(state.parameter.dtype());
  const Value rate = cast(value_of(op, lr), dtype);
  const Value count = count_step(op, state.step);
  Value share;
  if (options.momentum != 0 && options.dampening != 0) {
    // The first gradient enters the buffer undampened.
    const Value dampened = scalar_like(count, 1 - options.dampening);
    share = cast(select(is_equal(count, 1), one_like(count), dampened), dtype);
  }

  const Value p = widen(value_of(op, state.parameter));
  Value g = cast(value_of(op, grad), dtype);
  if (options.weight_decay != 0) g = g + times(p, options.weight_decay);
  if (options.momentum != 0) {
    const Value past = times(value_of(op, state.buffers[0]), options.momentum);
    const Value velocity = past + (share ? times(g, share) : g);
    runtime::assign(op, state.buffers[0], velocity);
    g = options.nesterov ? g + times(velocity, options.momentum) : velocity;
  }
  runtime::assign(op, state.parameter, cast(p - times(g, rate), state.parameter.dtype()));
}

Adam::Adam(const Tensors& parameters, const AdamOptions& options) : Optimizer("Adam") {
  add_param_group(parameters, options);
}

void Adam::add_param_group(const Tensors& parameters, const AdamOptions& options) {
  add_group(parameters, options.lr, adam_hyperparameters(options), {"exp_avg", "exp_avg_sq"});
}

void Adam::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                  std::span<const double> hyperparameters) const {
  adam_update(name(), state, grad, lr, AdamValues(hyperparameters), false);
}

AdamW::AdamW(const Tensors& parameters, const AdamWOptions& options) : Optimizer("AdamW") {
  add_param_group(parameters, options);
}

void AdamW::add_param_group(const Tensors& parameters, const AdamWOptions& options) {
  add_group(parameters, options.lr, adam_hyperparameters(options), {"exp_avg", "exp_avg_sq"});
}

void AdamW::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                   std::span<const double> hyperparameters) const {
  adam_update(name(), state, grad, lr, AdamValues(hyperparameters), true);
}

}  // namespace warmfuse::optim
