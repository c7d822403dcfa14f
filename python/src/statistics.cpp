#include "binding.h"
#include "runtime/record/record.h"
#include "spelling.h"

namespace warmfuse::python {

template <>
struct Spelling<QuantileMode> {
  static constexpr std::string_view option = "interpolation";
  static constexpr std::array names = {
      std::pair("linear", QuantileMode::Linear), std::pair("lower", QuantileMode::Lower),
      std::pair("higher", QuantileMode::Higher), std::pair("midpoint", QuantileMode::Midpoint),
      std::pair("nearest", QuantileMode::Nearest)};
};

namespace {

using MaybeDim = std::optional<std::int64_t>;

void bind_median(Ops& ops, const char* name, Tensor (*of_all)(const Tensor&),
                 ValuesAndIndices (*along)(const Tensor&, std::int64_t, bool)) {
  ops.def(name, of_all, records);
  ops.def(name, along, "dim"_a, "keepdim"_a = false, records);
}

Tensor search(const Tensor& sorted, const Operand& input, bool out_int32, bool right,
              std::optional<std::string_view> side, const MaybeTensor& sorter) {
  if (side && side != "right" && (side != "left" || right))
    fail(R"(searchsorted: side is "{}", and must be "right", or "left" without right=True)", *side);
  return runtime::record([&] {
    const Tensor places = searchsorted(sorter ? gather(sorted, -1, *sorter) : sorted, input, right || side == "right");
    return places.to(out_int32 ? DType::Int32 : DType::Int64);
  });
}

}  // namespace

void bind_statistics(Ops& ops) {
  bind_median(ops, "median", median, median);
  bind_median(ops, "nanmedian", nanmedian, nanmedian);
  ops.def("kthvalue", &kthvalue, "k"_a, "dim"_a = -1, "keepdim"_a = false, records);
  ops.def("mode", &mode, "dim"_a = -1, "keepdim"_a = false, records);
  for (const auto& [name, function] : {std::pair("quantile", &quantile), std::pair("nanquantile", &nanquantile)}) {
    ops.def(
        name,
        [name, function](const Tensor& input, const Operand& q, MaybeDim dim, bool keepdim,
                         std::string_view interpolation) {
          return function(input, q, dim, keepdim, named<QuantileMode>(name, interpolation));
        },
        "q"_a, "dim"_a = nb::none(), "keepdim"_a = false, nb::kw_only(), "interpolation"_a = "linear", records);
  }
  ops.module.def("searchsorted", &search, "sorted_sequence"_a, "input"_a, nb::kw_only(), "out_int32"_a = false,
                 "right"_a = false, "side"_a = nb::none(), "sorter"_a = nb::none(), records);
  ops.module.def(
      "bucketize",
      [](const Operand& input, const Tensor& boundaries, bool out_int32, bool right) {
        return runtime::record(
            [&] { return bucketize(input, boundaries, right).to(out_int32 ? DType::Int32 : DType::Int64); });
      },
      "input"_a, "boundaries"_a, nb::kw_only(), "out_int32"_a = false, "right"_a = false, records);
  ops.module.def(
      "isin",
      [](const Operand& elements, const Operand& test_elements, bool /*assume_unique*/, bool invert) {
        return runtime::record([&] { return invert ? ~isin(elements, test_elements) : isin(elements, test_elements); });
      },
      "elements"_a, "test_elements"_a, nb::kw_only(), "assume_unique"_a = false, "invert"_a = false, records);
  ops.def("histc", &histc, "bins"_a = 100, "min"_a = 0, "max"_a = 0, records);
  ops.def(
      "bincount",
      [](const Tensor& input, const MaybeTensor& weights, std::int64_t minlength) {
        return bincount(input, or_undefined(weights), minlength);
      },
      "weights"_a = nb::none(), "minlength"_a = 0, waits);
  // warmfuse/_functions.py chooses among the three results.
  for (const auto& [name, function] :
       {std::pair("_unique", &unique), std::pair("_unique_consecutive", &unique_consecutive)}) {
    ops.module.def(
        name,
        [function](const Tensor& input, MaybeDim dim) {
          const UniqueElements found = function(input, dim);
          return Tensors{found.values, found.inverse_indices, found.counts};
        },
        "input"_a, "dim"_a.none(), waits);
  }
}

}  // namespace warmfuse::python
