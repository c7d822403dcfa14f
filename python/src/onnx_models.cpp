// What warmfuse.onnx needs of the engine.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include "binding.h"
#include "onnx/network.h"

namespace warmfuse::python {

void bind_onnx(nb::module_& core) {
  using Path = std::filesystem::path;
  using Names = std::vector<std::string>;
  using onnx::Network;
  nb::module_ module = core.def_submodule("onnx");
  nb::class_<Network::Member>(module, "Member")
      .def_ro("name", &Network::Member::name)
      .def_ro("is_parameter", &Network::Member::is_parameter);
  nb::class_<Network>(module, "Network")
      .def_prop_ro("members", &Network::members, nb::rv_policy::copy)
      .def_prop_ro("input_names", &Network::input_names)
      .def_prop_ro("output_names", &Network::output_names)
      .def("in_order", &Network::in_order)
      .def("run", &Network::run, waits)
      .def("save", &Network::save, waits)
      .def("__deepcopy__",
           [](nb::pointer_and_handle<Network> self, nb::handle /*memo*/) { return nb::borrow(self.h); });
  module.def(
      "load",
      [](const Path& path, const Names& also_train) {
        Tensors state;
        Network network(path, {.also_train = also_train}, state);
        return std::pair(std::move(network), std::move(state));
      },
      waits);
  module.def(
      "export", [](const Path& path, const nb::typed<nb::callable, Tensors(Tensors)>& function, const Tensors& examples,
                   const Names& inputs, const Names& outputs, const NamedTensors& state) {
        const auto call = [&](const Tensors& arguments) {
          const Locked locked;
          return nb::cast<Tensors>(call_python(function, nb::make_tuple(Tensors(arguments))));
        };
        const Unlocked unlocked;
        onnx::export_function(path, call, examples, {.input_names = inputs, .output_names = outputs, .state = state});
      });
}

}  // namespace warmfuse::python
