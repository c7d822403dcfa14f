#include <tuple>

#include "binding.h"
#include "spelling.h"

namespace warmfuse::python {

template <>
struct Spelling<DistanceMode> {
  static constexpr std::string_view option = "compute_mode";
  static constexpr std::array names = {std::pair("use_mm_for_euclid_dist_if_necessary", DistanceMode::MatmulIfLarge),
                                       std::pair("use_mm_for_euclid_dist", DistanceMode::Matmul),
                                       std::pair("donot_use_mm_for_euclid_dist", DistanceMode::Differences)};
};

namespace {

Tensor einsum_of_arguments(std::string_view equation, const nb::args& given) {
  const bool is_listed =
      given.size() == 1 && (nb::isinstance<nb::list>(given[0]) || nb::isinstance<nb::tuple>(given[0]));
  Tensors operands;
  if (!nb::try_cast(is_listed ? nb::handle(given[0]) : nb::handle(given), operands))
    throw nb::type_error("einsum: each operand must be a tensor");
  const UnlockedToRun unlocked;
  return einsum(equation, operands);
}

/// Without `dim`, PyTorch takes the first of size 3.
Tensor cross_along(const Tensor& input, const Tensor& other, std::optional<std::int64_t> dim) {
  const Shape& shape = input.shape();
  if (!dim && std::ranges::count(shape, 3) == 0) fail("cross: {} has no dimension of size 3", shape);
  return cross(input, other, dim.value_or(std::ranges::find(shape, 3) - shape.begin()));
}

}  // namespace

void bind_products(Ops& ops) {
  ops.def("matmul", &matmul, "other"_a, records);
  ops.tensor.def("__matmul__", &matmul, nb::is_operator(), records);

  for (const auto& [name, function, second] :
       {std::tuple("mm", &mm, "mat2"), std::tuple("bmm", &bmm, "mat2"), std::tuple("mv", &mv, "vec"),
        std::tuple("dot", &dot, "tensor"), std::tuple("vdot", &dot, "other"), std::tuple("outer", &outer, "vec2"),
        std::tuple("inner", &inner, "other"), std::tuple("kron", &kron, "other")}) {
    ops.def(name, function, nb::arg(second), records);
  }
  for (const auto& [name, function, first, second] :
       {std::tuple("addmm", &addmm, "mat1", "mat2"), std::tuple("addmv", &addmv, "mat", "vec"),
        std::tuple("addr", &addr, "vec1", "vec2"), std::tuple("baddbmm", &baddbmm, "batch1", "batch2"),
        std::tuple("addbmm", &addbmm, "batch1", "batch2")}) {
    ops.def(name, function, nb::arg(first), nb::arg(second), nb::kw_only(), "beta"_a = 1, "alpha"_a = 1, records);
  }
  ops.def("matrix_power", &matrix_power, "n"_a, records);
  ops.def("cross", &cross_along, "other"_a, "dim"_a = nb::none(), records);
  ops.module.def("einsum", &einsum_of_arguments,
                 nb::sig("def einsum(equation: str, /, *operands: warmfuse._core.Tensor | "
                         "collections.abc.Sequence[warmfuse._core.Tensor]) -> warmfuse._core.Tensor"));
  ops.module.def("tensordot", nb::overload_cast<const Tensor&, const Tensor&, std::int64_t>(&tensordot), "a"_a, "b"_a,
                 "dims"_a = 2, records);
  ops.module.def(
      "tensordot",
      [](const Tensor& a, const Tensor& b, const std::vector<Dims>& dims) {
        if (dims.size() != 2) fail("tensordot: dims must be a number, or a pair of lists");
        return tensordot(a, b, dims[0], dims[1]);
      },
      "a"_a, "b"_a, "dims"_a, records);
  ops.module.def(
      "cdist",
      [](const Tensor& x1, const Tensor& x2, double p, std::string_view compute_mode) {
        return cdist(x1, x2, p, named<DistanceMode>("cdist", compute_mode));
      },
      "x1"_a, "x2"_a, "p"_a = 2.0, "compute_mode"_a = spelling_of(DistanceMode::MatmulIfLarge), records);
}

}  // namespace warmfuse::python
