// Dtypes, devices, and the conversion of plain arguments and results.

#include <array>

#include "binding.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

constexpr std::array<const char*, 8> dtype_names = {"bool",    "uint8",    "int32",   "int64",
                                                    "float16", "bfloat16", "float32", "float64"};

std::optional<Scalar> builtin_scalar(PyObject* object) {
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (PyBool_Check(object)) return object == Py_True;
  if (!PyLong_Check(object)) return {};
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional<Scalar>(value) : std::nullopt;
}

/// `sys.modules`.
PyObject* imported_modules = nullptr;

/// It does not import NumPy: there is no such scalar until something else has.
bool is_numpy_scalar(PyObject* object) {
  static constinit PyTypeObject* generic = nullptr;
  if (generic == nullptr) {
    static PyObject* const name = PyUnicode_InternFromString("numpy");
    PyObject* const numpy = PyDict_GetItem(imported_modules, name);
    if (numpy == nullptr) return false;
    nb::object found = nb::getattr(numpy, "generic", nb::none());  // Its import may be under way.
    if (!found.is_type()) return false;
    generic = reinterpret_cast<PyTypeObject*>(found.release().ptr());
  }
  return PyObject_TypeCheck(object, generic) != 0;
}

PyObject* size_type = nullptr;

/// A tuple with `numel`, whose slices have that too. Written in Python, it would slow every `x.shape[0]`.
void bind_size(nb::module_& core) {
  const binaryfunc subscript = [](PyObject* self, PyObject* key) {
    static const auto of_tuple = reinterpret_cast<binaryfunc>(PyType_GetSlot(&PyTuple_Type, Py_mp_subscript));
    const nb::object part = nb::steal(of_tuple(self, key));
    return part.is_valid() && PySlice_Check(key) ? PyObject_CallFunctionObjArgs(size_type, part.ptr(), nullptr)
                                                 : part.inc_ref().ptr();
  };
  std::array<PyType_Slot, 3> slots = {
      {{Py_tp_base, &PyTuple_Type}, {Py_mp_subscript, reinterpret_cast<void*>(subscript)}, {}}};
  PyType_Spec spec = {
      .name = "warmfuse._core.Size", .basicsize = 0, .itemsize = 0, .flags = Py_TPFLAGS_DEFAULT, .slots = slots.data()};
  size_type = PyType_FromSpec(&spec);
  if (size_type == nullptr) throw nb::python_error();
  core.attr("Size") = nb::handle(size_type);
  nb::cpp_function_def([](nb::handle self) { return nb::module_::import_("math").attr("prod")(self); },
                       nb::scope(size_type), nb::name("numel"), nb::is_method());
}

/// An integer, or a tensor of one, which is read.
std::optional<std::int64_t> size_from(nb::handle object) {
  const std::optional<Scalar> number = scalar_from(object);
  if (number) return number->kind() == DType::Int64 ? std::optional(number->integer()) : std::nullopt;
  if (!nb::isinstance<Tensor>(object)) return {};
  const std::int64_t size = PyNumber_AsSsize_t(object.ptr(), nullptr);
  if (PyErr_Occurred() == nullptr) return size;
  PyErr_Clear();
  return {};
}

void bind_dtype(nb::module_& core) {
  nb::enum_<DType> dtype(core, "DType", "The type of a tensor's elements.");
  const auto name = [](DType self) {
    return std::string("warmfuse.") + dtype_names.at(static_cast<std::size_t>(self));
  };
  dtype.def_prop_ro("is_floating_point", &is_floating)
      .def_prop_ro("itemsize", &size_of)
      .def("__repr__", name)
      .def("__str__", name);
  for (std::size_t i = 0; i < dtype_names.size(); ++i) dtype.value(dtype_names.at(i), static_cast<DType>(i));
}

