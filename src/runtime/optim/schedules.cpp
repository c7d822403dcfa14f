#include "runtime/optim/schedules.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "support/error.h"

namespace warmfuse::optim::lr_scheduler {
namespace {

void check_positive(std::string_view scheduler, std::string_view option, double value) {
  if (!(value > 0)) fail("{}: {} is {}, and must be positive", scheduler, option, value);
}

void check_share(std::string_view scheduler, std::string_view option, double value) {
  if (!(value >= 0 && value <= 1)) fail("{}: {} is {}, and must lie in [0, 1]", scheduler, option, value);
}

/// From 1 at 0 to 0 at 1.
double cosine_fall(double share) { return (1 + std::cos(std::numbers::pi * share)) / 2; }

/// How much of `total` epochs has passed. Of none, all has after the first.
double share_done(double epoch, double total) { return epoch <= 0 ? 0 : epoch >= total ? 1 : epoch / total; }

}  // namespace

double Schedule::next(double epoch, double lr, double base_lr) const {
  if (!is_relative) return at(epoch, base_lr);
  const double before = epoch > 0 ? factor(epoch - 1) : 1;
  const double now = factor(epoch);
  if (now == before) return lr;
  return before == 0 ? lr + (base_lr - floor) * now : floor + (lr - floor) * (now / before);
}

Schedule step_schedule(double step_size, double gamma) {
  check_positive("StepLR", "step_size", step_size);
  return {.factor = [=](double epoch) { return std::pow(gamma, std::floor(epoch / step_size)); }};
}

Schedule multi_step_schedule(std::vector<double> milestones, double gamma) {
  return {.factor = [milestones = std::move(milestones), gamma](double epoch) {
    return std::pow(gamma, std::ranges::count_if(milestones, [&](double each) { return each <= epoch; }));
  }};
}

Schedule exponential_schedule(double gamma) {
  return {.factor = [=](double epoch) { return std::pow(gamma, epoch); }};
}

Schedule constant_schedule(double factor, double total_iters) {
  check_share("ConstantLR", "factor", factor);
  return {.factor = [=](double epoch) { return epoch < total_iters || total_iters == 0 ? factor : 1; }};
}

Schedule linear_schedule(double start_factor, double end_factor, double total_iters) {
  check_positive("LinearLR", "start_factor", start_factor);
  check_share("LinearLR", "start_factor", start_factor);
  check_share("LinearLR", "end_factor", end_factor);
  return {.factor = [=](double epoch) { return std::lerp(start_factor, end_factor, share_done(epoch, total_iters)); }};
}

Schedule polynomial_schedule(double total_iters, double power) {
  return {.factor = [=](double epoch) { return std::pow(1 - share_done(epoch, total_iters), power); }};
}

Schedule cosine_schedule(double t_max, double eta_min) {
  check_positive("CosineAnnealingLR", "T_max", t_max);
  return {.factor = [=](double epoch) { return cosine_fall(epoch / t_max); }, .floor = eta_min};
}

Schedule warm_restarts_schedule(std::int64_t t_0, std::int64_t t_mult, double eta_min) {
  check_positive("CosineAnnealingWarmRestarts", "T_0", static_cast<double>(t_0));
  check_positive("CosineAnnealingWarmRestarts", "T_mult", static_cast<double>(t_mult));
  const auto factor = [=](double epoch) {
    auto length = static_cast<double>(t_0);
    while (t_mult > 1 && epoch >= length) {
      epoch -= length;
      length *= static_cast<double>(t_mult);
    }
    return cosine_fall(std::fmod(epoch, length) / length);
  };
  return {.factor = factor, .floor = eta_min, .is_relative = false};
}

double one_cycle_value(double epoch, std::int64_t total_steps, const OneCycleOptions& options,
                       const CyclePoints& points) {
  const auto total = static_cast<double>(total_steps);
  check_positive("OneCycleLR", "total_steps", total);
  check_share("OneCycleLR", "pct_start", options.pct_start);
  if (epoch > total) fail("OneCycleLR: cannot take step {} of {}", epoch, total_steps);
  const auto between = [&](double first, double last, double from, double to) {
    const double share = last == first ? 1 : (epoch - first) / (last - first);
    return options.anneal_strategy == AnnealStrategy::Cos ? to + (from - to) * cosine_fall(share)
                                                          : from + (to - from) * share;
  };
  const double top = options.pct_start * total - 1;
  if (epoch <= top) return between(0, top, points.start, points.peak);
  if (!options.three_phase) return between(top, total - 1, points.peak, points.end);
  return epoch <= 2 * top ? between(top, 2 * top, points.peak, points.start)
                          : between(2 * top, total - 1, points.start, points.end);
}

CyclePlace cycle_place(double epoch, const CyclicOptions& options) {
  const double up = options.step_size_up;
  const double down = options.step_size_down.value_or(up);
  check_positive("CyclicLR", "step_size_up", up);
  if (!(down >= 0)) fail("CyclicLR: step_size_down is {}, and must not be negative", down);
  const double past = std::floor(epoch / (up + down));
  const double within = epoch - past * (up + down);
  return {.cycle = past + 1,
          .share = within <= up ? within / up : 1 - (within - up) / down,
          .scale = options.mode == CyclicMode::Triangular2 ? std::exp2(-past)
                   : options.mode == CyclicMode::ExpRange  ? std::pow(options.gamma, epoch)
                                                           : 1};
}

PlateauProgress plateau_start(const PlateauOptions& options) {
  if (!(options.factor < 1)) fail("ReduceLROnPlateau: factor is {}, and must be below 1", options.factor);
  return {.best = (options.mode == PlateauMode::Min ? 1 : -1) * std::numeric_limits<double>::infinity()};
}

bool note_metric(PlateauProgress& progress, double metric, const PlateauOptions& options) {
  const double lead = options.mode == PlateauMode::Min ? -options.threshold : options.threshold;
  const double bar = options.threshold_mode == ThresholdMode::Rel ? progress.best * (1 + lead) : progress.best + lead;
  const bool is_better = options.mode == PlateauMode::Min ? metric < bar : metric > bar;
  if (is_better) progress.best = metric;
  progress.num_bad_epochs = is_better || progress.cooldown_counter > 0 ? 0 : progress.num_bad_epochs + 1;
  if (progress.cooldown_counter > 0) --progress.cooldown_counter;
  if (progress.num_bad_epochs <= options.patience) return false;
  progress.num_bad_epochs = 0;
  progress.cooldown_counter = options.cooldown;
  return true;
}

double lowered_rate(double lr, const PlateauOptions& options) {
  const double lowered = std::max(lr * options.factor, options.min_lr);
  return lr - lowered > options.eps ? lowered : lr;
}

}  // namespace warmfuse::optim::lr_scheduler
