// New tensors, on the default device. warmfuse/_creation.py gives these PyTorch's keywords.

#include <algorithm>
#include <span>
#include <vector>

#include "binding.h"
#include "runtime/record/record.h"
#include "warmfuse/placement.h"

namespace warmfuse::python {

namespace {

/// The elements of nested lists, as long as those are all Python's own integers, or all its floats.
struct PlainLists {
  Shape shape;
  std::vector<std::int64_t> integers;
  std::vector<float> reals;

  bool read(PyObject* object, int depth) {
    const bool is_first = integers.empty() && reals.empty();
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
      const Py_ssize_t count = Py_SIZE(object);
      if (is_first && depth < max_rank) shape.push_back(count);
      if (count == 0 || depth >= shape.size() || shape[depth] != count) return false;
      const auto item = PyList_CheckExact(object) ? PyList_GetItem : PyTuple_GetItem;
      for (Py_ssize_t i = 0; i < count; ++i) {
        if (!read(item(object, i), depth + 1)) return false;
      }
      return true;
    }
    if (depth != shape.size()) return false;
    if (PyFloat_CheckExact(object)) {
      reals.push_back(static_cast<float>(PyFloat_AsDouble(object)));
      return integers.empty();
    }
    if (!PyLong_CheckExact(object)) return false;
    int overflow = 0;
    integers.push_back(PyLong_AsLongLongAndOverflow(object, &overflow));
    return overflow == 0 && reals.empty();
  }
};

/// A model that takes one example at a time makes a tensor of each word, and warmfuse/_lists.py would take longer for
/// that than the model's ops. None for anything but plain lists in their own dtype.
MaybeTensor from_plain_lists(nb::handle data, MaybeDType dtype) {
  PlainLists lists;
  if (!lists.read(data.ptr(), 0)) return std::nullopt;
  const DType own = lists.reals.empty() ? DType::Int64 : DType::Float32;
  if (dtype.value_or(own) != own) return std::nullopt;
  const Unlocked unlocked(!default_device().is_cpu());
  return from_bytes(
      lists.reals.empty() ? std::as_bytes(std::span(lists.integers)) : std::as_bytes(std::span(lists.reals)),
      lists.shape, own);
}

void bind_limits(nb::module_& core) {
  nb::class_<FloatInfo>(core, "finfo", "The limits of a floating dtype.")
      .def(
          "__init__", [](FloatInfo* self, DType dtype) { *self = finfo(dtype); }, "type"_a = DType::Float32)
      .def_ro("bits", &FloatInfo::bits)
      .def_ro("eps", &FloatInfo::eps)
      .def_ro("max", &FloatInfo::max)
      .def_ro("min", &FloatInfo::min)
      .def_ro("tiny", &FloatInfo::tiny)
      .def_ro("smallest_normal", &FloatInfo::tiny)
      .def_ro("resolution", &FloatInfo::resolution);
  nb::class_<IntegerInfo>(core, "iinfo", "The limits of a dtype of integers.")
      .def(
          "__init__", [](IntegerInfo* self, DType dtype) { *self = iinfo(dtype); }, "type"_a)
      .def_ro("bits", &IntegerInfo::bits)
      .def_ro("max", &IntegerInfo::max)
      .def_ro("min", &IntegerInfo::min);
}

}  // namespace

void bind_creation(nb::module_& core) {
  using std::int64_t;
  core.attr("max_rank") = max_rank;
  core.def("zeros", &zeros, "size"_a, "dtype"_a, records);
  core.def("ones", &ones, "size"_a, "dtype"_a, records);
  core.def("full", &full, "size"_a, "fill_value"_a, "dtype"_a, records);
  core.def("arange", nb::overload_cast<Scalar, Scalar, Scalar, MaybeDType>(&arange), "start"_a, "end"_a, "step"_a,
           "dtype"_a, records);
  core.def("linspace", &linspace, "start"_a, "end"_a, "steps"_a, "dtype"_a, records);
  core.def("eye", nb::overload_cast<int64_t, int64_t, DType>(&eye), "n"_a, "m"_a, "dtype"_a, records);
  core.def("logspace", &logspace, "start"_a, "end"_a, "steps"_a, "base"_a, "dtype"_a, records);
  core.def("tril_indices", &tril_indices, "row"_a, "col"_a, "offset"_a, waits);
  core.def("triu_indices", &triu_indices, "row"_a, "col"_a, "offset"_a, waits);
  bind_limits(core);
  core.def(
      "from_bytes",
      [](const nb::bytes& data, const Shape& size, DType dtype) {
        const std::span bytes(static_cast<const std::byte*>(data.data()), data.size());
        const Unlocked unlocked;
        return from_bytes(bytes, size, dtype);
      },
      "data"_a, "size"_a, "dtype"_a);
  core.def("from_plain_lists", &from_plain_lists, "data"_a.none(), "dtype"_a.none(),
           nb::sig("def from_plain_lists(data: object, dtype: DType | None) -> Tensor | None"));
}

}  // namespace warmfuse::python
