#include "foreign.h"

#include <algorithm>

#include "binding.h"

namespace warmfuse::python {

bool is_foreign(nb::handle object) noexcept {
  static PyObject* const protocol = PyUnicode_InternFromString("__dlpack__");
  PyObject* const plain = object.ptr();
  if (object.is_none() || PyFloat_Check(plain) || PyLong_Check(plain) || nb::isinstance<Tensor>(object)) return false;
  return PyObject_HasAttr(object.type().ptr(), protocol) != 0 && !scalar_from(object);
}

nb::object adopted(nb::handle object) {
  if (!is_foreign(object)) return nb::borrow(object);
  return call_python(nb::module_::import_("warmfuse._dlpack").attr("adopt"), nb::make_tuple(object));
}

nb::tuple adopted(const nb::tuple& args) {
  if (std::none_of(args.begin(), args.end(), is_foreign)) return args;
  nb::list result;
  for (const nb::handle argument : args) result.append(adopted(argument));
  return nb::tuple(result);
}

nb::dict adopted(const nb::dict& kwargs) {
  bool has_foreign = false;
  for (const auto [name, argument] : kwargs) has_foreign = has_foreign || is_foreign(argument);
  if (!has_foreign) return kwargs;
  nb::dict result;
  for (const auto [name, argument] : kwargs) result[name] = adopted(argument);
  return result;
}

PyObject* try_to_adopt(nb::handle object) noexcept {
  if (!is_foreign(object)) return nullptr;
  try {
    return adopted(object).release().ptr();
  } catch (const nb::python_error&) {
    return nullptr;  // The call then fails for the type of its argument.
  }
}

}  // namespace warmfuse::python
