#include <nanobind/stl/variant.h>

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
  ops.def(
      name, [=](const Tensor& input, bool unbiased) { return function(input, {}, unbiased ? 1 : 0, false); },
      "unbiased"_a, records);
}

void bind_extreme(Ops& ops, const char* name, Tensor (*of_all)(const Tensor&),
                  ValuesAndIndices (*along)(const Tensor&, std::int64_t, bool),
                  Tensor (*of_two)(const Operand&, const Operand&)) {
  ops.def(name, of_all, records);
  ops.def(name, [=](const Tensor& input, const Tensor& other) { return of_two(input, other); }, "other"_a, records);
  ops.def(name, along, "dim"_a, "keepdim"_a = false, records);
}

void bind_norm(Ops& ops) {
  using Order = std::variant<double, std::string_view>;
  ops.def(
      "norm",
      [](const Tensor& input, const std::optional<Order>& p, const Dims& dim, bool keepdim, MaybeDType dtype) {
        const double* const number = p ? std::get_if<double>(&*p) : nullptr;
        if (p && number == nullptr && std::get<std::string_view>(*p) != "fro")
          fail(R"(norm: p must be a number or "fro"; warmfuse has no factorisations, which "nuc" needs)");
        return computed_as(dtype, input,
                           [&](const Tensor& x) { return norm(x, number != nullptr ? *number : 2, dim, keepdim); });
      },
      "p"_a.none() = "fro", "dim"_a = nb::none(), "keepdim"_a = false, nb::kw_only(), "dtype"_a = nb::none(), records);
}

Tensor diff_of_joined(const Tensor& input, std::int64_t n, std::int64_t dim, const MaybeTensor& prepend,
                      const MaybeTensor& append) {
  Tensors parts;
  for (const MaybeTensor& part : {prepend, MaybeTensor(input), append}) {
    if (part) parts.push_back(*part);
  }
  return runtime::record([&] { return diff(n == 0 || parts.size() == 1 ? input : cat(parts, dim), n, dim); });
}

}  // namespace

void bind_reductions(Ops& ops) {
  bind_with_dtype(ops, "sum", sum);
  bind_with_dtype(ops, "mean", mean);
  bind_with_dtype(ops, "prod", prod);
  bind_with_dtype(ops, "nansum", nansum);
  bind_with_dtype(ops, "nanmean", nanmean);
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
  ops.def("count_nonzero", &count_nonzero, "dim"_a = nb::none(), records);
  bind_norm(ops);
  for (const auto& [name, function] : {std::pair("cumsum", &cumsum), std::pair("cumprod", &cumprod)}) {
    ops.def(
        name,
        [function](const Tensor& input, std::int64_t dim, MaybeDType dtype) {
          return computed_as(dtype, input, [&](const Tensor& x) { return function(x, dim); });
        },
        "dim"_a, nb::kw_only(), "dtype"_a = nb::none(), records);
  }
  ops.def("logcumsumexp", &logcumsumexp, "dim"_a, records);
  ops.def("cummax", &cummax, "dim"_a, records);
  ops.def("cummin", &cummin, "dim"_a, records);
  ops.def("diff", &diff_of_joined, "n"_a = 1, "dim"_a = -1, "prepend"_a = nb::none(), "append"_a = nb::none(), records);
}

}  // namespace warmfuse::python
