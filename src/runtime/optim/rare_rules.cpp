#include <cmath>

#include "runtime/ops/common.h"
#include "runtime/optim/terms.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

using namespace ops;

namespace {

template <class Options>
std::vector<Hyperparameter> with_betas(const Options& options) {
  return {{.name = "beta1", .value = options.betas[0], .limit = 1},
          {.name = "beta2", .value = options.betas[1], .limit = 1},
          {.name = "eps", .value = options.eps},
          {.name = "weight_decay", .value = options.weight_decay},
          switch_of("maximize", options.maximize)};
}

struct BetaValues {
  explicit BetaValues(std::span<const double> values)
      : beta1(values[0]), beta2(values[1]), eps(values[2]), weight_decay(values[3]), maximize(values[4] != 0) {}

  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool maximize;
};

Value shifted_by(Value x, double term) { return x + scalar_like(x, term); }

}  // namespace

Adadelta::Adadelta(const Tensors& parameters, const AdadeltaOptions& options) : Adadelta() {
  add_param_group(at_least_one(name(), parameters), options);
}

void Adadelta::add_param_group(const Tensors& parameters, const AdadeltaOptions& options) {
  add_group(parameters, options.lr,
            {{.name = "rho", .value = options.rho, .limit = std::nextafter(1.0, 2.0)},
             {.name = "eps", .value = options.eps},
             {.name = "weight_decay", .value = options.weight_decay},
             switch_of("maximize", options.maximize)},
            {"square_avg", "acc_delta"});
}

void Adadelta::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                      std::span<const double> hyperparameters) const {
  const double rho = hyperparameters[0];
  const double eps = hyperparameters[1];
  const double weight_decay = hyperparameters[2];
  const bool maximize = hyperparameters[3] != 0;
  const std::string_view op = name();
  const Value rate = cast(value_of(op, lr), widened(state.parameter.dtype()));
  count_step(op, state.step);

  const Value p = widen(value_of(op, state.parameter));
  const Value g = slope_of(op, grad, p, maximize, weight_decay);
  const Value slopes = call(Op::Sqrt, shifted_by(update_average(op, state.buffers[0], g * g, rho), eps));
  const Value change = call(Op::Sqrt, shifted_by(value_of(op, state.buffers[1]), eps)) / slopes * g;
  update_average(op, state.buffers[1], change * change, rho);
  runtime::assign(op, state.parameter, cast(p - times(change, rate), state.parameter.dtype()));
}

Adamax::Adamax(const Tensors& parameters, const AdamaxOptions& options) : Adamax() {
  add_param_group(at_least_one(name(), parameters), options);
}

void Adamax::add_param_group(const Tensors& parameters, const AdamaxOptions& options) {
  add_group(parameters, options.lr, with_betas(options), {"exp_avg", "exp_inf"});
}

void Adamax::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                    std::span<const double> hyperparameters) const {
  const BetaValues options(hyperparameters);
  const std::string_view op = name();
  const Value correction = bias_correction(count_step(op, state.step), options.beta1);
  const Value step_size = cast(value_of(op, lr) / correction, widened(state.parameter.dtype()));

  const Value p = widen(value_of(op, state.parameter));
  const Value g = slope_of(op, grad, p, options.maximize, options.weight_decay);
  const Value m = update_average(op, state.buffers[0], g, options.beta1);
  const Value faded = times(value_of(op, state.buffers[1]), options.beta2);
  const Value greatest = call(Op::Maximum, faded, shifted_by(call(Op::Abs, g), options.eps));
  runtime::assign(op, state.buffers[1], greatest);
  runtime::assign(op, state.parameter, cast(p - times(m, step_size) / greatest, state.parameter.dtype()));
}

RAdam::RAdam(const Tensors& parameters, const RAdamOptions& options) : RAdam() {
  add_param_group(at_least_one(name(), parameters), options);
}

void RAdam::add_param_group(const Tensors& parameters, const RAdamOptions& options) {
  std::vector<Hyperparameter> hyperparameters = with_betas(options);
  hyperparameters.push_back(switch_of("decoupled_weight_decay", options.decoupled_weight_decay));
  add_group(parameters, options.lr, hyperparameters, {"exp_avg", "exp_avg_sq"});
}

void RAdam::update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                   std::span<const double> hyperparameters) const {
  const BetaValues options(hyperparameters);
  const bool decoupled = hyperparameters.back() != 0;
  const std::string_view op = name();
  const DType dtype = widened(state.parameter.dtype());
  const Value rate = value_of(op, lr);
  const Value count = count_step(op, state.step);
  const Value step_size = cast(rate / bias_correction(count, options.beta1), dtype);
  // How many steps a plain average would need to vary as little as the moving one: in the end, and by now.
  const double most = 2 / (1 - options.beta2) - 1;
  const Value correction = bias_correction(count, options.beta2);
  const Value length = shifted_by(times(count * (1.0 - correction) / correction, -2.0), most);
  const Value trust = times((length - 4.0) * (length - 2.0) / length, most / ((most - 4) * (most - 2)));
  const Value scale = cast(call(Op::Sqrt, trust * correction), dtype);
  const Value is_trusted = call(Op::Less, scalar_like(length, 5), length);
  const Value shrink = decoupled ? cast(1.0 - times(rate, options.weight_decay), dtype) : Value();

  Value p = widen(value_of(op, state.parameter));
  const Value g = slope_of(op, grad, p, options.maximize, decoupled ? 0 : options.weight_decay);
  if (shrink) p = times(p, shrink);
  const Value plain = times(update_average(op, state.buffers[0], g, options.beta1), step_size);
  const Value root = call(Op::Sqrt, update_average(op, state.buffers[1], g * g, options.beta2));
  const Value change =
      select(broadcast(is_trusted, p.shape()), times(plain, scale) / shifted_by(root, options.eps), plain);
  runtime::assign(op, state.parameter, cast(p - change, state.parameter.dtype()));
}

}  // namespace warmfuse::optim
