#include <cmath>
#include <utility>

#include "binding.h"
#include "rounding.h"
#include "runtime/ops/common.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

using Unary = Tensor (*)(const Tensor&);
using Binary = Tensor (*)(const Operand&, const Operand&);
using Update = const Tensor& (Tensor::*)(const Operand&) const;

/// `alpha * other` in the dtype in which it is added to `input`.
Operand scaled(const char* op, const Operand& input, const Operand& other, Scalar alpha) {
  if (alpha.real() == 1) return other;
  const DType dtype = result_type(input, other);
  if (!is_floating(dtype) && alpha.kind() == DType::Float64) fail("{}: alpha must be an integer for {}", op, dtype);
  if (other.is_tensor()) return mul(widened_for(dtype, other), alpha);
  if (is_floating(dtype)) return other.scalar().real() * alpha.real();
  return static_cast<std::uint64_t>(other.scalar().integer()) * static_cast<std::uint64_t>(alpha.integer());
}

void bind_scaled(Ops& ops, const char* name, Binary function, const char* in_place, Update update) {
  ops.def(
      name,
      [=](const Operand& input, const Operand& other, Scalar alpha) {
        if (alpha.real() == 1) return function(input, other);
        return runtime::record(
            [&] { return function(input, scaled(name, input, other, alpha)).to(result_type(input, other)); });
      },
      "other"_a, nb::kw_only(), "alpha"_a = 1, records);
  ops.tensor.def(
      in_place,
      [=](const Tensor& self, const Operand& other, Scalar alpha) {
        runtime::with_recording([&] { (self.*update)(scaled(in_place, self, other, alpha)); });
        return &self;
      },
      "other"_a, nb::kw_only(), "alpha"_a = 1, records, nb::rv_policy::none);
}

Tensor truncated_quotient(const Operand& input, const Operand& other) {
  if (const DType dtype = result_type(input, other); is_floating(dtype)) {
    return trunc(div(widened_for(dtype, input), widened_for(dtype, other))).to(dtype);
  }
  const Tensor floored = floor_divide(input, other);
  return floored + ((floored < 0) & (remainder(input, other) != 0));
}

Tensor divide(const Operand& input, const Operand& other, std::optional<std::string_view> rounding_mode) {
  if (!rounding_mode) return div(input, other);
  if (rounding_mode != "floor" && rounding_mode != "trunc")
    fail(R"(div: rounding_mode is "{}", and must be None, "floor" or "trunc")", *rounding_mode);
  return runtime::record([&] {
    const Tensor whole = (rounding_mode == "floor" ? floor_divide : truncated_quotient)(input, other);
    // Both operands get a gradient of 0, even where the quotient is infinite.
    return where(zeros_like(whole, DType::Bool), add(input, other), whole.detach());
  });
}

Tensor round_to_decimals(const Tensor& input, int decimals) {
  if (decimals == 0) return round(input);
  const double power = std::pow(10.0, std::abs(decimals));
  return computed_as(input.dtype(), input.to(ir::widened(input.dtype())), [&](const Tensor& x) {
    return runtime::record([&] { return decimals > 0 ? round(x * power) / power : round(x / power) * power; });
  });
}

void bind_operators(TensorClass& tensor) {
  const std::initializer_list<std::pair<std::string, Binary>> arithmetic = {{"add", add},
                                                                            {"sub", sub},
                                                                            {"mul", mul},
                                                                            {"truediv", div},
                                                                            {"floordiv", floor_divide},
                                                                            {"pow", pow},
                                                                            {"mod", remainder},
                                                                            {"and", bitwise_and},
                                                                            {"or", bitwise_or},
                                                                            {"xor", bitwise_xor},
                                                                            {"lshift", bitwise_left_shift},
                                                                            {"rshift", bitwise_right_shift}};
  const auto forward = [](Binary function) {
    return [=](const Tensor& self, const Operand& other) { return function(self, other); };
  };
  const auto reflected = [](Binary function) {
    return [=](const Tensor& self, const Operand& other) { return function(other, self); };
  };
  const auto in_place = [](Binary function, const std::string& name) {
    return [=](const Tensor& self, const Operand& other) {
      return &ops::update(name, self, [&] { return function(self, other); });
    };
  };
  for (const auto& [name, function] : arithmetic) {
    tensor.def(("__" + name + "__").c_str(), forward(function), nb::is_operator(), records);
    tensor.def(("__r" + name + "__").c_str(), reflected(function), nb::is_operator(), records);
    tensor.def(("__i" + name + "__").c_str(), in_place(function, name + "_"), nb::is_operator(), records,
               nb::rv_policy::none);
  }
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Binary>>{
           {"__eq__", eq}, {"__ne__", ne}, {"__lt__", lt}, {"__le__", le}, {"__gt__", gt}, {"__ge__", ge}}) {
    tensor.def(name, forward(function), nb::is_operator(), records);
  }
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Unary>>{
           {"__neg__", neg}, {"__abs__", abs}, {"__invert__", bitwise_not}, {"__pos__", [](const Tensor& x) {
                                                                               return x;
                                                                             }}}) {
    tensor.def(name, function, records);
  }
}

}  // namespace

