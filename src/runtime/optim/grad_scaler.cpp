#include "warmfuse/grad_scaler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <list>
#include <string_view>

#include "runtime/gradient/gradient.h"
#include "runtime/nn/state.h"
#include "runtime/ops/common.h"
#include "runtime/optim/gradients.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/ops/elementwise.h"

namespace warmfuse {

using namespace ops;

namespace {

constexpr std::string_view scaler_op = "GradScaler";

/// The values that an entry of the state dict may have.
struct ScalerLimit {
  std::string_view name;
  bool (*holds)(double);
  std::string_view wanted;

  double checked(double value) const {
    if (!holds(value)) fail("{}: {} is {}, and must be {}", scaler_op, name, value, wanted);
    return value;
  }
};

bool is_count(double value) { return value >= 0 && value <= 0x1p53 && value == std::floor(value); }

// A scale that has backed off for long enough is 0, so a saved one may be.
constexpr ScalerLimit saved_scale{"scale", [](double x) { return x >= 0 && x <= std::numeric_limits<float>::max(); },
                                  "a finite float32 that is not negative"};
constexpr ScalerLimit given_scale{"the scale",
                                  [](double x) { return saved_scale.holds(x) && static_cast<float>(x) > 0; },
                                  "a finite, positive float32"};
constexpr ScalerLimit growth_limit{"growth_factor", [](double x) { return x > 1 && x < infinity; },
                                   "finite and above 1"};
constexpr ScalerLimit backoff_limit{"backoff_factor", [](double x) { return x > 0 && x < 1; }, "between 0 and 1"};
constexpr ScalerLimit interval_limit{"growth_interval", [](double x) { return is_count(x) && x > 0; },
                                     "a whole number from 1 to 2^53"};
constexpr ScalerLimit tracker_limit{"_growth_tracker", is_count, "a whole number from 0 to 2^53"};
constexpr std::array saved_limits{saved_scale, growth_limit, backoff_limit, interval_limit, tracker_limit};

/// An op of its own, as the scaler may be on another device than the other operands.
Value scaler_value(const Tensor& tensor) {
  return record([&] { return value_of(scaler_op, tensor); });
}

}  // namespace

struct GradScaler::State {
  /// How far one optimizer has come since the last update. A replay runs no code on the host, but it guards and fills
  /// `grad()` slots. So the slot of one of these tensors holds a 0-d bool: whether the gradients were finite.
  struct Progress {
    std::weak_ptr<optim::Optimizer*> optimizer;
    runtime::TensorPtr unscaled = {};
    runtime::TensorPtr stepped = {};

    void clear() const {
      runtime::write_slot(unscaled, {});
      runtime::write_slot(stepped, {});
    }
  };

  bool enabled;
  runtime::Tracked growth_factor;
  runtime::Tracked backoff_factor;
  runtime::Tracked growth_interval;
  Tensor scale = {};
  /// The good steps since the scale last changed by itself.
  Tensor growth_tracker = {};
  std::list<Progress> optimizers = {};

  const Progress& progress_of(const std::shared_ptr<optim::Optimizer*>& optimizer) {
    const auto found =
        std::ranges::find(optimizers, optimizer, [](const Progress& each) { return each.optimizer.lock(); });
    if (found != optimizers.end()) return *found;
    Progress& added = optimizers.emplace_back(Progress{.optimizer = optimizer});
    runtime::make_holder(scale, added.unscaled);
    runtime::make_holder(scale, added.stepped);
    return added;
  }

