// What warmfuse.optim needs of the engine.

#include "warmfuse/optim.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>

#include "binding.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/grad_scaler.h"

namespace warmfuse::python {
namespace {

/// Keeps the groups and saves the state of an optimizer whose step is written in Python.
class CustomOptimizer final : public optim::Optimizer {
 public:
  explicit CustomOptimizer(const std::string& name) : Optimizer(name) {}

  void add_param_group(const Tensors& parameters, double lr) { add_group(parameters, lr, {}, {}); }
  bool is_skipped() const { return step_is_skipped(); }
  void set_loose_state(std::size_t group, std::size_t index, NamedTensors state) {
    loose_state(group, index).swap(state);
  }
  NamedTensors take_loose_state(std::size_t group, std::size_t index) {
    return std::exchange(loose_state(group, index), {});
  }

 private:
  void update(const optim::ParameterState& /*state*/, const Tensor& /*grad*/, const Tensor& /*lr*/,
              std::span<const double> /*hyperparameters*/) const override {
    fail("{}: its step is written in Python", name());
  }
};

template <class Rule, class Options, class... Values>
void bind_rule(nb::module_& core, const char* name) {
  nb::class_<Rule, optim::Optimizer>(core, name)
      .def(nb::init<>())
      .def(
          "add_param_group",
          [](Rule& self, const Tensors& parameters, Values... values) {
            self.add_param_group(parameters, Options{values...});
          },
          waits);
}

void bind_scaler(nb::module_& core) {
  nb::class_<GradScaler>(core, "GradScaler")
      .def(
          "__init__",
          [](GradScaler* self, double init_scale, double growth, double backoff, std::int64_t interval, bool enabled) {
            new (self) GradScaler({.init_scale = init_scale,
                                   .growth_factor = growth,
                                   .backoff_factor = backoff,
                                   .growth_interval = interval,
                                   .enabled = enabled});
          },
          waits)
      .def("scale", &GradScaler::scale, records)
      .def("unscale_", &GradScaler::unscale_, records)
      .def(
          "step",
          [](GradScaler& self, optim::Optimizer& optimizer, nb::handle take_step) {
            self.step(optimizer, [&] {
              const Locked locked;
              call_python(take_step, nb::tuple());
            });
          },
          records)
      .def("update", nb::overload_cast<>(&GradScaler::update), records)
      .def("update", nb::overload_cast<const Operand&>(&GradScaler::update), records)
      .def("is_enabled", &GradScaler::is_enabled)
      .def("get_scale", &GradScaler::get_scale, waits)
      .def("get_growth_factor", &GradScaler::get_growth_factor)
      .def("get_backoff_factor", &GradScaler::get_backoff_factor)
      .def("get_growth_interval", &GradScaler::get_growth_interval)
      .def("set_growth_factor", &GradScaler::set_growth_factor)
      .def("set_backoff_factor", &GradScaler::set_backoff_factor)
      .def("set_growth_interval", &GradScaler::set_growth_interval)
      .def("state_dict", &GradScaler::state_dict, waits)
      .def("load_state_dict", &GradScaler::load_state_dict, waits);
}

}  // namespace

void bind_optimizers(nb::module_& core) {
  using optim::Optimizer;
  using Keys = std::map<std::string, nb::bytes>;
  using Betas = std::array<double, 2>;
  nb::class_<Optimizer>(core, "Optimizer")
      .def("step", &Optimizer::step, records)
      .def("zero_grad", &Optimizer::zero_grad)
      .def("lr", &Optimizer::lr, waits)
      .def("set_lr", nb::overload_cast<double, std::size_t>(&Optimizer::set_lr), records)
      .def("hyperparameter", &Optimizer::hyperparameter)
      .def("set_hyperparameter", &Optimizer::set_hyperparameter)
      .def("group_keys",
           [](Optimizer& self, std::size_t group) {
             Keys keys;
             for (const auto& [key, text] : self.group_keys(group))
               keys.emplace(key, nb::bytes(text.data(), text.size()));
             return keys;
           })
      .def("set_group_keys",
           [](Optimizer& self, std::size_t group, const Keys& keys) {
             self.group_keys(group).clear();
             for (const auto& [key, text] : keys) self.group_keys(group)[key].assign(text.c_str(), text.size());
           })
      .def("state_dict", &Optimizer::state_dict, waits)
      .def("load_state_dict", &Optimizer::load_state_dict, waits);
  nb::class_<CustomOptimizer, Optimizer>(core, "CustomOptimizer")
      .def(nb::init<const std::string&>())
      .def("add_param_group", &CustomOptimizer::add_param_group, waits)
      .def("step_is_skipped", &CustomOptimizer::is_skipped, waits)
      .def("set_loose_state", &CustomOptimizer::set_loose_state)
      .def("take_loose_state", &CustomOptimizer::take_loose_state)
      .def_static("forbid_replay", [] { runtime::forbid_replay("it uses an optimizer that is written in Python"); });
  nb::enum_<optim::MuonScaling>(core, "MuonScaling", nb::is_arithmetic())
      .value("original", optim::MuonScaling::Original)
      .value("match_rms_adamw", optim::MuonScaling::MatchRmsAdamW)
      .value("spectral_unclamped", optim::MuonScaling::SpectralUnclamped);
  bind_rule<optim::SGD, optim::SGDOptions, double, double, double, double, bool, bool>(core, "SGD");
  bind_rule<optim::Adam, optim::AdamOptions, double, Betas, double, double, bool, bool, bool>(core, "Adam");
  bind_rule<optim::AdamW, optim::AdamWOptions, double, Betas, double, double, bool, bool>(core, "AdamW");
  bind_rule<optim::RMSprop, optim::RMSpropOptions, double, double, double, double, double, bool, bool>(core, "RMSprop");
  bind_rule<optim::Adagrad, optim::AdagradOptions, double, double, double, double, double, bool>(core, "Adagrad");
  bind_rule<optim::Adadelta, optim::AdadeltaOptions, double, double, double, double, bool>(core, "Adadelta");
  bind_rule<optim::Adamax, optim::AdamaxOptions, double, Betas, double, double, bool>(core, "Adamax");
  bind_rule<optim::RAdam, optim::RAdamOptions, double, Betas, double, double, bool, bool>(core, "RAdam");
  bind_rule<optim::Muon, optim::MuonOptions, double, double, double, bool, std::array<double, 3>, double, std::int64_t,
            optim::MuonScaling>(core, "Muon");
  bind_scaler(core);
  core.def("clip_grad_norm_", &optim::clip_grad_norm_, records);
  core.def("clip_grad_value_", &optim::clip_grad_value_, records);
}

}  // namespace warmfuse::python
