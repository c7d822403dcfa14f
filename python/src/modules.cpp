// What warmfuse.nn.Module and warmfuse.optim need of the engine, and the files that hold their state.

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <deque>
#include <map>

#include "binding.h"
#include "warmfuse/checkpoint.h"
#include "watched.h"

namespace warmfuse::python {
namespace {

PyObject* get_watched_attribute(PyObject* self, PyObject* name) {
  if (nb::inst_ready(self)) nb::inst_ptr<Watched>(self)->version.watch();
  return PyObject_GenericGetAttr(self, name);
}

struct ModuleBase : Watched {
  runtime::Tracked training{"a module's training mode", 1.0};
  std::string path;
  ir::Label label = 0;
};

nb::object call_in_module(const ModuleBase& module, nb::handle forward, const nb::tuple& args, const nb::dict& kwargs) {
  std::optional<runtime::OriginScope> origin;
  if (!module.path.empty()) origin.emplace(module.label);
  return call_python(forward, args, kwargs);
}

/// A Python module's tensors as a module of the C++ API, for the length of one operation on all of them.
class Members : public nn::Module {
 public:
  Members() = default;
  explicit Members(const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) add(name, tensor);
  }

  /// What each slot holds now.
  NamedTensors tensors() const {
    NamedTensors result;
    for (const auto& [name, slot] : named_) result.emplace_back(name, *slot);
    return result;
  }

 private:
  Tensor* add(const std::string& name, const Tensor& tensor) {
    const std::size_t dot = name.find('.');
    Tensor* slot = nullptr;
    if (dot == std::string::npos) {
      slot = &own_.emplace_back();
      register_buffer(name, *slot);  // While it is empty, as that would pin it anew.
      *slot = tensor;
    } else {
      const auto [child, is_new] = below_.try_emplace(name.substr(0, dot));
      if (is_new) register_module(child->first, child->second = std::make_shared<Members>());
      slot = child->second->add(name.substr(dot + 1), tensor);
    }
    return named_.emplace_back(name, slot).second;
  }

  std::deque<Tensor> own_;
  std::map<std::string, std::shared_ptr<Members>> below_;
  std::vector<std::pair<std::string, Tensor*>> named_;
};

template <class Rule, class Options, class... Values>
void bind_rule(nb::module_& core, const char* name) {
  nb::class_<Rule, optim::Optimizer>(core, name)
      .def(
          "__init__",
          [](Rule* self, const Tensors& parameters, Values... values) {
            new (self) Rule(parameters, Options{values...});
          },
          waits)
      .def(
          "add_param_group",
          [](Rule& self, const Tensors& parameters, Values... values) {
            self.add_param_group(parameters, Options{values...});
          },
          waits);
}

}  // namespace

void bind_modules(nb::module_& core) {
  static const std::array slots = {
      PyType_Slot{.slot = Py_tp_getattro, .pfunc = reinterpret_cast<void*>(get_watched_attribute)}, PyType_Slot{}};
  nb::class_<Watched>(core, "Watched", nb::type_slots(slots.data()))
      .def(nb::init<>())
      .def("_note_change", [](Watched& self) { self.version.set(self.version.get() + 1); });
  nb::class_<ModuleBase, Watched>(core, "ModuleBase")
      .def(nb::init<>())
      .def_prop_rw(
          "training", [](const ModuleBase& self) { return self.training.get() != 0; },
          [](ModuleBase& self, bool training) { self.training.set(training ? 1 : 0); })
      .def_prop_rw(
          "_path", [](const ModuleBase& self) { return self.path; },
          [](ModuleBase& self, const std::string& path) {
            self.label = ir::intern(path);
            self.path = path;
          })
      .def("_call", &call_in_module,
           nb::sig("def _call(self, forward: object, args: object, kwargs: object, /) -> typing.Any"));
  nb::class_<Members>(core, "Members")
      .def(nb::init<const NamedTensors&>())
      .def("tensors", &Members::tensors)
      .def(
          "load_state_dict",
          [](Members& self, const NamedTensors& state, bool strict) { self.load_state_dict(state, strict); }, waits)
      .def(
          "to", [](Members& self, DType dtype) { self.to(dtype); }, waits)
      .def("to", [](Members& self, Device device) { self.to(device); }, waits);
}

void bind_optimizers(nb::module_& core) {
  using optim::Optimizer;
  using Betas = std::array<double, 2>;
  nb::class_<Optimizer>(core, "Optimizer")
      .def("step", &Optimizer::step, records)
      .def("zero_grad", &Optimizer::zero_grad)
      .def("lr", &Optimizer::lr, waits)
      .def("set_lr", nb::overload_cast<double, std::size_t>(&Optimizer::set_lr), records)
      .def("hyperparameter", &Optimizer::hyperparameter)
      .def("set_hyperparameter", &Optimizer::set_hyperparameter)
      .def("state_dict", &Optimizer::state_dict, records)
      .def("load_state_dict", &Optimizer::load_state_dict, waits);
  bind_rule<optim::SGD, optim::SGDOptions, double, double, double, double, bool>(core, "SGD");
  bind_rule<optim::Adam, optim::AdamOptions, double, Betas, double, double>(core, "Adam");
  bind_rule<optim::AdamW, optim::AdamWOptions, double, Betas, double, double>(core, "AdamW");
  core.def("clip_grad_norm_", &optim::clip_grad_norm_, records);
  core.def("clip_grad_value_", &optim::clip_grad_value_, records);
}

void bind_files(nb::module_& core) {
  using Path = std::filesystem::path;
  using Metadata = std::map<std::string, std::string>;
  core.def(
      "load_safetensors",
      [](const Path& path) {
        TensorFile file = load_safetensors(path);
        return std::pair(std::move(file.tensors), std::move(file.metadata));
      },
      waits);
  core.def(
      "save_safetensors",
      [](const Path& path, const NamedTensors& tensors, const Metadata& metadata) {
        save_safetensors(path, {.tensors = tensors, .metadata = metadata});
      },
      waits);
  core.def(
      "save_checkpoint",
      [](const Path& path, const Members& model, const optim::Optimizer& optimizer, const Metadata& metadata) {
        save_checkpoint(path, model, optimizer, metadata);
      },
      waits);
  core.def(
      "load_checkpoint",
      [](const Path& path, Members& model, optim::Optimizer& optimizer) {
        return load_checkpoint(path, model, optimizer);
      },
      waits);
}

}  // namespace warmfuse::python
