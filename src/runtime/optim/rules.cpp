#include <algorithm>
#include <cmath>

#include "runtime/ops/common.h"
#include "runtime/optim/terms.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

using namespace ops;

namespace {

struct SgdValues {
  explicit SgdValues(std::span<const double> values)
      : momentum(values[0]),
        dampening(values[1]),
        weight_decay(values[2]),
        nesterov(values[3] != 0),
        maximize(values[4] != 0) {}

  double momentum;
  double dampening;
  double weight_decay;
  bool nesterov;
  bool maximize;
};

struct AdamValues {
  explicit AdamValues(std::span<const double> values)
      : beta1(values[0]),
        beta2(values[1]),
        eps(values[2]),
        weight_decay(values[3]),
        amsgrad(values[4] != 0),
        maximize(values[5] != 0) {}

  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool amsgrad;
  bool maximize;
};

struct RmsValues {
  explicit RmsValues(std::span<const double> values)
      : alpha(values[0]),
        eps(values[1]),
        weight_decay(values[2]),
        momentum(values[3]),
        centered(values[4] != 0),
        maximize(values[5] != 0) {}

  double alpha;
  double eps;
  double weight_decay;
  double momentum;
  bool centered;
  bool maximize;
};

struct MuonValues {
  explicit MuonValues(std::span<const double> values)
      : weight_decay(values[0]),
        momentum(values[1]),
        nesterov(values[2] != 0),
        coefficients(values.subspan(3, 3)),
        eps(values[6]),
        steps(values[7]),
        scaling(values[8]) {}

  double weight_decay;
  double momentum;
  bool nesterov;
  std::span<const double> coefficients;
  double eps;
  double steps;
  double scaling;
};

Hyperparameter momentum_of(double value) { return {.name = "momentum", .value = value, .buffer = "momentum_buffer"}; }

std::vector<std::string> adam_buffers(bool amsgrad) {
  if (amsgrad) return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  return {"exp_avg", "exp_avg_sq"};
}

template <class Options>
std::vector<Hyperparameter> adam_hyperparameters(const Options& options) {
  return {{.name = "beta1", .value = options.betas[0], .limit = 1},
          {.name = "beta2", .value = options.betas[1], .limit = 1},
          {.name = "eps", .value = options.eps},
          {.name = "weight_decay", .value = options.weight_decay},
          switch_of("amsgrad", options.amsgrad, true),
          switch_of("maximize", options.maximize)};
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
  const Value g = slope_of(op, grad, p, options.maximize, decoupled ? 0 : options.weight_decay);
  if (shrink) p = times(p, shrink);
  const Value m = update_average(op, moments[0], g, options.beta1);
  Value v = update_average(op, moments[1], g * g, options.beta2);
  if (options.amsgrad) {
    v = call(Op::Maximum, value_of(op, moments[2]), v);
    runtime::assign(op, moments[2], v);
  }
  const Value root = times(call(Op::Sqrt, v), root_scale);
  const Value denominator = root + scalar_like(root, options.eps);
  runtime::assign(op, parameter, cast(p - times(m, step_size) / denominator, parameter.dtype()));
}

/// Newton-Schulz steps, which keep the singular vectors of a matrix and bring its singular values near 1.
Value nearly_orthogonal(Value matrix, const MuonValues& options) {
  const auto rounded = [](Value x) { return cast(x, DType::BFloat16); };
  const bool is_tall = matrix.shape()[0] > matrix.shape()[1];
  const Value wide = widen(rounded(is_tall ? transpose(matrix) : matrix));
  const Value length = widen(rounded(call(Op::Sqrt, sum_all(wide * wide))));
  Value x = rounded(wide / broadcast(call(Op::Maximum, length, scalar_like(length, options.eps)), wide.shape()));
  for (int step = 0; step < static_cast<int>(options.steps); ++step) {
    const Value gram = rounded(wide_matmul(x, transpose(x)));
    const Value quartic = times(wide_matmul(gram, gram), options.coefficients[2]);
    const Value rest = wide_matmul(rounded(quartic + times(widen(gram), options.coefficients[1])), x);
    x = rounded(rest + times(widen(x), options.coefficients[0]));
  }
  return is_tall ? transpose(x) : x;
}

double muon_factor(MuonScaling scaling, double rows, double columns) {
  switch (scaling) {
    case MuonScaling::Original: return std::sqrt(std::max(1.0, rows / columns));
    case MuonScaling::MatchRmsAdamW: return 0.2 * std::sqrt(std::max(rows, columns));
    case MuonScaling::SpectralUnclamped: return std::sqrt(rows / columns);
  }
  internal_error("unknown scaling");
}

}  // namespace

