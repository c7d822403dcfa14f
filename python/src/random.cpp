// Generators, the ops that draw from them, and distributions.

#include <nanobind/stl/pair.h>

#include <random>

#include "binding.h"
#include "drawing.h"
#include "warmfuse/distributions.h"
#include "warmfuse/placement.h"

namespace warmfuse::python {
namespace {

using GeneratorState = std::pair<std::uint64_t, std::uint64_t>;

GeneratorState pair_of(const RandomState& state) { return {state.seed, state.counter}; }
RandomState state_from(const GeneratorState& pair) { return {.seed = pair.first, .counter = pair.second}; }

GeneratorState state_of(const Generator& generator) { return pair_of(generator.get_state()); }

const Generator* restored(const Generator& generator, const GeneratorState& state) {
  generator.set_state(state_from(state));
  return &generator;
}

void bind_generator(nb::module_& core) {
  constexpr auto itself = nb::rv_policy::none;
  nb::class_<Generator>(core, "Generator",
                        "A stream of random numbers apart from the process's. It serves every device.")
      .def(
          "__init__", [](Generator* self, std::optional<Device> /*device*/) { new (self) Generator(); },
          "device"_a = nb::none())
      .def("manual_seed", &Generator::manual_seed, "seed"_a, itself)
      .def("seed",
           [](const Generator& self) {
             std::random_device chance;
             return self.manual_seed(std::uniform_int_distribution<std::uint64_t>()(chance)).get_state().seed;
           })
      .def("initial_seed", [](const Generator& self) { return self.get_state().seed; })
      .def("get_state", &state_of)
      .def("set_state", &restored, "new_state"_a, itself)
      .def("__getstate__", &state_of)
      .def("__setstate__",
           [](Generator& self, const GeneratorState& state) { restored(*new (&self) Generator(), state); })
      .def_prop_ro("device", [](const Generator& /*self*/) { return default_device(); });
  core.def("default_generator", &default_generator);
  core.def(
      "manual_seed", [](std::uint64_t seed) { return default_generator().manual_seed(seed); }, "seed"_a,
      "Restarts the generator. Without it, each run draws other numbers.");
  core.def("get_rng_state", [] { return pair_of(get_rng_state()); }, "The seed, and the count of draws.");
  core.def("set_rng_state", [](const GeneratorState& state) { set_rng_state(state_from(state)); }, "new_state"_a);
}

/// `function` with a last argument that it draws from.
template <class... Args>
auto with_generator(Tensor (*function)(Args...)) {
  return [=](Args... args, const MaybeGenerator& generator) {
    const DrawingFrom source(generator);
    return function(args...);
  };
}

template <class... Args>
auto with_generator(const Tensor& (Tensor::*method)(Args...) const) {
  return [=](const Tensor& self, Args... args, const MaybeGenerator& generator) {
    const DrawingFrom source(generator);
    return &(self.*method)(args...);
  };
}

void bind_draws(nb::module_& core, Ops& ops) {
  const auto generator = "generator"_a = nb::none();
  // warmfuse/_creation.py gives these PyTorch's keywords.
  core.def("rand", with_generator(&warmfuse::rand), "size"_a, "dtype"_a, generator, records);
  core.def("randn", with_generator(&randn), "size"_a, "dtype"_a, generator, records);
  core.def("randint", with_generator(nb::overload_cast<std::int64_t, std::int64_t, const Shape&, DType>(&randint)),
           "low"_a, "high"_a, "size"_a, "dtype"_a, generator, records);
  core.def("randperm", with_generator(&randperm), "n"_a, generator, records);
  core.def("normal", with_generator(&normal), "mean"_a, "std"_a, generator, records);

  ops.def("bernoulli", with_generator(&bernoulli), nb::kw_only(), generator, records);
  ops.def("multinomial", with_generator(&multinomial), "num_samples"_a, "replacement"_a = false, nb::kw_only(),
          generator, records);
  const auto def_in_place = [&](const char* name, auto method, const auto&... arguments) {
    ops.tensor.def(name, with_generator(method), arguments..., nb::kw_only(), generator, records, nb::rv_policy::none);
  };
  def_in_place("uniform_", &Tensor::uniform_, "a"_a = 0, "b"_a = 1);
  def_in_place("normal_", &Tensor::normal_, "mean"_a = 0, "std"_a = 1);
  def_in_place("exponential_", &Tensor::exponential_, "lambd"_a = 1);
  def_in_place("bernoulli_", &Tensor::bernoulli_, "p"_a = 0.5);
}

/// A class with what all distributions have.
template <class D>
nb::class_<D> bind_distribution(nb::module_& module, const char* name, const char* doc) {
  module.def("kl_divergence", nb::overload_cast<const D&, const D&>(&distributions::kl_divergence), "p"_a, "q"_a,
             records);
  return nb::class_<D>(module, name, doc)
      .def_prop_ro("batch_shape", &D::batch_shape)
      .def_prop_ro("event_shape", [](const D& /*self*/) { return Shape(); })
      .def_prop_ro("has_rsample", [](const D& /*self*/) { return requires { &D::rsample; }; })
      .def("sample", &D::sample, "sample_shape"_a = nb::tuple(), records)
      .def("log_prob", &D::log_prob, "value"_a, records)
      .def("entropy", &D::entropy, records);
}

/// A property that runs ops.
template <class D>
auto computed(Tensor (D::*method)() const) {
  return [=](const D& self) {
    const UnlockedToRun unlocked;
    return (self.*method)();
  };
}

Tensor parameter_of(const std::optional<Operand>& given) {
  if (!given) return {};
  return given->is_tensor() ? given->tensor() : full({}, given->scalar(), DType::Float32);
}

template <class D>
nb::class_<D> bind_discrete(nb::module_& module, const char* name, const char* doc) {
  return bind_distribution<D>(module, name, doc)
      .def(
          "__init__",
          [](D* self, const std::optional<Operand>& probs, const std::optional<Operand>& logits,
             std::optional<bool> validate_args) {
            new (self) D({.probs = parameter_of(probs), .logits = parameter_of(logits)}, validate_args != false);
          },
          "probs"_a = nb::none(), "logits"_a = nb::none(), "validate_args"_a = nb::none(), records)
      .def_prop_ro("probs", computed(&D::probs))
      .def_prop_ro("logits", computed(&D::logits))
      .def_prop_ro("mode", computed(&D::mode));
}

void bind_distributions(nb::module_& module) {
  using distributions::Bernoulli;
  using distributions::Normal;
  const auto loc = [](const Normal& self) { return self.loc(); };
  const auto scale = [](const Normal& self) { return self.scale(); };
  bind_distribution<Normal>(module, "Normal", "The normal distribution.")
      .def(
          "__init__",
          [](Normal* self, const Operand& mean, const Operand& stddev, std::optional<bool> validate_args) {
            new (self) Normal(mean, stddev, validate_args != false);
          },
          "loc"_a, "scale"_a, "validate_args"_a = nb::none(), records)
      .def_prop_ro("loc", loc)
      .def_prop_ro("mean", loc)
      .def_prop_ro("mode", loc)
      .def_prop_ro("scale", scale)
      .def_prop_ro("stddev", scale)
      .def_prop_ro("variance", computed(&Normal::variance))
      .def("rsample", &Normal::rsample, "sample_shape"_a = nb::tuple(), records)
      .def("cdf", &Normal::cdf, "value"_a, records)
      .def("icdf", &Normal::icdf, "value"_a, records);
  bind_discrete<distributions::Categorical>(module, "Categorical",
                                            "A choice among the positions of the last dimension.");
  bind_discrete<Bernoulli>(module, "Bernoulli", "1 with a probability, and else 0.")
      .def_prop_ro("mean", computed(&Bernoulli::probs))
      .def_prop_ro("variance", computed(&Bernoulli::variance));
}

}  // namespace

void bind_random(nb::module_& core, Ops& ops) {
  bind_generator(core);
  bind_draws(core, ops);
  nb::module_ module = core.def_submodule("distributions");
  bind_distributions(module);
}

}  // namespace warmfuse::python
