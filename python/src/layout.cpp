#include <span>

#include "binding.h"
#include "runtime/record/record.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

using Reshaping = Tensor (*)(const Tensor&, const Shape&);
using MaybeInt = std::optional<std::int64_t>;

/// `x[i, j]` for Python's own integers. A model that takes one example at a time does little else, and
/// warmfuse/_indexing.py would take longer than the ops. None for any other index, and for one that is out of range.
MaybeTensor at_plain_index(const Tensor& x, nb::handle index) {
  PyObject* single = index.ptr();
  const std::span<PyObject*> items = PyTuple_CheckExact(single)
                                         ? std::span(PySequence_Fast_ITEMS(single), PyTuple_GET_SIZE(single))
                                         : std::span(&single, 1);
  if (items.empty() || std::ssize(items) > x.dim()) return std::nullopt;
  Shape positions;
  for (PyObject* const item : items) {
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

/// `x.name(2, 3)`, `x.name((2, 3))` and `x.name(keyword=(2, 3))`.
void bind_sized_method(TensorClass& tensor, const char* name, Reshaping function, const char* keyword) {
  tensor.def(name, function, nb::arg(keyword), records);
  tensor.def(
      name,
      [=](const Tensor& self, const nb::args& sizes) {
        const Shape shape = shape_from_arguments(name, sizes);
        const UnlockedToRun unlocked;
        return function(self, shape);
      },
      nb::sig(fmt::format("def {}(self, *{}: int) -> Tensor", name, keyword).c_str()));
}

Tensor roll_all(const Tensor& input, const Dims& shifts, const Dims& dims) {
  return runtime::record([&] {
    if (dims.empty() && shifts.size() == 1) return roll(input.flatten(), shifts[0], 0).reshape(input.shape()).clone();
    if (shifts.size() != dims.size() || dims.empty())
      fail("roll: the shifts {} do not match the dimensions {}", Shape(shifts), Shape(dims));
    Tensors rolled = {input};
    for (int i = 0; i < dims.size(); ++i) rolled.push_back(roll(rolled.back(), shifts[i], dims[i]));
    return rolled.back();
  });
}

}  // namespace

void bind_layout(Ops& ops) {
  const Reshaping flipped = [](const Tensor& input, const Shape& dims) { return flip(input, dims); };
  ops.module.def("reshape", &reshape, "input"_a, "shape"_a, records);
  ops.module.def("permute", &permute, "input"_a, "dims"_a, records);
  ops.module.def("flip", flipped, "input"_a, "dims"_a, records);
  ops.def("broadcast_to", &expand, "size"_a, records);
  bind_sized_method(ops.tensor, "reshape", reshape, "shape");
  bind_sized_method(ops.tensor, "view", view, "size");
  bind_sized_method(ops.tensor, "permute", permute, "dims");
  bind_sized_method(ops.tensor, "expand", expand, "size");
  bind_sized_method(ops.tensor, "repeat", repeat, "repeats");
  bind_sized_method(ops.tensor, "flip", flipped, "dims");

  ops.def("flatten", &flatten, "start_dim"_a = 0, "end_dim"_a = -1, records);
  ops.def("unflatten", &unflatten, "dim"_a, "sizes"_a, records);
  ops.def(
      "squeeze",
      [](const Tensor& input, const std::optional<Dims>& dim) {
        return dim && dim->empty() ? input.view(input.shape()) : squeeze(input, dim.value_or(Dims()));
      },
      "dim"_a = nb::none(), records);
  ops.def("unsqueeze", &unsqueeze, "dim"_a, records);
  ops.def("transpose", &transpose, "dim0"_a, "dim1"_a, records);
  ops.def("t", &t, records);
  ops.def("narrow", &narrow, "dim"_a, "start"_a, "length"_a, records);
  ops.def("select", &select, "dim"_a, "index"_a, records);
  ops.tensor.def("_at_plain_index", &at_plain_index, "index"_a.none());
  ops.tensor.def(
      "_slice",
      [](const Tensor& self, std::int64_t dim, std::int64_t start, std::int64_t end, std::int64_t step) {
        return slice(self, dim, start, end, step);
      },
      "dim"_a, "start"_a, "end"_a, "step"_a = 1, records);
  ops.module.def("split", &split, "tensor"_a, "split_size_or_sections"_a, "dim"_a = 0, records);
  ops.module.def("split", &split_with_sizes, "tensor"_a, "split_size_or_sections"_a, "dim"_a = 0, records);
  ops.tensor.def("split", &split, "split_size"_a, "dim"_a = 0, records);
  ops.tensor.def("split", &split_with_sizes, "split_size"_a, "dim"_a = 0, records);
  ops.def("split_with_sizes", &split_with_sizes, "split_sizes"_a, "dim"_a = 0, records);
  ops.def("chunk", &chunk, "chunks"_a, "dim"_a = 0, records);
  ops.def("unbind", &unbind, "dim"_a = 0, records);

  ops.def("clone", &clone, records);
  ops.tensor.def("_contiguous", &contiguous, records);
  ops.def("roll", &roll_all, "shifts"_a, "dims"_a = nb::none(), records);
  ops.module.def("cat", &cat, "tensors"_a, "dim"_a = 0, records);
  ops.module.def("stack", &stack, "tensors"_a, "dim"_a = 0, records);
  ops.def(
      "repeat_interleave",
      [](const Tensor& input, std::int64_t repeats, MaybeInt dim) {
        return repeat_interleave(dim ? input : input.flatten(), repeats, dim.value_or(0));
      },
      "repeats"_a, "dim"_a = nb::none(), records);
  ops.def("tril", &tril, "diagonal"_a = 0, records);
  ops.def("triu", &triu, "diagonal"_a = 0, records);
}

void bind_indexing(Ops& ops) {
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
        const auto found = [&] {
          const Unlocked unlocked;
          return as_tuple ? nonzero(input.dim() == 0 ? input.flatten() : input).unbind(1) : Tensors{nonzero(input)};
        }();
        return nb::borrow<nb::any>(as_tuple ? nb::tuple(nb::cast(found)) : nb::cast(Tensor(found[0])));
      },
      nb::kw_only(), "as_tuple"_a);
  ops.def("masked_select", &masked_select, "mask"_a, waits);
}

}  // namespace warmfuse::python
