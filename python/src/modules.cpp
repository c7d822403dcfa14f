// What warmfuse.nn.Module needs of the engine.

#include "binding.h"
#include "foreign.h"
#include "members.h"
#include "watched.h"

namespace warmfuse::python {
namespace {

PyObject* get_watched_attribute(PyObject* self, PyObject* name) {
  if (nb::inst_ready(self)) nb::inst_ptr<Watched>(self)->version.watch();
  return PyObject_GenericGetAttr(self, name);
}

nb::object call_in_module(nb::pointer_and_handle<ModuleBase> module, nb::handle forward, const nb::tuple& given,
                          const nb::dict& named) {
  const nb::tuple args = adopted(given);
  const nb::dict kwargs = adopted(named);
  std::optional<runtime::OriginScope> origin;
  if (!module.p->path.empty()) origin.emplace(module.p->label);
  if (module.p->is_hooked) return call_python(nb::getattr(module.h, "_call_with_hooks"), nb::make_tuple(args, kwargs));
  return call_python(forward, args, kwargs);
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
          "_module_path", [](const ModuleBase& self) { return self.path; },
          [](ModuleBase& self, const std::string& path) {
            self.label = ir::intern(path);
            self.path = path;
          })
      .def("_mark_hooked", [](ModuleBase& self, bool is_hooked) { self.is_hooked = is_hooked; })
      .def("_call", &call_in_module,
           nb::sig("def _call(self, forward: object, args: object, kwargs: object, /) -> typing.Any"));
  nb::class_<Members>(core, "Members")
      .def(nb::init<const NamedTensors&>())
      .def(nb::init<const NamedTensors&, const NamedTensors&>())
      .def("tensors", &Members::tensors)
      .def(
          "load_state_dict",
          [](Members& self, const NamedTensors& state, bool strict) { self.load_state_dict(state, strict); }, waits)
      .def(
          "to", [](Members& self, DType dtype) { self.to(dtype); }, waits)
      .def("to", [](Members& self, Device device) { self.to(device); }, waits);
}

}  // namespace warmfuse::python
