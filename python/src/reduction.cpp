#include <utility>

#include "binding.h"
#include "rounding.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

using Reduce = Tensor (*)(const Tensor&, const Dims&, bool);
using Spread = Tensor (*)(const Tensor&, const Dims&, double, bool);

void bind_with_dtype(Ops& ops, const char* name, Reduce function) {
  ops.def(
      name,
      [=](const Tensor& input, const Dims& dim, bool keepdim, MaybeDType dtype) {
        return computed_as(dtype, input, [&](const Tensor& x) { return function(x, dim, keepdim); });
      },
      "dim"_a = nb::none(), "keepdim"_a = false, nb::kw_only(), "dtype"_a = nb::none(), records);
}

void bind_spread(Ops& ops, const char* name, Spread function) {
  ops.def(
      name,
      [=](const Tensor& input, const Dims& dim, std::optional<bool> unbiased, bool keepdim,
          std::optional<double> correction) {
        if (unbiased && correction) fail("{}: give either unbiased or correction", name);
        return function(input, dim, correction.value_or(unbiased == false ? 0 : 1), keepdim);
      },
      "dim"_a = nb::none(), "unbiased"_a = nb::none(), "keepdim"_a = false, nb::kw_only(), "correction"_a = nb::none(),
      records);
}

void bind_extreme(Ops& ops, const char* name, Tensor (*of_all)(const Tensor&),
                  ValuesAndIndices (*along)(const Tensor&, std::int64_t, bool),
                  Tensor (*of_two)(const Operand&, const Operand&)) {
  ops.def(name, of_all, records);
  ops.def(name, [=](const Tensor& input, const Tensor& other) { return of_two(input, other); }, "other"_a, records);
  ops.def(name, along, "dim"_a, "keepdim"_a = false, records);
}

}  // namespace

void bind_reductions(Ops& ops) {
  bind_with_dtype(ops, "sum", sum);
  bind_with_dtype(ops, "mean", mean);
  bind_spread(ops, "var", var);
  bind_spread(ops, "std", warmfuse::std);
  bind_extreme(ops, "max", max, max, maximum);
  bind_extreme(ops, "min", min, min, minimum);
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Reduce>>{
           {"logsumexp", logsumexp}, {"amax", amax}, {"amin", amin}}) {
    ops.def(name, function, "dim"_a = nb::none(), "keepdim"_a = false, records);
  }
  // For these two alone, PyTorch takes an empty list to mean no dimension.
  for (const auto& [name, function] : {std::pair("any", Reduce{any}), std::pair("all", Reduce{all})}) {
    ops.def(
        name,
        [function](const Tensor& input, const std::optional<Dims>& dim, bool keepdim) {
          return dim && dim->empty() ? input != 0 : function(input, dim.value_or(Dims()), keepdim);
        },
        "dim"_a = nb::none(), "keepdim"_a = false, records);
  }
  ops.def("argmax", &argmax, "dim"_a = nb::none(), "keepdim"_a = false, records);
  ops.def("argmin", &argmin, "dim"_a = nb::none(), "keepdim"_a = false, records);
  ops.def("norm", &norm, "p"_a = 2, "dim"_a = nb::none(), "keepdim"_a = false, records);
  ops.def(
      "cumsum",
      [](const Tensor& input, std::int64_t dim, MaybeDType dtype) {
        return computed_as(dtype, input, [&](const Tensor& x) { return cumsum(x, dim); });
      },
      "dim"_a, nb::kw_only(), "dtype"_a = nb::none(), records);
}

}  // namespace warmfuse::python
