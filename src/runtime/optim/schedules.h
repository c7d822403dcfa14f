#pragma once

#include <cstdint>
#include <vector>

#include "warmfuse/lr_scheduler.h"

// The arithmetic of the schedulers, for those of C++ and of Python. Each function checks its options.
namespace warmfuse::optim::lr_scheduler {

Schedule step_schedule(double step_size, double gamma);
Schedule multi_step_schedule(std::vector<double> milestones, double gamma);
Schedule exponential_schedule(double gamma);
Schedule constant_schedule(double factor, double total_iters);
Schedule linear_schedule(double start_factor, double end_factor, double total_iters);
Schedule polynomial_schedule(double total_iters, double power);
Schedule cosine_schedule(double t_max, double eta_min);
Schedule warm_restarts_schedule(std::int64_t t_0, std::int64_t t_mult, double eta_min);

/// The values of a rate or a momentum where the phases of one cycle meet.
struct CyclePoints {
  double start;
  double peak;
  double end;
};
double one_cycle_value(double epoch, std::int64_t total_steps, const OneCycleOptions& options,
                       const CyclePoints& points);

/// Where an epoch lies among the cycles of `CyclicLR`.
struct CyclePlace {
  /// From 1.
  double cycle;
  /// 0 at the ends of a cycle, and 1 at its peak.
  double share;
  /// The height of the peak that the mode gives.
  double scale;
};
CyclePlace cycle_place(double epoch, const CyclicOptions& options);

PlateauProgress plateau_start(const PlateauOptions& options);
/// Notes an epoch's metric. Returns whether the rates are to be lowered now.
bool note_metric(PlateauProgress& progress, double metric, const PlateauOptions& options);
double lowered_rate(double lr, const PlateauOptions& options);

}  // namespace warmfuse::optim::lr_scheduler
