#include "binding.h"
#include "image_options.h"
#include "rounding.h"
#include "runtime/ops/common.h"
#include "spelling.h"
#include "support/error.h"

namespace warmfuse::python {

template <>
struct Spelling<BagMode> {
  static constexpr std::string_view option = "mode";
  static constexpr std::array names = {std::pair("sum", BagMode::Sum), std::pair("mean", BagMode::Mean),
                                       std::pair("max", BagMode::Max)};
};

namespace {

using std::int64_t;
using std::string_view;

/// `function` with a last argument that has it overwrite its input.
template <class... Options>
auto or_in_place(const char* op, Tensor (*function)(const Tensor&, Options...)) {
  return [=](const Tensor& input, Options... options, bool inplace) {
    const auto result = [&] { return function(input, options...); };
    return inplace ? ops::update(op, input, result) : result();
  };
}

void bind_activations(nb::module_& m, Ops& ops) {
  m.def("relu", or_in_place("relu_", relu), "input"_a, "inplace"_a = false, records);
  m.def("silu", or_in_place("silu_", silu), "input"_a, "inplace"_a = false, records);
  m.def("sigmoid", &sigmoid, "input"_a, records);
  m.def("tanh", &tanh, "input"_a, records);
  m.def("logsigmoid", &logsigmoid, "input"_a, records);
  m.def("leaky_relu", or_in_place("leaky_relu_", leaky_relu), "input"_a, "negative_slope"_a = 0.01, "inplace"_a = false,
        records);
  m.def("elu", or_in_place("elu_", elu), "input"_a, "alpha"_a = 1.0, "inplace"_a = false, records);
  m.def("softplus", &softplus, "input"_a, "beta"_a = 1.0, "threshold"_a = 20.0, records);
  m.def(
      "gelu",
      [](const Tensor& input, string_view approximate) { return gelu(input, named<Approximate>("gelu", approximate)); },
      "input"_a, "approximate"_a = "none", records);
  for (const auto& [name, normalise] : {std::pair("softmax", &softmax), std::pair("log_softmax", &log_softmax)}) {
    const auto function = [normalise](const Tensor& input, int64_t dim, MaybeDType dtype) {
      return computed_as(dtype, input, [&](const Tensor& x) { return normalise(x, dim); });
    };
    m.def(name, function, "input"_a, "dim"_a, "dtype"_a = nb::none(), records);
    ops.def(name, function, "dim"_a, "dtype"_a = nb::none(), records);
  }
}

/// `inplace` applies only while something is dropped.
auto dropping(const char* op, Tensor (*function)(const Tensor&, double, bool)) {
  return [=](const Tensor& input, double p, bool training, bool inplace) {
    const auto dropped = [&] { return function(input, p, training); };
    return inplace && training && p != 0 ? ops::update(op, input, dropped) : dropped();
  };
}

void bind_rare_activations(nb::module_& m) {
  for (const auto& [name, function] :
       {std::pair("relu6", &relu6), std::pair("hardsigmoid", &hardsigmoid), std::pair("hardswish", &hardswish),
        std::pair("mish", &mish), std::pair("selu", &selu)})
    m.def(name, or_in_place(name, function), "input"_a, "inplace"_a = false, records);
  m.def("softsign", &softsign, "input"_a, records);
  m.def("tanhshrink", &tanhshrink, "input"_a, records);
  m.def("hardshrink", &hardshrink, "input"_a, "lambd"_a = 0.5, records);
  m.def("softshrink", &softshrink, "input"_a, "lambd"_a = 0.5, records);
  m.def("hardtanh", or_in_place("hardtanh", hardtanh), "input"_a, "min_val"_a = -1.0, "max_val"_a = 1.0,
        "inplace"_a = false, records);
  m.def("threshold", or_in_place("threshold", threshold), "input"_a, "threshold"_a, "value"_a, "inplace"_a = false,
        records);
  m.def("celu", or_in_place("celu", celu), "input"_a, "alpha"_a = 1.0, "inplace"_a = false, records);
  m.def("rrelu", or_in_place("rrelu", rrelu), "input"_a, "lower"_a = 1.0 / 8, "upper"_a = 1.0 / 3, "training"_a = false,
        "inplace"_a = false, records);
  m.def("glu", &glu, "input"_a, "dim"_a = -1, records);
  m.def("prelu", &prelu, "input"_a, "weight"_a, records);
  m.def(
      "softmin",
      [](const Tensor& input, int64_t dim, MaybeDType dtype) {
        return computed_as(dtype, input, [&](const Tensor& x) { return softmin(x, dim); });
      },
      "input"_a, "dim"_a, nb::kw_only(), "dtype"_a = nb::none(), records);
}

void bind_dropouts(nb::module_& m) {
  const auto def = [&](const char* name, Tensor (*function)(const Tensor&, double, bool), bool training) {
    m.def(name, dropping(name, function), "input"_a, "p"_a = 0.5, "training"_a = training, "inplace"_a = false,
          records);
  };
  def("dropout1d", dropout1d, true);
  def("dropout2d", dropout2d, true);
  def("dropout3d", dropout3d, true);
  def("alpha_dropout", alpha_dropout, false);
  def("feature_alpha_dropout", feature_alpha_dropout, false);
}

void bind_layer_ops(nb::module_& m) {
  m.def(
      "linear",
      [](const Tensor& input, const Tensor& weight, const MaybeTensor& bias) {
        return linear(input, weight, or_undefined(bias));
      },
      "input"_a, "weight"_a, "bias"_a = nb::none(), records);
  m.def("embedding", &embedding, "input"_a, "weight"_a, "padding_idx"_a = nb::none(), nb::kw_only(), "sparse"_a = false,
        records);
  m.def("one_hot", &one_hot, "tensor"_a, "num_classes"_a = -1, waits);
  m.def(
      "layer_norm",
      [](const Tensor& input, const Dims& shape, const MaybeTensor& weight, const MaybeTensor& bias, double eps) {
        return layer_norm(input, shape, or_undefined(weight), or_undefined(bias), eps);
      },
      "input"_a, "normalized_shape"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5, records);
  m.def(
      "rms_norm",
      [](const Tensor& input, const Dims& shape, const MaybeTensor& weight, std::optional<double> eps) {
        return rms_norm(input, shape, or_undefined(weight), eps);
      },
      "input"_a, "normalized_shape"_a, "weight"_a = nb::none(), "eps"_a = nb::none(), records);
  m.def("dropout",
        dropping("dropout_", [](const Tensor& x, double p, bool training) { return dropout(x, p, training); }),
        "input"_a, "p"_a = 0.5, "training"_a = true, "inplace"_a = false, records);
  m.def(
      "pad",
      [](const Tensor& input, const std::vector<int64_t>& widths, string_view mode,
         const std::optional<Scalar>& value) {
        if (mode == "constant") return pad(input, widths, value.value_or(0));
        if (mode != "reflect" && mode != "replicate" && mode != "circular")
          fail(R"(pad: mode is "{}", and must be "constant", "reflect", "replicate" or "circular")", mode);
        if (value.value_or(0).real() != 0) fail(R"(pad: the mode "{}" takes no value)", mode);
        return pad(input, widths, named<PadMode>("pad", mode));
      },
      "input"_a, "pad"_a, "mode"_a = "constant", "value"_a = nb::none(), records);
  m.def(
      "scaled_dot_product_attention",
      [](const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& attn_mask, double dropout_p,
         bool is_causal, std::optional<double> scale, bool enable_gqa) {
        return scaled_dot_product_attention(query, key, value,
                                            {.attn_mask = or_undefined(attn_mask),
                                             .dropout_p = dropout_p,
                                             .is_causal = is_causal,
                                             .scale = scale,
                                             .enable_gqa = enable_gqa});
      },
      "query"_a, "key"_a, "value"_a, "attn_mask"_a = nb::none(), "dropout_p"_a = 0.0, "is_causal"_a = false,
      nb::kw_only(), "scale"_a = nb::none(), "enable_gqa"_a = false, records);
  m.def(
      "grouped_mm",
      [](const Tensor& a, const Tensor& b, const MaybeTensor& offs, const MaybeTensor& bias,
         std::optional<DType> out_dtype) {
        if (bias) fail("grouped_mm: takes no bias, as in PyTorch: add it to the result");
        return grouped_mm(a, b, or_undefined(offs), out_dtype);
      },
      "mat_a"_a, "mat_b"_a, nb::kw_only(), "offs"_a = nb::none(), "bias"_a = nb::none(), "out_dtype"_a = nb::none(),
      records);
}

void bind_vector_ops(nb::module_& m) {
  m.def("normalize", &normalize, "input"_a, "p"_a = 2.0, "dim"_a = 1, "eps"_a = 1e-12, records);
  m.def("cosine_similarity", &cosine_similarity, "x1"_a, "x2"_a, "dim"_a = 1, "eps"_a = 1e-8, records);
  m.def("pairwise_distance", &pairwise_distance, "x1"_a, "x2"_a, "p"_a = 2.0, "eps"_a = 1e-6, "keepdim"_a = false,
        records);
  m.def(
      "bilinear",
      [](const Tensor& a, const Tensor& b, const Tensor& weight, const MaybeTensor& bias) {
        return bilinear(a, b, weight, or_undefined(bias));
      },
      "input1"_a, "input2"_a, "weight"_a, "bias"_a = nb::none(), records);
  m.def(
      "embedding_bag",
      [](const Tensor& input, const Tensor& weight, const MaybeTensor& offsets, string_view mode, bool sparse,
         const MaybeTensor& per_sample_weights, bool include_last_offset, std::optional<int64_t> padding_idx) {
        return embedding_bag(input, weight, or_undefined(offsets), or_undefined(per_sample_weights),
                             {.mode = named<BagMode>("embedding_bag", mode),
                              .sparse = sparse,
                              .include_last_offset = include_last_offset,
                              .padding_idx = padding_idx});
      },
      "input"_a, "weight"_a, "offsets"_a = nb::none(), nb::kw_only(), "mode"_a = "mean", "sparse"_a = false,
      "per_sample_weights"_a = nb::none(), "include_last_offset"_a = false, "padding_idx"_a = nb::none(), records);
}

}  // namespace

void bind_functional(nb::module_& functional, Ops& ops) {
  bind_activations(functional, ops);
  bind_rare_activations(functional);
  bind_dropouts(functional);
  bind_layer_ops(functional);
  bind_vector_ops(functional);
}

}  // namespace warmfuse::python