SGD::SGD(const Tensors& parameters, const SGDOptions& options) : SGD() {
  add_param_group(at_least_one(name(), parameters), options);
}

void SGD::add_param_group(const Tensors& parameters, const SGDOptions& options) {
  add_group(parameters, options.lr,
            {momentum_of(options.momentum),
             {.name = "dampening", .value = options.dampening},
             {.name = "weight_decay", .value = options.weight_decay},
             {.name = "nesterov", .value = options.nesterov ? 1.0 : 0.0},
             switch_of("maximize", options.maximize)},
            {});
}

void SGD::check_combination(std::span<const double> hyperparameters, std::size_t /*buffers*/) const {
  const SgdValues options(hyperparameters);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail("SGD: nesterov needs momentum and no dampening, got {} and {}", options.momentum, options.dampening);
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
  Value g = slope_of(op, grad, p, options.maximize, options.weight_decay);
  if (options.momentum != 0) {
    const Value past = times(value_of(op, state.buffers[0]), options.momentum);
    const Value velocity = past + (share ? times(g, share) : g);
    runtime::assign(op, state.buffers[0], velocity);
    g = options.nesterov ? g + times(velocity, options.momentum) : velocity;
  }
  runtime::assign(op, state.parameter, cast(p - times(g, rate), state.parameter.dtype()));
}

Adam::Adam(const Tensors& parameters, const AdamOptions& options) : Adam() {
  add_param_group(at_least_one(name(), parameters), options);
}

void Adam::add_param_group(const Tensors& parameters, const AdamOptions& options) {
  std::vector<Hyperparameter> hyperparameters = adam_hyperparameters(options);
  hyperparameters.push_back(switch_of("decoupled_weight_decay", options.decoupled_weight_decay));
  add_group(parameters, options.lr, hyperparameters, adam_buffers(options.amsgrad));
}

void Adam::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                  std::span<const double> hyperparameters) const {
  adam_update(name(), state, grad, lr, AdamValues(hyperparameters), hyperparameters.back() != 0);
}

AdamW::AdamW(const Tensors& parameters, const AdamWOptions& options) : AdamW() {
  add_param_group(at_least_one(name(), parameters), options);
}

void AdamW::add_param_group(const Tensors& parameters, const AdamWOptions& options) {
  add_group(parameters, options.lr, adam_hyperparameters(options), adam_buffers(options.amsgrad));
}

void AdamW::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                   std::span<const double> hyperparameters) const {
  adam_update(name(), state, grad, lr, AdamValues(hyperparameters), true);
}

RMSprop::RMSprop(const Tensors& parameters, const RMSpropOptions& options) : RMSprop() {
  add_param_group(at_least_one(name(), parameters), options);
}

void RMSprop::add_param_group(const Tensors& parameters, const RMSpropOptions& options) {
  std::vector<std::string> buffers = {"square_avg"};
  if (options.centered) buffers.emplace_back("grad_avg");
  add_group(parameters, options.lr,
            {{.name = "alpha", .value = options.alpha},
             {.name = "eps", .value = options.eps},
             {.name = "weight_decay", .value = options.weight_decay},
             momentum_of(options.momentum),
             switch_of("centered", options.centered, true),
             switch_of("maximize", options.maximize)},
            buffers);
}

void RMSprop::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                     std::span<const double> hyperparameters) const {
  const RmsValues options(hyperparameters);
  const std::string_view op = name();
  const Value rate = cast(value_of(op, lr), widened(state.parameter.dtype()));
  count_step(op, state.step);

  const Value p = widen(value_of(op, state.parameter));
  const Value g = slope_of(op, grad, p, options.maximize, options.weight_decay);
  Value spread = update_average(op, state.buffers[0], g * g, options.alpha);
  if (options.centered) {
    const Value middle = update_average(op, state.buffers[1], g, options.alpha);
    spread = spread - middle * middle;
  }
  const Value root = call(Op::Sqrt, spread);
  Value change = g / (root + scalar_like(root, options.eps));
  if (options.momentum != 0) {
    change = times(value_of(op, state.buffers.back()), options.momentum) + change;
    runtime::assign(op, state.buffers.back(), change);
  }
  runtime::assign(op, state.parameter, cast(p - times(change, rate), state.parameter.dtype()));
}

