// New tensors, on the default device. warmfuse/_creation.py gives these PyTorch's keywords.

#include <algorithm>
#include <span>
#include <vector>

#include "binding.h"
#include "drawing.h"
#include "runtime/record/record.h"
#include "spelling.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/placement.h"

namespace warmfuse::python {

template <>
struct Spelling<nn::init::FanMode> {
  static constexpr std::string_view option = "mode";
  static constexpr std::array names = {std::pair("fan_in", nn::init::FanMode::FanIn),
                                       std::pair("fan_out", nn::init::FanMode::FanOut)};
};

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

void bind_init(nb::module_& init) {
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
  nb::module_ init = core.def_submodule("init");
  bind_init(init);
}

}  // namespace warmfuse::python
