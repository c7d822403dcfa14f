// What warmfuse.optim.lr_scheduler needs of the engine.

#include "runtime/optim/schedules.h"

#include <nanobind/stl/tuple.h>

#include "binding.h"
#include "runtime/record/recorder.h"

namespace warmfuse::python {

void bind_schedules(nb::module_& core) {
  using namespace optim::lr_scheduler;
  nb::module_ m = core.def_submodule("schedules");
  nb::class_<Schedule>(m, "Schedule").def("at", &Schedule::at).def("next", &Schedule::next);
  m.def("step", &step_schedule);
  m.def("multi_step", &multi_step_schedule);
  m.def("exponential", &exponential_schedule);
  m.def("constant", &constant_schedule);
  m.def("linear", &linear_schedule);
  m.def("polynomial", &polynomial_schedule);
  m.def("cosine", &cosine_schedule);
  m.def("warm_restarts", &warm_restarts_schedule);
  m.def("one_cycle", [](double epoch, std::int64_t total_steps, double pct_start, bool is_cosine, bool three_phase,
                        double start, double peak, double end) {
    const AnnealStrategy strategy = is_cosine ? AnnealStrategy::Cos : AnnealStrategy::Linear;
    return one_cycle_value(epoch, total_steps,
                           {.pct_start = pct_start, .anneal_strategy = strategy, .three_phase = three_phase},
                           {start, peak, end});
  });
  m.def("cycle_place", [](double epoch, double up, std::optional<double> down, std::uint8_t mode, double gamma) {
    const auto [cycle, share, scale] = cycle_place(
        epoch, {.step_size_up = up, .step_size_down = down, .mode = static_cast<CyclicMode>(mode), .gamma = gamma});
    return std::tuple(cycle, share, scale);
  });
  m.def("note_metric", [](double metric, double best, std::int64_t bad_epochs, std::int64_t cooling, bool is_min,
                          std::int64_t patience, double threshold, bool is_relative, std::int64_t cooldown) {
    PlateauProgress progress = {best, bad_epochs, cooling};
    const bool lowers = note_metric(progress, metric,
                                    {.mode = is_min ? PlateauMode::Min : PlateauMode::Max,
                                     .patience = patience,
                                     .threshold = threshold,
                                     .threshold_mode = is_relative ? ThresholdMode::Rel : ThresholdMode::Abs,
                                     .cooldown = cooldown});
    return std::tuple(lowers, progress.best, progress.num_bad_epochs, progress.cooldown_counter);
  });
  m.def("lowered_rate", [](double lr, double factor, double min_lr, double eps) {
    return lowered_rate(lr, {.factor = factor, .min_lr = min_lr, .eps = eps});
  });
  m.def("forbid_replay", [] { runtime::forbid_replay("it steps a scheduler"); });
}

}  // namespace warmfuse::python