void bind_device(nb::module_& core) {
  nb::class_<Device>(core, "Device", R"(Where a tensor's elements are: "cpu", "cuda" or "cuda:N".)")
      .def(nb::init_implicit<std::string_view>(), "name"_a)
      .def(nb::init<Device>(), "device"_a)
      .def(
          "__init__",
          [](Device* self, std::string_view type, int index) { new (self) Device(fmt::format("{}:{}", type, index)); },
          "type"_a, "index"_a)
      .def_prop_ro("type", [](Device self) { return self.is_cpu() ? "cpu" : "cuda"; })
      .def_prop_ro("index", [](Device self) { return self.is_cpu() ? std::nullopt : std::optional(self.index()); })
      .def(
          "__eq__",
          [](Device self, nb::handle other) {
            return nb::isinstance<Device>(other) && self == nb::cast<Device>(other);
          },
          "other"_a.none())
      .def("__hash__", [](Device self) { return self.index() + 1; })
      .def("__reduce__",
           [](Device self) { return nb::make_tuple(nb::type<Device>(), nb::make_tuple(to_string(self))); })
      .def("__str__", [](Device self) { return to_string(self); })
      .def("__repr__", [](Device self) { return fmt::format("device('{}')", self); });
}

}  // namespace

std::optional<Scalar> scalar_from(nb::handle object) noexcept {
  if (const std::optional<Scalar> scalar = builtin_scalar(object.ptr())) return scalar;
  if (!is_numpy_scalar(object.ptr())) return {};
  const nb::object item = nb::steal(PyObject_CallMethod(object.ptr(), "item", nullptr));
  if (item.is_valid()) return builtin_scalar(item.ptr());
  PyErr_Clear();
  return {};
}

bool shape_from(nb::handle object, Shape& shape) noexcept {
  if (!PyTuple_Check(object.ptr()) && !PyList_Check(object.ptr())) return false;
  shape = {};  // One caster serves all the items of a list.
  const auto item = PyList_Check(object.ptr()) ? PyList_GetItem : PyTuple_GetItem;
  for (Py_ssize_t i = 0; i < Py_SIZE(object.ptr()); ++i) {
    const std::optional<std::int64_t> size = size_from(item(object.ptr(), i));
    if (!size || shape.size() == max_rank) return false;
    shape.push_back(*size);
  }
  return true;
}

bool is_size(nb::handle object) { return object.type().ptr() == size_type; }

nb::typed<nb::tuple, int, nb::ellipsis> size_object(const Tensor& tensor) {
  return nb::borrow<nb::tuple>(nb::handle(size_type)(tensor.shape()));
}

Shape shape_from_arguments(const char* op, const nb::args& sizes) {
  Shape shape;
  const bool is_nested = sizes.size() == 1 && !scalar_from(sizes[0]) && !nb::isinstance<Tensor>(sizes[0]);
  if (!shape_from(is_nested ? nb::handle(sizes[0]) : nb::handle(sizes), shape)) {
    throw nb::type_error(
        fmt::format("{}: expected at most {} integers, got {}", op, max_rank, nb::repr(sizes).c_str()).c_str());
  }
  return shape;
}

void bind_values(nb::module_& core) {
  imported_modules = nb::getattr(nb::module_::import_("sys"), "modules").release().ptr();
  bind_size(core);
  bind_dtype(core);
  bind_device(core);
}

}  // namespace warmfuse::python

namespace nanobind::detail {

handle type_caster<warmfuse::ValuesAndIndices>::from_cpp(const warmfuse::ValuesAndIndices& both, rv_policy /*policy*/,
                                                         cleanup_list* /*cleanup*/) noexcept {
  try {
    const object type = module_::import_("warmfuse._results").attr("ValuesAndIndices");
    return type(warmfuse::Tensor(both.values), warmfuse::Tensor(both.indices)).release();
  } catch (python_error& error) {
    error.restore();
    return {};
  }
}

bool type_caster<warmfuse::NamedTensors>::from_python(handle source, std::uint32_t /*flags*/,
                                                      cleanup_list* /*cleanup*/) noexcept {
  if (!isinstance<dict>(source)) return false;
  for (const auto [key, item] : borrow<dict>(source)) {
    std::string name;
    if (!try_cast(key, name) || !isinstance<warmfuse::Tensor>(item) || !inst_ready(item)) return false;
    value.emplace_back(std::move(name), *inst_ptr<warmfuse::Tensor>(item));
  }
  return true;
}

handle type_caster<warmfuse::NamedTensors>::from_cpp(const warmfuse::NamedTensors& tensors, rv_policy /*policy*/,
                                                     cleanup_list* /*cleanup*/) noexcept {
  try {
    dict result;
    for (const auto& [name, tensor] : tensors) result[nanobind::cast(name)] = warmfuse::Tensor(tensor);
    return result.release();
  } catch (python_error& error) {
    error.restore();
    return {};
  }
}

}  // namespace nanobind::detail
