#include <span>

#include "binding.h"
#include "runtime/record/record.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

using Reshaping = Tensor (*)(const Tensor&, const Shape&);
using MaybeInt = std::optional<std::int64_t>;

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

void bind_arrangements(Ops& ops) {
  using Joining = Tensor (*)(const Tensors&);
  using Positions = std::vector<std::int64_t>;
  ops.def("movedim", &movedim, "source"_a, "destination"_a, records);
  ops.def("diagonal", &diagonal, "offset"_a = 0, "dim1"_a = 0, "dim2"_a = 1, records);
  ops.def("diag_embed", &diag_embed, "offset"_a = 0, "dim1"_a = -2, "dim2"_a = -1, records);
  ops.def("diag", &diag, "diagonal"_a = 0, records);
  ops.def("rot90", &rot90, "k"_a = 1, "dims"_a = nb::make_tuple(0, 1), records);
  ops.module.def("tile", &tile, "input"_a, "dims"_a, records);
  bind_sized_method(ops.tensor, "tile", tile, "dims");
  bind_sized_method(ops.tensor, "sum_to_size", sum_to_size, "size");
  ops.tensor.def("unfold", &Tensor::unfold, "dimension"_a, "size"_a, "step"_a, records);
  ops.def(
      "tensor_split",
      [](const Tensor& input, const Tensor& at, std::int64_t dim) {
        if (is_floating(at.dtype()) || at.dim() > 1) fail("tensor_split: cannot split at {}{}", at.dtype(), at.shape());
        return at.dim() == 0 ? tensor_split(input, at.item<std::int64_t>(), dim)
                             : tensor_split(input, at.to_vector<std::int64_t>(), dim);
      },
      "tensor_indices_or_sections"_a, "dim"_a = 0, waits);
  ops.def("tensor_split", nb::overload_cast<const Tensor&, std::int64_t, std::int64_t>(&tensor_split), "sections"_a,
          "dim"_a = 0, records);
  ops.def("tensor_split", nb::overload_cast<const Tensor&, const Positions&, std::int64_t>(&tensor_split), "indices"_a,
          "dim"_a = 0, records);
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Joining>>{{"hstack", hstack},
                                                              {"vstack", vstack},
                                                              {"dstack", dstack},
                                                              {"column_stack", column_stack},
                                                              {"_block_diag", block_diag},
                                                              {"_cartesian_prod", cartesian_prod}}) {
    ops.module.def(name, function, "tensors"_a, records);
  }
  // warmfuse/_functions.py gives these their tensors one by one.
  ops.module.def("_broadcast_tensors", &broadcast_tensors, "tensors"_a, records);
  ops.module.def("_meshgrid", &meshgrid, "tensors"_a, "xy"_a, records);
  ops.module.def("_atleast_1d", &atleast_1d, "input"_a, records);
  ops.module.def("_atleast_2d", &atleast_2d, "input"_a, records);
  ops.module.def("_atleast_3d", &atleast_3d, "input"_a, records);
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

  ops.tensor.def(
      "_slice",
      [](const Tensor& self, std::int64_t dim, std::int64_t start, std::int64_t end, std::int64_t step) {
        return slice(self, dim, start, end, step);
      },
      "dim"_a, "start"_a, "end"_a, "step"_a = 1, records);
  ops.def_function("split", &split, "tensor"_a, "split_size_or_sections"_a, "dim"_a = 0, records);
  ops.def_function("split", &split_with_sizes, "tensor"_a, "split_size_or_sections"_a, "dim"_a = 0, records);
  ops.tensor.def("split", &split, "split_size"_a, "dim"_a = 0, records);
  ops.tensor.def("split", &split_with_sizes, "split_size"_a, "dim"_a = 0, records);
  ops.def("split_with_sizes", &split_with_sizes, "split_sizes"_a, "dim"_a = 0, records);
  ops.def("chunk", &chunk, "chunks"_a, "dim"_a = 0, records);
  ops.def("unbind", &unbind, "dim"_a = 0, records);

  ops.def(
      "clone", [](const Tensor& input, nb::handle /*memory_format*/) { return clone(input); }, nb::kw_only(),
      "memory_format"_a = nb::none(), records);
  ops.tensor.def("_contiguous", &contiguous, records);
  ops.def("roll", &roll_all, "shifts"_a, "dims"_a = nb::none(), records);
  ops.def_function("cat", &cat, "tensors"_a, "dim"_a = 0, records);
  ops.def_function("stack", &stack, "tensors"_a, "dim"_a = 0, records);
  ops.def(
      "repeat_interleave",
      [](const Tensor& input, const Tensor& repeats, MaybeInt dim, MaybeInt output_size) {
        return repeat_interleave(dim ? input : input.flatten(), repeats, dim.value_or(0), output_size);
      },
      "repeats"_a, "dim"_a = nb::none(), nb::kw_only(), "output_size"_a = nb::none(), waits);
  ops.def(
      "repeat_interleave",
      [](const Tensor& input, std::int64_t repeats, MaybeInt dim, MaybeInt /*output_size*/) {
        return repeat_interleave(dim ? input : input.flatten(), repeats, dim.value_or(0));
      },
      "repeats"_a, "dim"_a = nb::none(), nb::kw_only(), "output_size"_a = nb::none(), records);
  ops.module.def(
      "repeat_interleave",
      [](const Tensor& repeats, MaybeInt output_size) {
        const DeviceScope beside(repeats.device());
        return repeat_interleave(arange(repeats.numel(), repeats.dtype()), repeats, 0, output_size);
      },
      "repeats"_a, nb::kw_only(), "output_size"_a = nb::none(), waits);
  ops.def("tril", &tril, "diagonal"_a = 0, records);
  ops.def("triu", &triu, "diagonal"_a = 0, records);
  bind_arrangements(ops);
}

}  // namespace warmfuse::python
