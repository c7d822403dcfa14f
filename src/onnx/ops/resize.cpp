// Resize has more ways to place and weigh its samples than `interpolate`. Each axis is a sum of gathers, whose tables
// are made on the host.

#include <algorithm>
#include <array>
#include <cmath>

#include "onnx/operator.h"

namespace warmfuse::onnx {
namespace {

/// Of the table of one axis: the result's size times the samples for each of its elements.
constexpr double most_samples = 1 << 24;

struct ResizedAxis {
  std::int64_t axis;
  /// The sizes before and after.
  double from;
  double to = 0;
  /// The scale as a fraction, so that a position that is whole comes out whole.
  double above = 1;
  double below = 1;
  /// The region of interest.
  double start = 0;
  double end = 1;
  /// Whether a position is rounded to float32, as its scale has been. Then 11 / 1.1 is 10, and its floor is not 9.
  bool rounds = false;

  double unscaled(double position) const {
    const double exact = position * below / above;
    return rounds ? static_cast<float>(exact) : exact;
  }

  /// Where element `i` of the result lies in the input.
  double source(std::string_view mode, double i) const {
    const double centred = unscaled(i + 0.5) - 0.5;
    if (mode == "asymmetric") return unscaled(i);
    if (mode == "tf_half_pixel_for_nn") return centred + 0.5;
    if (mode == "align_corners") return to == 1 ? 0 : i * (from - 1) / (to - 1);
    if (mode == "pytorch_half_pixel") return to == 1 ? 0 : centred;
    if (mode == "half_pixel_symmetric") return centred + ((from - unscaled(to)) / 2);
    if (mode != "tf_crop_and_resize") return centred;
    return (start * (from - 1)) + ((end - start) * (from - 1) * (to == 1 ? 0.5 : i / (to - 1)));
  }
};

std::vector<ResizedAxis> resized_axes(const Call& c) {
  const Shape shape = c.value(0).shape();
  const auto numbers = [&](std::size_t input) { return c.has(input) ? c.value(input).reals() : std::vector<double>(); };
  const bool is_old = c.node.opset < 11;
  const Attribute* const attribute = c.node.attribute("scales");
  const std::vector<double> scales = attribute != nullptr ? attribute->reals : numbers(is_old ? 1 : 2);
  const std::vector<double> sizes = numbers(3);
  const bool crops = c.text("coordinate_transformation_mode") == "tf_crop_and_resize";
  const std::vector<double> region = crops ? numbers(1) : std::vector<double>();
  Shape axes = axes_among(c.integers("axes"), shape.size());
  for (int axis = 0; axis < shape.size() && c.node.attribute("axes") == nullptr; ++axis) axes.push_back(axis);
  const std::size_t count = axes.size();
  if ((sizes.empty() ? scales : sizes).size() != count || (crops && region.size() != 2 * count))
    fail("its scales, sizes or region do not fit the input {}", shape);

  std::vector<ResizedAxis> all;
  for (std::size_t i = 0; i < count; ++i) {
    ResizedAxis& a = all.emplace_back(ResizedAxis{.axis = axes[i], .from = static_cast<double>(shape[axes[i]])});
    // The product is rounded to float32, as the scale has been: 10 by 0.7 is 7.
    a.to = sizes.empty() ? std::floor(static_cast<float>(a.from * scales[i])) : sizes[i];
    a.above = sizes.empty() ? scales[i] : a.to;
    a.below = sizes.empty() ? 1 : a.from;
    a.rounds = sizes.empty() && c.text("mode", "nearest") == "nearest";
    a.start = crops ? region[i] : 0;
    a.end = crops ? region[i + count] : 1;
  }
  const std::string_view policy = c.text("keep_aspect_ratio_policy", "stretch");
  if (sizes.empty() || policy == "stretch") return all;
  const auto scale_of = [](const ResizedAxis& a) { return a.above / a.below; };
  const ResizedAxis bound =
      policy == "not_larger" ? std::ranges::min(all, {}, scale_of) : std::ranges::max(all, {}, scale_of);
  for (ResizedAxis& a : all) {
    a.above = bound.above;
    a.below = bound.below;
    a.to = std::floor((a.from * a.above / a.below) + 0.5);
  }
  return all;
}

double nearest_to(double x, std::string_view rounding) {
  if (rounding == "floor") return std::floor(x);
  if (rounding == "ceil") return std::ceil(x);
  return rounding == "round_prefer_ceil" ? std::floor(x + 0.5) : std::ceil(x - 0.5);
}

/// Keys's kernel.
double cubic_weight(double x, double a) {
  if (x <= 1) return ((((a + 2) * x) - (a + 3)) * x * x) + 1;
  return x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
}

Tensor resized_along(const Call& c, const Tensor& x, const ResizedAxis& a) {
  if (a.to == 0) return narrow(x, a.axis, 0, 0);
  const std::string_view mode = c.text("mode", "nearest");
  const bool is_old = c.node.opset < 11;
  const std::string_view placing = c.text("coordinate_transformation_mode", is_old ? "asymmetric" : "half_pixel");
  const std::string_view rounding = c.text("nearest_mode", is_old ? (a.to < a.from ? "ceil" : "floor") : "");
  const double narrowing = c.flag("antialias") ? std::min(a.above / a.below, 1.0) : 1;
  const double reach = mode == "nearest" ? 0.5 : std::ceil((mode == "cubic" ? 2 : 1) / narrowing);
  if (!(a.to > 0 && a.above > 0 && a.from > 0 && a.to * 2 * reach <= most_samples && std::isfinite(a.start + a.end)))
    fail("cannot resize axis {} from {} to {}", a.axis, a.from, a.to);
  const auto size = static_cast<std::int64_t>(a.to);
  const auto taps = static_cast<std::int64_t>(2 * reach);
  require_few(taps, "samples for each element");
  const bool excludes = c.flag("exclude_outside");
  const double sharpness = c.real("cubic_coeff_a", -0.75);
  Integers positions(taps * size);
  std::vector<double> weights(taps * size);
  std::vector<bool> is_outside(size);
  for (std::int64_t i = 0; i < size; ++i) {
    const double source = a.source(placing, static_cast<double>(i));
    is_outside[i] = source < 0 || source > a.from - 1;
    double total = 0;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const double at =
          taps == 1 ? nearest_to(source, rounding) : std::floor(source) + 1 - reach + static_cast<double>(tap);
      const double distance = std::abs(at - source) * narrowing;
      const double weight = mode == "cubic" ? cubic_weight(distance, sharpness) : std::max(1 - distance, 0.0);
      const double inside = std::clamp(at, 0.0, a.from - 1);
      positions[(tap * size) + i] = static_cast<std::int64_t>(inside);
      total += weights[(tap * size) + i] = excludes && inside != at ? 0 : weight;
    }
    for (std::int64_t tap = 0; tap < taps; ++tap) weights[(tap * size) + i] /= total;
  }
  const Shape along = Shape::filled(x.dim(), 1).with(a.axis, size);
  const Tensor table = tensor(positions, {taps, size});
  Tensor result;
  for (std::int64_t tap = 0; tap < taps; ++tap) {
    const Tensor seen = index_select(x, a.axis, table[tap]);
    const std::vector<double> row(weights.begin() + (tap * size), weights.begin() + ((tap + 1) * size));
    const Tensor term = taps == 1 ? seen : seen * tensor(row, along).to(x.dtype());
    result = tap == 0 ? term : result + term;
  }
  if (placing != "tf_crop_and_resize") return result;
  return masked_fill(result, tensor(is_outside, along), c.real("extrapolation_value", 0));
}

Outputs run_resize(const Call& c) {
  const DType dtype = c.value(0).dtype();
  const bool mixes = c.text("mode", "nearest") != "nearest";
  if (mixes && !is_floating(dtype)) fail("it mixes the elements of {}, which warmfuse does only for reals", dtype);
  Value x = mixes ? c.wide(0) : c[0];
  for (const ResizedAxis& a : resized_axes(c)) {
    if (a.to != a.from || a.above != a.below || a.start != 0 || a.end != 1) x = resized_along(c, x.tensor(), a);
  }
  return converted(x, dtype);
}

constexpr auto resize_table = std::to_array<Operator>({
    {"Resize", run_resize,
     "mode=nearest|linear|cubic antialias axes cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy=stretch|not_larger|not_smaller "
     "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|"
     "tf_crop_and_resize|tf_half_pixel_for_nn",
     inputs_from(1)},
    {"Upsample", run_resize, "mode=nearest|linear scales", inputs_from(1)},
});

}  // namespace

std::span<const Operator> resize_operators() { return resize_table; }

}  // namespace warmfuse::onnx
