// What warmfuse.func needs of the engine: the transforms on lists of tensors.

#include <nanobind/stl/tuple.h>

#include "binding.h"
#include "warmfuse/detail/transforms.h"

namespace warmfuse::python {
namespace {

using FlatResults = std::tuple<Tensors, Tensors, std::vector<MapDim>>;
using FlatCallable = nb::typed<nb::callable, FlatResults(Tensors)>;

detail::FlatFunction flat_function(nb::handle function) {
  return [function](const Tensors& arguments) {
    const Locked locked;
    auto [outputs, aux, dims] = nb::cast<FlatResults>(call_python(function, nb::make_tuple(Tensors(arguments))));
    return detail::Results{.outputs = std::move(outputs), .aux = std::move(aux), .dims = std::move(dims)};
  };
}

/// Binds a transform that takes its name, a function, and then `Args`.
template <class Result, class... Args>
void bind_transform(nb::module_& module, const char* name,
                    Result (*transform)(std::string_view, const detail::FlatFunction&, Args...)) {
  module.def(name, [transform](std::string_view op, const FlatCallable& function, Args... args) {
    const UnlockedToRun unlocked;
    return transform(op, flat_function(function), args...);
  });
}

}  // namespace

void bind_func(nb::module_& core) {
  nb::module_ module = core.def_submodule("func");
  nb::enum_<Randomness>(module, "Randomness")
      .value("error", Randomness::Error)
      .value("same", Randomness::Same)
      .value("different", Randomness::Different);
  nb::class_<detail::Derivative>(module, "Derivative")
      .def_ro("outputs", &detail::Derivative::outputs, nb::rv_policy::copy)
      .def_ro("aux", &detail::Derivative::aux, nb::rv_policy::copy)
      .def_ro("derivatives", &detail::Derivative::derivatives, nb::rv_policy::copy);
  nb::class_<detail::Pullback>(module, "Pullback")
      .def_ro("outputs", &detail::Pullback::outputs, nb::rv_policy::copy)
      .def_ro("aux", &detail::Pullback::aux, nb::rv_policy::copy)
      .def(
          "gradients",
          [](const detail::Pullback& self, const Tensors& cotangents) { return self.gradients(cotangents); }, records);
  bind_transform(module, "vmap", &detail::vmap);
  bind_transform(module, "grad", &detail::grad);
  bind_transform(module, "jvp", &detail::jvp);
  bind_transform(module, "vjp", &detail::vjp);
  bind_transform(module, "jacrev", &detail::jacrev);
  bind_transform(module, "jacfwd", &detail::jacfwd);
  module.def(
      "scan",
      [](const FlatCallable& body, const Tensors& carry, const Tensors& xs, bool reverse,
         std::optional<std::int64_t> length) {
        const UnlockedToRun unlocked;
        detail::Results results = detail::scan(flat_function(body), carry, xs, {.reverse = reverse, .length = length});
        return std::tuple(std::move(results.outputs), std::move(results.aux));
      },
      "body"_a, "carry"_a, "xs"_a, "reverse"_a, "length"_a.none());
  module.def("call_subprogram", [](const FlatCallable& function, const Tensors& arguments) {
    const UnlockedToRun unlocked;
    return detail::call_subprogram(flat_function(function), arguments);
  });
  module.def("call_uncaptured", [](const nb::typed<nb::callable, nb::object()>& body) {
    nb::object result;
    const UnlockedToRun unlocked;
    detail::call_uncaptured([&] {
      const Locked locked;
      result = call_python(body, nb::tuple());
    });
    return result;
  });
}

}  // namespace warmfuse::python
