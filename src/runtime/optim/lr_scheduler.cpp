#include "warmfuse/lr_scheduler.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "runtime/optim/schedules.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/text.h"

namespace warmfuse::optim::lr_scheduler {
namespace {

constexpr const char* first_rate_key = "initial_lr";

template <class Number>
Number parsed_entry(const SchedulerState& entries, const std::string& key) {
  const auto found = entries.find(key);
  if (found == entries.end()) fail("a scheduler needs the key \"{}\", which is missing", key);
  const std::string& text = found->second;
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    fail("a scheduler needs a number as \"{}\", and that is '{}'", key, excerpt(text));
  return number;
}

/// A group that has none yet gets its present rate.
double first_rate(Optimizer& optimizer, std::size_t group) {
  SchedulerState& keys = optimizer.group_keys(group);
  if (!keys.contains(first_rate_key)) keys[first_rate_key] = fmt::to_string(optimizer.lr(group));
  return parsed_entry<double>(keys, first_rate_key);
}

Schedule lambda_schedule(std::function<double(std::int64_t)> lr_lambda) {
  if (!lr_lambda) fail("LambdaLR: the function is empty");
  return {.factor = [given = std::move(lr_lambda)](double epoch) { return given(static_cast<std::int64_t>(epoch)); },
          .is_relative = false};
}

template <class... Rules>
bool is_one_of(const Optimizer& optimizer) {
  return (... || (dynamic_cast<const Rules*>(&optimizer) != nullptr));
}

std::string_view momentum_name(const Optimizer& optimizer) {
  return is_one_of<Adam, AdamW, Adamax, RAdam>(optimizer) ? "beta1" : "momentum";
}

}  // namespace

LRScheduler::LRScheduler(Optimizer& optimizer) : optimizer_(&optimizer) {}

LRScheduler::LRScheduler(Optimizer& optimizer, Schedule schedule)
    : optimizer_(&optimizer), schedule_(std::move(schedule)) {
  if (!schedule_.factor) fail("LRScheduler: the schedule has no factor");
  LRScheduler::set_rates(0);
}

void LRScheduler::set_rates(std::int64_t epoch) const {
  for (std::size_t group = 0; group < optimizer_->group_count(); ++group) {
    const double base_lr = first_rate(*optimizer_, group);
    optimizer_->set_lr(schedule_.next(static_cast<double>(epoch), optimizer_->lr(group), base_lr), group);
  }
}

void LRScheduler::step() {
  runtime::forbid_replay("it steps a scheduler");
  set_rates(last_epoch_ + 1);
  ++last_epoch_;
}

std::vector<double> LRScheduler::get_last_lr() const {
  std::vector<double> rates(optimizer_->group_count());
  for (std::size_t group = 0; group < rates.size(); ++group) rates[group] = optimizer_->lr(group);
  return rates;
}

SchedulerState LRScheduler::state_dict() const { return {{"lr_scheduler.last_epoch", std::to_string(last_epoch_)}}; }

void LRScheduler::load_state_dict(const SchedulerState& state) {
  last_epoch_ = parsed_entry<std::uint32_t>(state, "lr_scheduler.last_epoch");
}

LambdaLR::LambdaLR(Optimizer& optimizer, std::function<double(std::int64_t)> lr_lambda)
    : LRScheduler(optimizer, lambda_schedule(std::move(lr_lambda))) {}

MultiplicativeLR::MultiplicativeLR(Optimizer& optimizer, std::function<double(std::int64_t)> lr_lambda)
    : LRScheduler(optimizer), lr_lambda_(std::move(lr_lambda)) {
  if (!lr_lambda_) fail("MultiplicativeLR: the function is empty");
  set_rates(0);
}

void MultiplicativeLR::set_rates(std::int64_t epoch) const {
  const double factor = epoch == 0 ? 1 : lr_lambda_(epoch);
  for (std::size_t group = 0; group < optimizer().group_count(); ++group) {
    first_rate(optimizer(), group);  // A sequence may start afresh from it.
    optimizer().set_lr(optimizer().lr(group) * factor, group);
  }
}

StepLR::StepLR(Optimizer& optimizer, std::int64_t step_size, double gamma)
    : LRScheduler(optimizer, step_schedule(static_cast<double>(step_size), gamma)) {}

MultiStepLR::MultiStepLR(Optimizer& optimizer, const std::vector<std::int64_t>& milestones, double gamma)
    : LRScheduler(optimizer, multi_step_schedule({milestones.begin(), milestones.end()}, gamma)) {}

ExponentialLR::ExponentialLR(Optimizer& optimizer, double gamma)
    : LRScheduler(optimizer, exponential_schedule(gamma)) {}

ConstantLR::ConstantLR(Optimizer& optimizer, double factor, std::int64_t total_iters)
    : LRScheduler(optimizer, constant_schedule(factor, static_cast<double>(total_iters))) {}

LinearLR::LinearLR(Optimizer& optimizer, double start_factor, double end_factor, std::int64_t total_iters)
    : LRScheduler(optimizer, linear_schedule(start_factor, end_factor, static_cast<double>(total_iters))) {}

PolynomialLR::PolynomialLR(Optimizer& optimizer, std::int64_t total_iters, double power)
    : LRScheduler(optimizer, polynomial_schedule(static_cast<double>(total_iters), power)) {}

CosineAnnealingLR::CosineAnnealingLR(Optimizer& optimizer, std::int64_t t_max, double eta_min)
    : LRScheduler(optimizer, cosine_schedule(static_cast<double>(t_max), eta_min)) {}

CosineAnnealingWarmRestarts::CosineAnnealingWarmRestarts(Optimizer& optimizer, std::int64_t t_0, std::int64_t t_mult,
                                                         double eta_min)
    : LRScheduler(optimizer, warm_restarts_schedule(t_0, t_mult, eta_min)) {}

OneCycleLR::OneCycleLR(Optimizer& optimizer, double max_lr, std::int64_t total_steps, const OneCycleOptions& options)
    : LRScheduler(optimizer), max_lr_(max_lr), total_steps_(total_steps), options_(options) {
  set_rates(0);
}

void OneCycleLR::set_rates(std::int64_t epoch) const {
  const auto value = [&](double start, double peak, double end) {
    return one_cycle_value(static_cast<double>(epoch), total_steps_, options_,
                           {.start = start, .peak = peak, .end = end});
  };
  const double first = max_lr_ / options_.div_factor;
  const double rate = std::max(value(first, max_lr_, first / options_.final_div_factor), 0.0);
  const double momentum = value(options_.max_momentum, options_.base_momentum, options_.max_momentum);
  for (std::size_t group = 0; group < optimizer().group_count(); ++group) {
    if (options_.cycle_momentum) optimizer().set_hyperparameter(momentum_name(optimizer()), momentum, group);
    if (epoch == 0) optimizer().group_keys(group)[first_rate_key] = fmt::to_string(first);
    optimizer().set_lr(rate, group);
  }
}

CyclicLR::CyclicLR(Optimizer& optimizer, double base_lr, double max_lr, const CyclicOptions& options)
    : LRScheduler(optimizer), base_lr_(base_lr), max_lr_(max_lr), options_(options) {
  set_rates(0);
}

void CyclicLR::set_rates(std::int64_t epoch) const {
  const CyclePlace place = cycle_place(static_cast<double>(epoch), options_);
  const double height = place.share * place.scale;
  const double momentum = std::lerp(options_.max_momentum, options_.base_momentum, height);
  for (std::size_t group = 0; group < optimizer().group_count(); ++group) {
    if (options_.cycle_momentum) optimizer().set_hyperparameter(momentum_name(optimizer()), momentum, group);
    optimizer().set_lr(std::lerp(base_lr_, max_lr_, height), group);
    first_rate(optimizer(), group);
  }
}

ChainedScheduler::ChainedScheduler(Optimizer& optimizer, std::vector<std::shared_ptr<LRScheduler>> schedulers)
    : LRScheduler(optimizer), schedulers_(std::move(schedulers)) {
  for (const std::shared_ptr<LRScheduler>& scheduler : schedulers_) {
    if (scheduler == nullptr || scheduler->optimizer_ != &optimizer)
      fail("ChainedScheduler: a scheduler is not of this optimizer");
  }
}

void ChainedScheduler::set_rates(std::int64_t epoch) const {
  for (const std::shared_ptr<LRScheduler>& scheduler : schedulers_) scheduler->set_rates(epoch);
}

SequentialLR::SequentialLR(Optimizer& optimizer, std::vector<std::shared_ptr<LRScheduler>> schedulers,
                           std::vector<std::int64_t> milestones)
    : LRScheduler(optimizer), schedulers_(std::move(schedulers)), milestones_(std::move(milestones)) {
  if (schedulers_.size() != milestones_.size() + 1 || !std::ranges::is_sorted(milestones_))
    fail("SequentialLR: needs rising milestones, one fewer than its {} schedulers", schedulers_.size());
  for (const std::shared_ptr<LRScheduler>& scheduler : schedulers_) {
    if (scheduler == nullptr || scheduler->optimizer_ != &optimizer)
      fail("SequentialLR: a scheduler is not of this optimizer");
  }
  set_rates(0);
}

void SequentialLR::set_rates(std::int64_t epoch) const {
  const auto passed = std::ranges::upper_bound(milestones_, epoch) - milestones_.begin();
  const std::int64_t own_epoch = epoch - (passed > 0 ? milestones_[passed - 1] : 0);
  for (std::size_t group = 0; own_epoch == 0 && group < optimizer().group_count(); ++group)
    optimizer().set_lr(first_rate(optimizer(), group), group);
  schedulers_[passed]->set_rates(own_epoch);
}

ReduceLROnPlateau::ReduceLROnPlateau(Optimizer& optimizer, const PlateauOptions& options)
    : optimizer_(&optimizer), options_(options), progress_(plateau_start(options)) {}

void ReduceLROnPlateau::step(double metric) {
  runtime::forbid_replay("it steps a scheduler");
  if (!note_metric(progress_, metric, options_)) return;
  for (std::size_t group = 0; group < optimizer_->group_count(); ++group)
    optimizer_->set_lr(lowered_rate(optimizer_->lr(group), options_), group);
}

SchedulerState ReduceLROnPlateau::state_dict() const {
  return {{"lr_scheduler.best", fmt::to_string(progress_.best)},
          {"lr_scheduler.num_bad_epochs", std::to_string(progress_.num_bad_epochs)},
          {"lr_scheduler.cooldown_counter", std::to_string(progress_.cooldown_counter)}};
}

void ReduceLROnPlateau::load_state_dict(const SchedulerState& state) {
  progress_ = {.best = parsed_entry<double>(state, "lr_scheduler.best"),
               .num_bad_epochs = parsed_entry<std::uint32_t>(state, "lr_scheduler.num_bad_epochs"),
               .cooldown_counter = parsed_entry<std::uint32_t>(state, "lr_scheduler.cooldown_counter")};
}

}  // namespace warmfuse::optim::lr_scheduler
