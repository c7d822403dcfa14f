#include "binding.h"
#include "runtime/record/record.h"
#include "spelling.h"

namespace warmfuse::python {

template <>
struct Spelling<ScatterReduction> {
  static constexpr std::string_view option = "reduce";
  static constexpr std::array names = {
      std::pair("sum", ScatterReduction::Sum), std::pair("prod", ScatterReduction::Prod),
      std::pair("mean", ScatterReduction::Mean), std::pair("amax", ScatterReduction::Amax),
      std::pair("amin", ScatterReduction::Amin)};
};

namespace {

Tensor scatter_with(const Tensor& input, std::int64_t dim, const Tensor& index, const Operand& source,
                    std::optional<std::string_view> reduce) {
  if (!reduce) return scatter(input, dim, index, source);
  if (reduce != "add" && reduce != "multiply")
    fail(R"(scatter: reduce is "{}", and must be "add" or "multiply")", *reduce);
  return runtime::record([&] {
    const Tensor values = source.is_tensor() ? source.tensor() : input.new_full(index.shape(), source.scalar());
    return scatter_reduce(input, dim, index, values, reduce == "add" ? ScatterReduction::Sum : ScatterReduction::Prod);
  });
}

void bind_scatters(Ops& ops) {
  for (const char* const keyword : {"src", "value"})
    ops.def("scatter", &scatter_with, "dim"_a, "index"_a, nb::arg(keyword), nb::kw_only(), "reduce"_a = nb::none(),
            records);
  const auto def_reducing = [&](const char* name, decltype(&scatter_reduce) function, const char* keyword) {
    ops.def(
        name,
        [=](const Tensor& input, std::int64_t dim, const Tensor& index, const Tensor& source, std::string_view reduce,
            bool include_self) {
          return function(input, dim, index, source, named<ScatterReduction>(name, reduce), include_self);
        },
        "dim"_a, "index"_a, nb::arg(keyword), "reduce"_a, nb::kw_only(), "include_self"_a = true, records);
  };
  def_reducing("scatter_reduce", scatter_reduce, "src");
  def_reducing("index_reduce", index_reduce, "source");
  ops.def("index_copy", &index_copy, "dim"_a, "index"_a, "source"_a, records);
  ops.def("index_fill", &index_fill, "dim"_a, "index"_a, "value"_a, records);
  ops.def("masked_scatter", &masked_scatter, "mask"_a, "source"_a, records);
}

/// A mask among the indices is read, and then the GIL is given up even in a compiled function.
template <class Function>
auto with_indices(const std::vector<MaybeTensor>& given, const Function& function) {
  Tensors indices;
  for (const MaybeTensor& index : given) indices.push_back(or_undefined(index));
  if (std::ranges::any_of(given, [](const MaybeTensor& index) { return index && index->dtype() <= DType::UInt8; })) {
    const Unlocked unlocked;
    return function(indices);
  }
  const UnlockedToRun unlocked;
  return function(indices);
}

/// `x[i, j]` for Python's own integers. A model that takes one example at a time does little else, and
/// warmfuse/_indexing.py would take longer than the ops. None for any other index, and for one that is out of range.
MaybeTensor at_plain_index(const Tensor& x, nb::handle index) {
  const bool is_tuple = PyTuple_CheckExact(index.ptr());
  const Py_ssize_t count = is_tuple ? Py_SIZE(index.ptr()) : 1;
  if (count == 0 || count > x.dim()) return std::nullopt;
  Shape positions;
  while (positions.size() < count) {
    PyObject* const item = is_tuple ? PyTuple_GetItem(index.ptr(), positions.size()) : index.ptr();
    const std::int64_t size = x.size(positions.size());
    std::int64_t position = 0;
    if (!PyLong_CheckExact(item) || !nb::try_cast(nb::handle(item), position) || position < -size || position >= size)
      return std::nullopt;
    positions.push_back(position);
  }
  const UnlockedToRun unlocked;
  MaybeTensor part = x;
  for (const std::int64_t position : positions) part.emplace(select(*part, 0, position));
  return part;
}

nb::typed<nb::tuple, Tensor, nb::ellipsis> nonzero_by_dimension(const Tensor& x) {
  const Tensors found = [&] {
    const Unlocked unlocked;
    return nonzero(atleast_1d(x)).unbind(1);
  }();
  return nb::tuple(nb::cast(found));
}

void bind_lookups(Ops& ops) {
  using Indices = std::vector<MaybeTensor>;
  ops.def("take", &take, "index"_a, records);
  ops.def("take_along_dim", &take_along_dim, "indices"_a, "dim"_a = nb::none(), records);
  ops.tensor.def("_at_plain_index", &at_plain_index, "index"_a.none());
  ops.tensor.def(
      "_index",
      [](const Tensor& self, const Indices& indices) {
        return with_indices(indices, [&](const Tensors& at) { return self.index(at); });
      },
      "indices"_a);
  ops.def(
      "index_put",
      [](const Tensor& input, const Indices& indices, const Tensor& values, bool accumulate) {
        return with_indices(indices, [&](const Tensors& at) { return index_put(input, at, values, accumulate); });
      },
      "indices"_a, "values"_a, "accumulate"_a = false);
  ops.tensor.def(
      "index_put_",
      [](const Tensor& self, const Indices& indices, const Tensor& values, bool accumulate) {
        return with_indices(indices, [&](const Tensors& at) { return &self.index_put_(at, values, accumulate); });
      },
      "indices"_a, "values"_a, "accumulate"_a = false, nb::rv_policy::none);
  ops.tensor.def("index_copy_", &Tensor::index_copy_, "dim"_a, "index"_a, "source"_a, records, nb::rv_policy::none);
}

}  // namespace

void bind_indexing(Ops& ops) {
  bind_scatters(ops);
  bind_lookups(ops);
  ops.def("gather", &gather, "dim"_a, "index"_a, records);
  ops.def("index_select", &index_select, "dim"_a, "index"_a, records);
  ops.def("scatter_add", &scatter_add, "dim"_a, "index"_a, "src"_a, records);
  ops.def(
      "index_add",
      [](const Tensor& input, std::int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha) {
        if (alpha.real() == 1 || source.dtype() != input.dtype()) return index_add(input, dim, index, source);
        const DType wide = ir::widened(input.dtype());
        return runtime::record(
            [&] { return index_add(input.to(wide), dim, index, source.to(wide) * alpha).to(input.dtype()); });
      },
      "dim"_a, "index"_a, "source"_a, nb::kw_only(), "alpha"_a = 1, records);
  // These are always stable, and always sorted.
  ops.def(
      "sort",
      [](const Tensor& input, std::int64_t dim, bool descending, bool /*stable*/) {
        return sort(input, dim, descending);
      },
      "dim"_a = -1, "descending"_a = false, nb::kw_only(), "stable"_a = false, records);
  ops.def(
      "argsort",
      [](const Tensor& input, std::int64_t dim, bool descending, bool /*stable*/) {
        return argsort(input, dim, descending);
      },
      "dim"_a = -1, "descending"_a = false, nb::kw_only(), "stable"_a = false, records);
  ops.def(
      "topk",
      [](const Tensor& input, std::int64_t k, std::int64_t dim, bool largest, bool /*sorted*/) {
        return topk(input, k, dim, largest);
      },
      "k"_a, "dim"_a = -1, "largest"_a = true, "sorted"_a = true, records);
  ops.def("nonzero", &nonzero, waits);
  ops.def(
      "nonzero",
      [](const Tensor& input, bool as_tuple) {
        if (as_tuple) return nb::borrow<nb::any>(nonzero_by_dimension(input));
        Tensor found = [&] {
          const Unlocked unlocked;
          return nonzero(input);
        }();
        return nb::borrow<nb::any>(nb::cast(std::move(found)));
      },
      nb::kw_only(), "as_tuple"_a);
  ops.module.def("where", &nonzero_by_dimension, "condition"_a);
  ops.def("masked_select", &masked_select, "mask"_a, waits);
}

}  // namespace warmfuse::python