Adagrad::Adagrad(const Tensors& parameters, const AdagradOptions& options) : Adagrad() {
  add_param_group(at_least_one(name(), parameters), options);
}

void Adagrad::add_param_group(const Tensors& parameters, const AdagradOptions& options) {
  add_group(parameters, options.lr,
            {{.name = "lr_decay", .value = options.lr_decay},
             {.name = "weight_decay", .value = options.weight_decay},
             {.name = "eps", .value = options.eps},
             switch_of("maximize", options.maximize),
             {.name = "initial_accumulator_value", .value = options.initial_accumulator_value}},
            {"sum"}, options.initial_accumulator_value);
}

void Adagrad::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                     std::span<const double> hyperparameters) const {
  const double lr_decay = hyperparameters[0];
  const double weight_decay = hyperparameters[1];
  const double eps = hyperparameters[2];
  const bool maximize = hyperparameters[3] != 0;
  const std::string_view op = name();
  const Value slowing = times(count_step(op, state.step) - 1.0, lr_decay) + 1.0;
  const Value rate = cast(value_of(op, lr) / slowing, widened(state.parameter.dtype()));

  const Value p = widen(value_of(op, state.parameter));
  const Value g = slope_of(op, grad, p, maximize, weight_decay);
  const Value squares = g * g;
  const Value total = value_of(op, state.buffers[0]) + squares;
  runtime::assign(op, state.buffers[0], total);
  const Value root = call(Op::Sqrt, total);
  const Value denominator = root + scalar_like(root, eps);
  runtime::assign(op, state.parameter, cast(p - times(g, rate) / denominator, state.parameter.dtype()));
}

Muon::Muon(const Tensors& parameters, const MuonOptions& options) : Muon() {
  add_param_group(at_least_one(name(), parameters), options);
}

void Muon::add_param_group(const Tensors& parameters, const MuonOptions& options) {
  for (const Tensor& parameter : parameters) {
    if (parameter.defined() && parameter.dim() != 2)
      fail("Muon: takes only matrices, and a parameter is {}; give that to another optimizer", parameter.shape());
  }
  add_group(parameters, options.lr,
            {{.name = "weight_decay", .value = options.weight_decay},
             {.name = "momentum", .value = options.momentum},
             {.name = "nesterov", .value = options.nesterov ? 1.0 : 0.0},
             {.name = "ns_a", .value = options.ns_coefficients[0], .least = -infinity},
             {.name = "ns_b", .value = options.ns_coefficients[1], .least = -infinity},
             {.name = "ns_c", .value = options.ns_coefficients[2], .least = -infinity},
             {.name = "eps", .value = options.eps},
             {.name = "ns_steps", .value = static_cast<double>(options.ns_steps), .limit = 100},
             {.name = "adjust_lr_fn", .value = static_cast<double>(options.adjust_lr_fn), .limit = 3}},
            {"momentum_buffer"});
}

void Muon::check_combination(std::span<const double> hyperparameters, std::size_t /*buffers*/) const {
  const MuonValues options(hyperparameters);
  if (std::trunc(options.steps) != options.steps || std::trunc(options.scaling) != options.scaling)
    fail("Muon: ns_steps {} and adjust_lr_fn {} must be whole numbers", options.steps, options.scaling);
}

void Muon::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                  std::span<const double> hyperparameters) const {
  const MuonValues options(hyperparameters);
  const std::string_view op = name();
  const DType dtype = widened(state.parameter.dtype());
  const double factor =
      muon_factor(static_cast<MuonScaling>(static_cast<int>(options.scaling)),
                  static_cast<double>(state.parameter.size(0)), static_cast<double>(state.parameter.size(1)));
  const Value rate = value_of(op, lr);
  const Value step_size = cast(times(rate, factor), dtype);
  const Value shrink = cast(1.0 - times(rate, options.weight_decay), dtype);
  count_step(op, state.step);

  const Value g = cast(value_of(op, grad), dtype);
  const Value average = update_average(op, state.buffers[0], g, options.momentum);
  const Value ahead = options.nesterov ? g + times(average - g, options.momentum) : average;
  const Value change = times(cast(nearly_orthogonal(ahead, options), dtype), step_size);
  const Value shrunk = times(widen(value_of(op, state.parameter)), shrink);
  runtime::assign(op, state.parameter, cast(shrunk - change, state.parameter.dtype()));
}

}  // namespace warmfuse::optim
