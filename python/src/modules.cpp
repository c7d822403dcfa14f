// What warmfuse.nn.Module needs of the engine.

#include <array>
#include <memory>

#include "binding.h"
#include "foreign.h"
#include "members.h"
#include "watched.h"

namespace warmfuse::python {
namespace {

// Users' modules and optimizers derive from several classes at once, and from abstract ones. nanobind's metaclass
// allows neither, so their bases are Python's ordinary types, which have one layout.
struct WatchedObject {
  PyObject head;
  ModuleBase native;
};

PyTypeObject* watched_type = nullptr;
PyTypeObject* module_type = nullptr;

ModuleBase* native_part(PyObject* object) { return &reinterpret_cast<WatchedObject*>(object)->native; }

PyObject* new_watched(PyTypeObject* type, PyObject* /*args*/, PyObject* /*kwargs*/) noexcept {
  // `object` refuses an abstract class.
  static const auto new_object = reinterpret_cast<newfunc>(PyType_GetSlot(&PyBaseObject_Type, Py_tp_new));
  PyObject* const self = new_object(type, nb::tuple().ptr(), nullptr);
  if (self != nullptr) std::construct_at(native_part(self));
  return self;
}

void delete_watched(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  std::destroy_at(native_part(self));
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  nb::handle(type).dec_ref();
}

PyObject* get_watched_attribute(PyObject* self, PyObject* name) {
  native_part(self)->version.watch();
  return PyObject_GenericGetAttr(self, name);
}

PyTypeObject* add_watched_type(nb::module_& core, const char* name, PyTypeObject* base) {
  std::array slots = {PyType_Slot{.slot = Py_tp_new, .pfunc = reinterpret_cast<void*>(new_watched)},
                      PyType_Slot{.slot = Py_tp_dealloc, .pfunc = reinterpret_cast<void*>(delete_watched)},
                      PyType_Slot{.slot = Py_tp_getattro, .pfunc = reinterpret_cast<void*>(get_watched_attribute)},
                      PyType_Slot{}};
  PyType_Spec spec = {.name = name,
                      .basicsize = sizeof(WatchedObject),
                      .itemsize = 0,
                      .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                      .slots = slots.data()};
  PyObject* const type = PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(base));
  if (type == nullptr) throw nb::python_error();
  core.attr(nb::getattr(type, "__name__")) = nb::steal(type);
  return reinterpret_cast<PyTypeObject*>(type);
}

template <class Function, class... Extra>
void add_method(PyTypeObject* type, const char* name, const Function& function, const Extra&... extra) {
  nb::cpp_function_def(function, nb::scope(type), nb::name(name), nb::is_method(), extra...);
}

template <class Get, class Set>
void add_property(PyTypeObject* type, const char* name, const Get& get, const Set& set) {
  nb::setattr(type, name,
              nb::handle(&PyProperty_Type)(nb::cpp_function(get, nb::is_method()),
                                           nb::cpp_function(set, nb::is_method()), nb::none(), ""));
}

nb::object call_in_module(const PythonModule& module, nb::handle forward, const nb::tuple& given,
                          const nb::dict& named) {
  const nb::tuple args = adopted(given);
  const nb::dict kwargs = adopted(named);
  std::optional<runtime::OriginScope> origin;
  if (!module.native->path.empty()) origin.emplace(module.native->label);
  if (!module.native->is_hooked) return call_python(forward, args, kwargs);
  return call_python(nb::getattr(module.object, "_call_with_hooks"), nb::make_tuple(args, kwargs));
}

}  // namespace

Watched* watched_in(nb::handle object) noexcept {
  return PyObject_TypeCheck(object.ptr(), watched_type) != 0 ? native_part(object.ptr()) : nullptr;
}

ModuleBase* module_in(nb::handle object) noexcept {
  return PyObject_TypeCheck(object.ptr(), module_type) != 0 ? native_part(object.ptr()) : nullptr;
}

void bind_modules(nb::module_& core) {
  watched_type = add_watched_type(core, "warmfuse._core.Watched", nullptr);
  module_type = add_watched_type(core, "warmfuse._core.ModuleBase", watched_type);
  add_method(watched_type, "_note_change", [](nb::handle self) {
    Watched* const watched = watched_in(self);
    if (watched == nullptr) throw nb::type_error("expected a module or an optimizer");
    watched->version.set(watched->version.get() + 1);
  });
  add_property(
      module_type, "training", [](const PythonModule& self) { return self.native->training.get() != 0; },
      [](const PythonModule& self, bool training) { self.native->training.set(training ? 1 : 0); });
  add_property(
      module_type, "_module_path", [](const PythonModule& self) { return self.native->path; },
      [](const PythonModule& self, const std::string& path) {
        self.native->label = ir::intern(path);
        self.native->path = path;
      });
  add_method(module_type, "_mark_hooked",
             [](const PythonModule& self, bool is_hooked) { self.native->is_hooked = is_hooked; });
  add_method(module_type, "_call", &call_in_module,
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
