// Convolutions, pooling and the other ops on images, and their layers.

#include "warmfuse/nn/convolution.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include <array>
#include <string>
#include <utility>
#include <variant>

#include "binding.h"
#include "image_options.h"
#include "layer_binding.h"

namespace warmfuse::python {
namespace {

using Pooled = std::variant<Tensor, std::pair<Tensor, Tensor>>;
/// None keeps the input's size.
using OutputSize = std::variant<std::int64_t, std::vector<std::optional<std::int64_t>>>;

/// Such as "conv2d".
std::string with_axes(const char* stem, int axes) { return fmt::format("{}{}d", stem, axes); }

/// In one recording, so that indices that nobody asked for are not stored.
template <class Pool>
Pooled with_or_without_indices(bool return_indices, const Pool& pool) {
  if (!return_indices) return runtime::record([&] { return pool().values; });
  const ValuesAndIndices both = pool();
  return std::pair(both.values, both.indices);
}

Dims sizes_for(const Tensor& input, const OutputSize& output_size) {
  if (const auto* const one = std::get_if<0>(&output_size)) return *one;
  const auto& each = std::get<1>(output_size);
  Dims sizes;
  for (const std::optional<std::int64_t>& size : each)
    sizes.push_back(size ? *size : input.size(sizes.size() - std::ssize(each)));
  return sizes;
}

void bind_convolutions(nb::module_& m, int axes) {
  const auto plain = std::array{conv1d, conv2d, conv3d}.at(axes - 1);
  m.def(
      with_axes("conv", axes).c_str(),
      [plain](const Tensor& input, const Tensor& weight, const MaybeTensor& bias, const Dims& stride,
              const ConvPadding& padding, const Dims& dilation, std::int64_t groups) {
        return plain(input, weight, or_undefined(bias), {stride, padding, dilation, groups});
      },
      "input"_a, "weight"_a, "bias"_a = nb::none(), "stride"_a = 1, "padding"_a = 0, "dilation"_a = 1, "groups"_a = 1,
      records);
  const auto transposed = std::array{conv_transpose1d, conv_transpose2d, conv_transpose3d}.at(axes - 1);
  m.def(
      with_axes("conv_transpose", axes).c_str(),
      [transposed](const Tensor& input, const Tensor& weight, const MaybeTensor& bias, const Dims& stride,
                   const Dims& padding, const Dims& output_padding, std::int64_t groups, const Dims& dilation) {
        return transposed(input, weight, or_undefined(bias), {stride, padding, output_padding, groups, dilation});
      },
      "input"_a, "weight"_a, "bias"_a = nb::none(), "stride"_a = 1, "padding"_a = 0, "output_padding"_a = 0,
      "groups"_a = 1, "dilation"_a = 1, records);
}

void bind_max_pooling(nb::module_& m, int axes) {
  const auto greatest =
      std::array{max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices}.at(axes - 1);
  const auto adaptive_greatest =
      std::array{adaptive_max_pool1d_with_indices, adaptive_max_pool2d_with_indices, adaptive_max_pool3d_with_indices}
          .at(axes - 1);
  for (const bool always : {false, true}) {
    m.def((with_axes("max_pool", axes) + (always ? "_with_indices" : "")).c_str(),
          [=](const Tensor& input, const Dims& kernel_size, const Dims& stride, const Dims& padding,
              const Dims& dilation, bool ceil_mode, bool return_indices) {
            return with_or_without_indices(always || return_indices, [&] {
              return greatest(input, kernel_size, {stride, padding, dilation, ceil_mode});
            });
          },
          "input"_a, "kernel_size"_a, "stride"_a = nb::none(), "padding"_a = 0, "dilation"_a = 1, "ceil_mode"_a = false,
          "return_indices"_a = false, records);
    m.def((with_axes("adaptive_max_pool", axes) + (always ? "_with_indices" : "")).c_str(),
          [=](const Tensor& input, const OutputSize& size, bool return_indices) {
            return with_or_without_indices(always || return_indices,
                                           [&] { return adaptive_greatest(input, sizes_for(input, size)); });
          },
          "input"_a, "output_size"_a, "return_indices"_a = false, records);
  }
}

void bind_average_pooling(nb::module_& m, int axes) {
  const auto average = std::array{avg_pool1d, avg_pool2d, avg_pool3d}.at(axes - 1);
  m.def(
      with_axes("avg_pool", axes).c_str(),
      [average](const Tensor& input, const Dims& kernel_size, const Dims& stride, const Dims& padding, bool ceil_mode,
                bool count_include_pad, std::optional<std::int64_t> divisor_override) {
        return average(input, kernel_size, {stride, padding, ceil_mode, count_include_pad, divisor_override});
      },
      "input"_a, "kernel_size"_a, "stride"_a = nb::none(), "padding"_a = 0, "ceil_mode"_a = false,
      "count_include_pad"_a = true, "divisor_override"_a = nb::none(), records);
  const auto adaptive_average = std::array{adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d}.at(axes - 1);
  m.def(
      with_axes("adaptive_avg_pool", axes).c_str(),
      [adaptive_average](const Tensor& input, const OutputSize& size) {
        return adaptive_average(input, sizes_for(input, size));
      },
      "input"_a, "output_size"_a, records);
}

void bind_channel_norms(nb::module_& m) {
  const auto by_position = [](auto* norm) {
    return [norm](const Tensor& input, const MaybeTensor& mean, const MaybeTensor& variance, const MaybeTensor& weight,
                  const MaybeTensor& bias, bool training, double momentum, double eps) {
      return norm(input, or_undefined(mean), or_undefined(variance),
                  {or_undefined(weight), or_undefined(bias), training, momentum, eps});
    };
  };
  m.def("batch_norm", by_position(batch_norm), "input"_a, "running_mean"_a.none(), "running_var"_a.none(),
        "weight"_a = nb::none(), "bias"_a = nb::none(), "training"_a = false, "momentum"_a = 0.1, "eps"_a = 1e-5,
        records);
  m.def("instance_norm", by_position(instance_norm), "input"_a, "running_mean"_a = nb::none(),
        "running_var"_a = nb::none(), "weight"_a = nb::none(), "bias"_a = nb::none(), "use_input_stats"_a = true,
        "momentum"_a = 0.1, "eps"_a = 1e-5, records);
  m.def(
      "group_norm",
      [](const Tensor& input, std::int64_t num_groups, const MaybeTensor& weight, const MaybeTensor& bias, double eps) {
        return group_norm(input, num_groups, or_undefined(weight), or_undefined(bias), eps);
      },
      "input"_a, "num_groups"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5, records);
}

void bind_resizing(nb::module_& m) {
  m.def(
      "unfold",
      [](const Tensor& input, const Dims& kernel_size, const Dims& dilation, const Dims& padding, const Dims& stride) {
        return unfold(input, kernel_size, FoldOptions{dilation, padding, stride});
      },
      "input"_a, "kernel_size"_a, "dilation"_a = 1, "padding"_a = 0, "stride"_a = 1, records);
  m.def(
      "fold",
      [](const Tensor& input, const Dims& output_size, const Dims& kernel_size, const Dims& dilation,
         const Dims& padding,
         const Dims& stride) { return fold(input, output_size, kernel_size, {dilation, padding, stride}); },
      "input"_a, "output_size"_a, "kernel_size"_a, "dilation"_a = 1, "padding"_a = 0, "stride"_a = 1, records);
  m.def("pixel_shuffle", &pixel_shuffle, "input"_a, "upscale_factor"_a, records);
  m.def("pixel_unshuffle", &pixel_unshuffle, "input"_a, "downscale_factor"_a, records);
  using Factors = std::variant<double, std::vector<double>>;
  m.def(
      "interpolate",
      [](const Tensor& input, const Dims& size, const std::optional<Factors>& scale_factor, std::string_view mode,
         std::optional<bool> align_corners, std::optional<bool> recompute_scale_factor, bool antialias) {
        const Factors factors = scale_factor.value_or(std::vector<double>());
        return interpolate(
            input, {size, factors.index() == 0 ? std::vector{std::get<0>(factors)} : std::get<1>(factors),
                    named<InterpolateMode>("interpolate", mode), align_corners, recompute_scale_factor.value_or(false),
                    antialias});
      },
      "input"_a, "size"_a = nb::none(), "scale_factor"_a = nb::none(), "mode"_a = "nearest",
      "align_corners"_a = nb::none(), "recompute_scale_factor"_a = nb::none(), "antialias"_a = false, records);
}

}  // namespace

void bind_images(nb::module_& functional, nb::module_& layers) {
  for (int axes = 1; axes <= 3; ++axes) {
    bind_convolutions(functional, axes);
    bind_max_pooling(functional, axes);
    bind_average_pooling(functional, axes);
  }
  bind_channel_norms(functional);
  bind_resizing(functional);
  namespace defined = nn::definitions;
  LayerBinding<defined::Conv>::bind(layers, "Conv");
  LayerBinding<defined::ConvTranspose>::bind(layers, "ConvTranspose");
  LayerBinding<defined::BatchNorm>::bind(layers, "BatchNorm");
  LayerBinding<defined::InstanceNorm>::bind(layers, "InstanceNorm");
  LayerBinding<defined::GroupNorm>::bind(layers, "GroupNorm");
}

}  // namespace warmfuse::python
