// The functions of warmfuse.nn.init.

#include "warmfuse/nn/init.h"

#include "binding.h"
#include "drawing.h"
#include "spelling.h"

namespace warmfuse::python {

template <>
struct Spelling<nn::init::FanMode> {
  static constexpr std::string_view option = "mode";
  static constexpr std::array names = {std::pair("fan_in", nn::init::FanMode::FanIn),
                                       std::pair("fan_out", nn::init::FanMode::FanOut)};
};

void bind_init(nb::module_& core) {
  nb::module_ init = core.def_submodule("init");
  namespace native = nn::init;
  // Each returns the tensor that it was given.
  const auto def = [&]<class... Args>(const char* name, void (*function)(const Tensor&, Args...),
                                      const auto&... names) {
    init.def(
        name,
        [=](const Tensor& tensor, Args... args) {
          function(tensor, args...);
          return &tensor;
        },
        "tensor"_a, names..., waits, nb::rv_policy::none);
  };
  const auto def_drawn = [&]<class... Args>(const char* name, void (*function)(const Tensor&, Args...),
                                            const auto&... names) {
    init.def(
        name,
        [=](const Tensor& tensor, Args... args, const MaybeGenerator& generator) {
          const DrawingFrom source(generator);
          function(tensor, args...);
          return &tensor;
        },
        "tensor"_a, names..., "generator"_a = nb::none(), waits, nb::rv_policy::none);
  };
  def("constant_", &native::constant_, "val"_a);
  def("zeros_", &native::zeros_);
  def("ones_", &native::ones_);
  def_drawn("uniform_", &native::uniform_, "a"_a = 0.0, "b"_a = 1.0);
  def_drawn("normal_", &native::normal_, "mean"_a = 0.0, "std"_a = 1.0);
  def_drawn("xavier_uniform_", &native::xavier_uniform_, "gain"_a = 1.0);
  def_drawn("xavier_normal_", &native::xavier_normal_, "gain"_a = 1.0);
  def_drawn("trunc_normal_", &native::trunc_normal_, "mean"_a = 0.0, "std"_a = 1.0, "a"_a = -2.0, "b"_a = 2.0);
  def_drawn("orthogonal_", &native::orthogonal_, "gain"_a = 1.0);
  def_drawn("sparse_", &native::sparse_, "sparsity"_a, "std"_a = 0.01);
  def("eye_", &native::eye_);
  def("dirac_", &native::dirac_, "groups"_a = 1);
  for (const auto& [name, draw] : {std::pair("kaiming_uniform_", &native::kaiming_uniform_),
                                   std::pair("kaiming_normal_", &native::kaiming_normal_)}) {
    init.def(
        name,
        [name, draw](const Tensor& tensor, double a, std::string_view mode, std::string_view nonlinearity,
                     const MaybeGenerator& generator) {
          const DrawingFrom source(generator);
          draw(tensor, a, named<native::FanMode>(name, mode), nonlinearity);
          return &tensor;
        },
        "tensor"_a, "a"_a = 0.0, "mode"_a = "fan_in", "nonlinearity"_a = "leaky_relu", "generator"_a = nb::none(),
        records, nb::rv_policy::none);
  }
  init.def("calculate_gain", &native::calculate_gain, "nonlinearity"_a, "param"_a = nb::none());
}

}  // namespace warmfuse::python