void bind_elementwise(Ops& ops) {
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Unary>>{{"neg", neg},
                                                                                           {"abs", abs},
                                                                                           {"square", square},
                                                                                           {"sign", sign},
                                                                                           {"floor", floor},
                                                                                           {"ceil", ceil},
                                                                                           {"round", round},
                                                                                           {"trunc", trunc},
                                                                                           {"reciprocal", reciprocal},
                                                                                           {"sqrt", sqrt},
                                                                                           {"rsqrt", rsqrt},
                                                                                           {"exp", exp},
                                                                                           {"exp2", exp2},
                                                                                           {"expm1", expm1},
                                                                                           {"log", log},
                                                                                           {"log2", log2},
                                                                                           {"log10", log10},
                                                                                           {"log1p", log1p},
                                                                                           {"sin", sin},
                                                                                           {"cos", cos},
                                                                                           {"tan", tan},
                                                                                           {"tanh", tanh},
                                                                                           {"sigmoid", sigmoid},
                                                                                           {"erf", erf},
                                                                                           {"relu", relu},
                                                                                           {"isnan", isnan},
                                                                                           {"isinf", isinf},
                                                                                           {"isfinite", isfinite},
                                                                                           {"logical_not", logical_not},
                                                                                           {"bitwise_not", bitwise_not},
                                                                                           {"asin", asin},
                                                                                           {"acos", acos},
                                                                                           {"atan", atan},
                                                                                           {"sinh", sinh},
                                                                                           {"cosh", cosh},
                                                                                           {"asinh", asinh},
                                                                                           {"acosh", acosh},
                                                                                           {"atanh", atanh},
                                                                                           {"sinc", sinc},
                                                                                           {"deg2rad", deg2rad},
                                                                                           {"rad2deg", rad2deg},
                                                                                           {"erfc", erfc},
                                                                                           {"erfinv", erfinv},
                                                                                           {"lgamma", lgamma},
                                                                                           {"digamma", digamma},
                                                                                           {"frac", frac},
                                                                                           {"signbit", signbit},
                                                                                           {"isposinf", isposinf},
                                                                                           {"isneginf", isneginf}}) {
    ops.def(name, function, records);
  }
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Binary>>{{"mul", mul},
                                                             {"floor_divide", floor_divide},
                                                             {"remainder", remainder},
                                                             {"maximum", maximum},
                                                             {"minimum", minimum},
                                                             {"eq", eq},
                                                             {"ne", ne},
                                                             {"lt", lt},
                                                             {"le", le},
                                                             {"gt", gt},
                                                             {"ge", ge},
                                                             {"logical_and", logical_and},
                                                             {"logical_or", logical_or},
                                                             {"logical_xor", logical_xor},
                                                             {"bitwise_and", bitwise_and},
                                                             {"bitwise_or", bitwise_or},
                                                             {"bitwise_xor", bitwise_xor},
                                                             {"bitwise_left_shift", bitwise_left_shift},
                                                             {"bitwise_right_shift", bitwise_right_shift},
                                                             {"atan2", atan2},
                                                             {"hypot", hypot},
                                                             {"logaddexp", logaddexp},
                                                             {"xlogy", xlogy},
                                                             {"copysign", copysign},
                                                             {"fmod", fmod},
                                                             {"fmax", fmax},
                                                             {"fmin", fmin}}) {
    ops.def(name, function, "other"_a, records);
  }
  bind_scaled(ops, "add", add, "add_", &Tensor::add_);
  bind_scaled(ops, "sub", sub, "sub_", &Tensor::sub_);
  ops.def("div", &divide, "other"_a, nb::kw_only(), "rounding_mode"_a = nb::none(), records);
  ops.def("pow", Binary{pow}, "exponent"_a, records);
  ops.def("heaviside", Binary{heaviside}, "values"_a, records);
  ops.def("logit", &logit, "eps"_a = nb::none(), records);
  ops.def("round", &round_to_decimals, nb::kw_only(), "decimals"_a, records);
  ops.def(
      "nan_to_num",
      [](const Tensor& input, std::optional<double> nan, std::optional<double> posinf, std::optional<double> neginf) {
        return nan_to_num(input, nan.value_or(0), posinf, neginf);
      },
      "nan"_a.none() = 0.0, "posinf"_a = nb::none(), "neginf"_a = nb::none(), records);
  ops.def("clamp", &clamp, "min"_a = nb::none(), "max"_a = nb::none(), records);
  ops.def("clamp_min", &clamp_min, "min"_a, records);
  ops.def("clamp_max", &clamp_max, "max"_a, records);
  ops.def("lerp", &lerp, "end"_a, "weight"_a, records);
  ops.def("addcmul", &addcmul, "tensor1"_a, "tensor2"_a, nb::kw_only(), "value"_a = 1, records);
  ops.def("addcdiv", &addcdiv, "tensor1"_a, "tensor2"_a, nb::kw_only(), "value"_a = 1, records);
  ops.def("masked_fill", &masked_fill, "mask"_a, "value"_a, records);
  ops.def("isclose", &isclose, "other"_a, "rtol"_a = 1e-5, "atol"_a = 1e-8, "equal_nan"_a = false, records);
  ops.def("allclose", &allclose, "other"_a, "rtol"_a = 1e-5, "atol"_a = 1e-8, "equal_nan"_a = false, waits);
  ops.def("equal", &equal, "other"_a, waits);
  ops.module.def("where", &where, "condition"_a, "input"_a, "other"_a, records);
  ops.tensor.def(
      "where",
      [](const Tensor& self, const Tensor& condition, const Operand& other) { return where(condition, self, other); },
      "condition"_a, "other"_a, records);
  ops.module.def("result_type", &result_type, "tensor1"_a, "tensor2"_a);
  ops.module.def("promote_types", &promote_types, "type1"_a, "type2"_a);
  bind_operators(ops.tensor);
}

}  // namespace warmfuse::python
