#pragma once

#include <nanobind/nanobind.h>

// Other libraries' arrays as arguments. warmfuse/_dlpack.py converts them.
namespace warmfuse::python {

/// Whether it is an array of another library's.
bool is_foreign(nanobind::handle object) noexcept;
/// A tensor in the memory of such an array. Anything else, and an array that no tensor can hold, stays as it is.
nanobind::object adopted(nanobind::handle object);
/// The same for each argument of a call, but not for what those contain.
nanobind::tuple adopted(const nanobind::tuple& args);
nanobind::dict adopted(const nanobind::dict& kwargs);
/// For a caster: a new reference to the adopted array, or null.
PyObject* try_to_adopt(nanobind::handle object) noexcept;

}  // namespace warmfuse::python