  void begin_iteration() {
    optimizers.remove_if([](const Progress& each) { return each.optimizer.expired(); });
    for (const Progress& each : optimizers) each.clear();
  }
};

GradScaler::GradScaler(const GradScalerOptions& options)
    : state_(new State{.enabled = options.enabled,
                       .growth_factor = {"a scaler's growth_factor", growth_limit.checked(options.growth_factor)},
                       .backoff_factor = {"a scaler's backoff_factor", backoff_limit.checked(options.backoff_factor)},
                       .growth_interval = {"a scaler's growth_interval",
                                           interval_limit.checked(static_cast<double>(options.growth_interval))}}) {
  if (!options.enabled) return;
  state_->scale = runtime::make_state({}, DType::Float32, given_scale.checked(options.init_scale));
  state_->growth_tracker = runtime::make_state({}, DType::Int64, 0);
}

GradScaler::~GradScaler() = default;

Tensor GradScaler::scale(const Tensor& outputs) {
  if (!is_enabled()) return outputs;
  shape_of(scaler_op, outputs);  // For its check.
  if (state_->scale.device().is_cpu()) {
    runtime::convert_state(state_->scale, DType::Float32, outputs.device());
    runtime::convert_state(state_->growth_tracker, DType::Int64, outputs.device());
  }
  return record([&] { return outputs * state_->scale.to(outputs.device()); });
}

void GradScaler::unscale_(optim::Optimizer& optimizer) {
  if (!is_enabled()) return;
  const State::Progress& progress = state_->progress_of(optimizer.self_);
  if (runtime::read_slot(progress.stepped).defined())
    fail("{}: unscale_() is called after step(), and before update()", scaler_op);
  if (runtime::read_slot(progress.unscaled).defined())
    fail("{}: unscale_() has already been called on this optimizer since the last update()", scaler_op);
  Tensors parameters;
  for (std::size_t group = 0; group < optimizer.group_count(); ++group)
    std::ranges::move(optimizer.parameters(group), std::back_inserter(parameters));

  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  runtime::with_recording([&] {
    std::vector<optim::Gradient> gradients = optim::gradients_of(scaler_op, parameters);
    const auto is_half = [](const optim::Gradient& each) { return each.parameter.dtype() == DType::Float16; };
    if (std::ranges::any_of(gradients, is_half))
      fail("{}: cannot unscale float16 gradients, which would vanish; keep the parameters in float32", scaler_op);
    const Value inverse = cast(1.0 / cast(scaler_value(state_->scale), DType::Float64), DType::Float32);
    for (optim::Gradient& gradient : gradients) {
      const Value scaled = gradient.value;
      gradient.value = scaled * broadcast(cast(inverse, scaled.dtype()), scaled.shape());
      store(scaler_op, gradient, gradient.value);
    }
    const Value largest = joint_norm(parameters, gradients, infinity);
    runtime::write_slot(progress.unscaled, tensor_of(is_finite(largest), state_->scale.device()));
  });
}

void GradScaler::step(optim::Optimizer& optimizer) {
  step(optimizer, [&] { optimizer.step(); });
}

void GradScaler::step(optim::Optimizer& optimizer, const std::function<void()>& take_step) {
  if (!is_enabled()) return take_step();
  const State::Progress& progress = state_->progress_of(optimizer.self_);
  if (runtime::read_slot(progress.stepped).defined())
    fail("{}: step() has already been called on this optimizer since the last update()", scaler_op);
  if (!runtime::read_slot(progress.unscaled).defined()) unscale_(optimizer);
  const Tensor finite = runtime::read_slot(progress.unscaled);
  optimizer.proceeds_ = &finite;
  try {
    take_step();
  } catch (...) {
    optimizer.proceeds_ = nullptr;
    throw;
  }
  optimizer.proceeds_ = nullptr;
  runtime::write_slot(progress.stepped, finite);
  runtime::write_slot(progress.unscaled, {});
}

void GradScaler::update() {
  if (!is_enabled()) return;
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  runtime::with_recording([&] {
    Tensors flags;
    for (const State::Progress& each : state_->optimizers) {
      for (const runtime::TensorPtr& holder : {each.unscaled, each.stepped}) {
        if (const Tensor& flag = runtime::read_slot(holder); flag.defined()) flags.push_back(flag);
      }
    }
    if (flags.empty()) fail("{}: update() needs a step() or an unscale_() since the last one", scaler_op);
    // First, so that the next iteration can begin even if this one's flags were lost to a failure.
    state_->begin_iteration();
    Value finite = builder().constant(true, DType::Bool, {});
    for (const Tensor& flag : flags) finite = call(Op::And, finite, scaler_value(flag));

    const Value old = value_of(scaler_op, state_->scale);
    const auto times = [&](double factor) {
      const Value wide = cast(old, DType::Float64);
      return cast(wide * scalar_like(wide, factor), DType::Float32);
    };
    const Value past = value_of(scaler_op, state_->growth_tracker);
    const Value good = past + one_like(past);
    const Value waits = call(Op::Less, good, scalar_like(good, get_growth_interval()));
    const Value grown = times(get_growth_factor());
    const Value grows = call(Op::And, negation(waits), is_finite(grown));
    const Value shrunk = times(get_backoff_factor());
    runtime::assign(scaler_op, state_->scale, select(finite, select(grows, grown, old), shrunk));
    const Value counts = call(Op::And, finite, waits);
    runtime::assign(scaler_op, state_->growth_tracker, select(counts, good, zero_like(good)));
  });
}

void GradScaler::update(const Operand& new_scale) {
  if (!is_enabled()) return;
  if (new_scale.is_tensor()) {
    const Tensor& given = new_scale.tensor();
    if (shape_of(scaler_op, given).numel() != 1 || given.requires_grad())
      fail("{}: a new scale must have one element, and require no gradient", scaler_op);
    runtime::with_recording(
        [&] { runtime::assign(scaler_op, state_->scale, cast(reshape(scaler_value(given), {}), DType::Float32)); });
  } else {
    runtime::set_state(state_->scale, given_scale.checked(new_scale.scalar().real()));
  }
  state_->begin_iteration();
}

bool GradScaler::is_enabled() const { return state_->enabled; }
double GradScaler::get_scale() const { return is_enabled() ? state_->scale.item<double>() : 1; }
double GradScaler::get_growth_factor() const { return state_->growth_factor.get(); }
double GradScaler::get_backoff_factor() const { return state_->backoff_factor.get(); }
std::int64_t GradScaler::get_growth_interval() const { return std::llround(state_->growth_interval.get()); }
void GradScaler::set_growth_factor(double new_factor) { state_->growth_factor.set(growth_limit.checked(new_factor)); }
void GradScaler::set_backoff_factor(double new_factor) {
  state_->backoff_factor.set(backoff_limit.checked(new_factor));
}

void GradScaler::set_growth_interval(std::int64_t new_interval) {
  state_->growth_interval.set(interval_limit.checked(static_cast<double>(new_interval)));
}

GradScaler::StateDict GradScaler::state_dict() const {
  if (!is_enabled()) return {};
  return {{"scale", get_scale()},
          {"growth_factor", get_growth_factor()},
          {"backoff_factor", get_backoff_factor()},
          {"growth_interval", state_->growth_interval.get()},
          {"_growth_tracker", state_->growth_tracker.item<double>()}};
}

void GradScaler::check_state_dict(const StateDict& state) const {
  if (!is_enabled()) return;
  if (state.empty()) fail("{}: no scaler's state was saved, or that of one that was not enabled", scaler_op);
  for (const ScalerLimit& limit : saved_limits) {
    const auto found = state.find(std::string(limit.name));
    if (found == state.end()) fail("{}: the state lacks \"{}\"", scaler_op, limit.name);
    limit.checked(found->second);
  }
}

void GradScaler::load_state_dict(const StateDict& state) {
  if (!is_enabled()) return;
  check_state_dict(state);
  state_->growth_factor.set(state.at("growth_factor"));
  state_->backoff_factor.set(state.at("backoff_factor"));
  state_->growth_interval.set(state.at("growth_interval"));
  runtime::set_state(state_->scale, state.at("scale"));
  runtime::set_state(state_->growth_tracker, static_cast<std::int64_t>(state.at("_growth_tracker")));
}

}  // namespace warmfuse
