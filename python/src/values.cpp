// Dtypes, devices, and the conversion of plain arguments and results.

#include <array>

#include "binding.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

constexpr std::array<const char*, 8> dtype_names = {"bool",    "uint8",    "int32",   "int64",
                                                    "float16", "bfloat16", "float32", "float64"};

std::optional<Scalar> builtin_scalar(PyObject* object) {
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyBool_Check(object)) return object == Py_True;
  if (!PyLong_Check(object)) return {};
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional<Scalar>(value) : std::nullopt;
}

bool is_numpy_scalar(PyObject* object) {
  for (const PyTypeObject* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
    if (std::string_view(type->tp_name) == "numpy.generic") return true;
  }
  return false;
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
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object.ptr()); ++i) {
    const std::optional<Scalar> size = scalar_from(PySequence_Fast_GET_ITEM(object.ptr(), i));
    if (!size || size->kind() != DType::Int64 || shape.size() == max_rank) return false;
    shape.push_back(size->integer());
  }
  return true;
}

Shape shape_from_arguments(const char* op, const nb::args& sizes) {
  Shape shape;
  const bool is_nested = sizes.size() == 1 && !scalar_from(sizes[0]);
  if (!shape_from(is_nested ? nb::handle(sizes[0]) : nb::handle(sizes), shape)) {
    throw nb::type_error(
        fmt::format("{}: expected at most {} integers, got {}", op, max_rank, nb::repr(sizes).c_str()).c_str());
  }
  return shape;
}

void bind_values(nb::module_& core) {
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
