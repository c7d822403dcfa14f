#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "runtime/ops/images.h"
#include "warmfuse/ops/convolution.h"
#include "warmfuse/ops/layout.h"

namespace warmfuse {

using namespace ops;

namespace {

/// `width` elements that go before `x` along `axis`, or after it.
Value margin_of(Value x, std::int64_t axis, std::int64_t width, bool before, PadMode mode) {
  const std::int64_t size = x.shape()[axis];
  const std::int64_t most = mode == PadMode::Reflect ? size - 1 : mode == PadMode::Circular || size == 0 ? size : width;
  if (width > most) fail("pad: dimension {} of {} is too short for a width of {} in this mode", axis, x.shape(), width);
  if (mode == PadMode::Reflect) return slice(x, axis, before ? width : size - 2, width, -1);
  if (mode == PadMode::Circular) return slice(x, axis, before ? size - width : 0, width);
  return broadcast(slice(x, axis, before ? 0 : size - 1, 1), x.shape().with(axis, width));
}

Value pad_with_own(Value x, std::int64_t axis, std::int64_t before, std::int64_t after, PadMode mode) {
  const auto crop = [&](Value whole) {
    const std::int64_t size = whole.shape()[axis];
    const std::int64_t first = -std::clamp<std::int64_t>(before, -size - 1, 0);
    const std::int64_t end = size + std::clamp<std::int64_t>(after, -size - 1, 0);
    if (first > end)
      fail("pad: widths {} and {} crop more than dimension {} of {} holds", before, after, axis, x.shape());
    return slice(whole, axis, first, end - first);
  };
  check_shape("pad", x.shape().with(axis, std::max({before, after, std::int64_t{0}})));
  if (mode == PadMode::Circular) x = crop(x);  // As in PyTorch, only what is left wraps around.
  std::vector<Value> parts;
  if (before > 0) parts.push_back(margin_of(x, axis, before, true, mode));
  parts.push_back(x);
  if (after > 0) parts.push_back(margin_of(x, axis, after, false, mode));
  const Value joined = concat(parts, axis);
  check_shape("pad", joined.shape());
  return mode == PadMode::Circular ? joined : crop(joined);
}

/// How one axis is resized.
struct Resizing {
  std::int64_t from;
  std::int64_t to;
  double scale;  ///< Of the source's pixels in one of the result's.
  bool align_corners;
  DType dtype;

  /// Each row has its own number plus `shift`, times the scale.
  Value scaled(std::int64_t taps, double shift) const {
    const Value row = cast(positions({to, taps}, 0), dtype) + shift;
    return row * scalar_like(row, scale);
  }
  /// Where each of the result's pixels lies among the source's.
  Value centres(std::int64_t taps) const { return align_corners ? scaled(taps, 0) : scaled(taps, 0.5) - 0.5; }
};

Value triangle_filter(Value distance) { return call(Op::Maximum, 1.0 - distance, zero_like(distance)); }

/// Keys's cubic, whose slope at a distance of 1 is `a`.
Value cubic_filter(Value distance, double a) {
  const Value near = ((((distance * (a + 2)) - (a + 3)) * distance) * distance) + 1;
  const Value far = (((((distance - 5) * distance) + 8) * distance) - 4) * a;
  const Value outer = select(call(Op::Less, distance, constant_like(distance, 2)), far, zero_like(far));
  return select(call(Op::Less, distance, one_like(distance)), near, outer);
}

Value resize_smoothly(Value x, int axis, const Resizing& resizing, bool is_cubic) {
  if (!is_cubic && resizing.from == resizing.to) return x;
  Value centre = resizing.centres(is_cubic ? 4 : 2);
  if (!is_cubic) centre = call(Op::Maximum, centre, zero_like(centre));
  const Value below = call(Op::Floor, centre);
  const Value offset = positions(centre.shape(), 1) - (is_cubic ? 1 : 0);
  const Value fraction = centre - below;
  const Value distance = call(Op::Abs, cast(offset, x.dtype()) - fraction);
  const Value index = cast(below, DType::Int64) + offset;
  const Value weights = is_cubic ? cubic_filter(distance, -0.75) : triangle_filter(distance);
  return resample("interpolate", x, axis, index, weights, /*ragged=*/false);
}

/// The filter is as wide as a pixel of the result, and only what is inside the image counts.
Value resize_without_aliases(Value x, int axis, const Resizing& resizing, bool is_cubic) {
  const double width = std::max(resizing.scale, 1.0);
  const double support = (is_cubic ? 2 : 1) * width;
  const std::int64_t taps = std::min(resizing.from, (2 * static_cast<std::int64_t>(std::ceil(support))) + 1);
  const Value centre = resizing.scaled(taps, 0.5);
  const Value first =
      call(Op::Maximum, call(Op::Floor, centre - scalar_like(centre, support) + 0.5), zero_like(centre));
  const Value position = first + cast(positions(centre.shape(), 1), x.dtype());
  const Value offset = position - centre + 0.5;
  const Value distance = call(Op::Abs, offset / scalar_like(centre, width));
  const Value filtered = is_cubic ? cubic_filter(distance, -0.5) : triangle_filter(distance);
  const Value is_inside = call(Op::Less, position, scalar_like(position, resizing.from));
  const Value weights = select(is_inside, filtered, zero_like(filtered));
  const Value shares = weights / broadcast(reduce(Op::Sum, weights, {1}), weights.shape());
  return resample("interpolate", x, axis, cast(position, DType::Int64), shares);
}

/// The pixel that each of the result's copies. Where one lies on the border of two, rounding decides, so this rounds as
/// PyTorch does on the CPU. That has one kernel for small images, and another for all else.
Value nearest_pixels(Resizing resizing, bool is_exact, bool is_small_image) {
  const double shift = is_exact ? 0.5 : 0;
  if (is_small_image) {
    resizing.dtype = DType::Float32;
    // Even if the scale factor was a little more.
    if (!is_exact && resizing.to == resizing.from) resizing.scale = 1;
    if (!is_exact && resizing.to == 2 * resizing.from) resizing.scale = 0.5;
    return cast(resizing.scaled(1, shift), DType::Int64);
  }
  const Value row = cast(positions({resizing.to, 1}, 0), DType::Float64) + shift;
  const Value scale = cast(runtime_scalar(resizing.scale, resizing.dtype, row.shape()), DType::Float64);
  const Value centre = cast(cast(row * scale - shift, resizing.dtype), DType::Float64);
  return cast(cast(centre + shift, DType::Float32), DType::Int64);
}

/// The spatial axes that a mode needs; 0 for any.
int axes_of_mode(InterpolateMode mode) {
  using enum InterpolateMode;
  return mode == Linear ? 1 : mode == Bilinear || mode == Bicubic ? 2 : mode == Trilinear ? 3 : 0;
}

/// The sizes of the result, once the options are known to suit an input of `shape`.
Shape interpolated_sizes(const Shape& shape, const InterpolateOptions& options) {
  const int axes = shape.size() - 2;
  const int needed = axes_of_mode(options.mode);
  if (axes < 1 || axes > 3) fail("interpolate: the input {} must have 3, 4 or 5 dimensions", shape);
  if (needed != 0 && needed != axes) fail("interpolate: this mode needs {} dimensions, got {}", needed + 2, shape);
  if (needed == 0 && options.align_corners) fail("interpolate: only the linear and cubic modes take align_corners");
  if (needed != 2 && options.antialias) fail("interpolate: only the bilinear and bicubic modes take antialias");
  const std::vector<double>& factors = options.scale_factor;
  if (options.size.empty() == factors.empty()) fail("interpolate: needs either size or scale_factor");
  if (factors.empty()) {
    if (options.recompute_scale_factor) fail("interpolate: recompute_scale_factor needs a scale_factor");
    return per_axis("interpolate", "size", options.size, axes, 1);
  }
  if (factors.size() != 1 && std::ssize(factors) != axes)
    fail("interpolate: {} scale factors do not fit the {} spatial axes of {}", factors.size(), axes, shape);
  Shape sizes;
  for (int axis = 0; axis < axes; ++axis) {
    const double factor = factors[axis % factors.size()];
    const double size = std::floor(static_cast<double>(shape[axis + 2]) * factor);
    if (!(size >= 1 && size <= std::numeric_limits<std::int32_t>::max()))
      fail("interpolate: scale_factor {} gives dimension {} of {} the size {}", factor, axis + 2, shape, size);
    sizes.push_back(static_cast<std::int64_t>(size));
  }
  return sizes;
}

Value resize_axis(Value x, int axis, const Shape& sizes, DType dtype, const InterpolateOptions& options) {
  const std::int64_t to = sizes[axis - 1];
  const std::int64_t from = x.shape()[axis];
  const bool aligned = options.align_corners.value_or(false);
  const std::vector<double>& factors = options.scale_factor;
  const bool by_factor = !factors.empty() && !options.recompute_scale_factor;
  const auto ratio = [](std::int64_t a, std::int64_t b) {
    return b > 0 ? static_cast<double>(a) / static_cast<double>(b) : 0;
  };
  const double scale = aligned     ? ratio(from - 1, to - 1)
                       : by_factor ? 1 / factors[(axis - 1) % factors.size()]
                                   : ratio(from, to);
  const Resizing resizing{.from = from, .to = to, .scale = scale, .align_corners = aligned, .dtype = dtype};
  const bool is_cubic = options.mode == InterpolateMode::Bicubic;
  if (options.antialias) return from == to ? x : resize_without_aliases(x, axis, resizing, is_cubic);
  if (axes_of_mode(options.mode) != 0) return resize_smoothly(x, axis, resizing, is_cubic);
  const bool is_small_image = sizes.size() == 2 && sizes[0] + sizes[1] <= 128;
  return pick_along(x, axis, nearest_pixels(resizing, options.mode == InterpolateMode::NearestExact, is_small_image));
}

/// The batch dimensions of an image for `pixel_shuffle`, as one, followed by its three own.
std::array<std::int64_t, 4> shuffled_sizes(std::string_view op, const Shape& shape, std::int64_t factor) {
  if (shape.size() < 3) fail("{}: the input {} must have at least 3 dimensions", op, shape);
  per_axis(op, "the factor", factor, 1, 1);
  return {shape.product(0, shape.size() - 3), shape[-3], shape[-2], shape[-1]};
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<std::int64_t>& widths, PadMode mode) {
  if (mode == PadMode::Zeros) return pad(x, widths);
  return compute_contiguous([&] {
    Value v = value_of("pad", x);
    if (widths.size() % 2 != 0 || std::ssize(widths) / 2 > v.rank())
      fail("pad: {} widths are not pairs, at most one for each dimension of {}", widths.size(), v.shape());
    for (std::int64_t i = 0; i < std::ssize(widths); i += 2)
      v = pad_with_own(v, v.rank() - 1 - (i / 2), widths[i], widths[i + 1], mode);
    return v;
  });
}

Tensor pixel_shuffle(const Tensor& x, std::int64_t upscale_factor) {
  return compute_contiguous([&] {
    const Value v = value_of("pixel_shuffle", x);
    const std::int64_t r = upscale_factor;
    const auto [count, channels, height, width] = shuffled_sizes("pixel_shuffle", v.shape(), r);
    if (channels % (r * r) != 0) fail("pixel_shuffle: {} channels are no multiple of {} squared", channels, r);
    const Shape split{count, channels / (r * r), r, r, height, width};
    check_shape("pixel_shuffle", split);
    return reshape(permute(reshape(v, split), {0, 1, 4, 2, 5, 3}),
                   v.shape().with(-3, split[1]).with(-2, height * r).with(-1, width * r));
  });
}

Tensor pixel_unshuffle(const Tensor& x, std::int64_t downscale_factor) {
  return compute_contiguous([&] {
    const Value v = value_of("pixel_unshuffle", x);
    const std::int64_t r = downscale_factor;
    const auto [count, channels, height, width] = shuffled_sizes("pixel_unshuffle", v.shape(), r);
    if (height % r != 0 || width % r != 0) fail("pixel_unshuffle: {} by {} are no multiples of {}", height, width, r);
    const Shape split{count, channels, height / r, r, width / r, r};
    check_shape("pixel_unshuffle", split);
    return reshape(permute(reshape(v, split), {0, 1, 3, 5, 2, 4}),
                   v.shape().with(-3, channels * r * r).with(-2, split[2]).with(-1, split[4]));
  });
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  constexpr std::string_view op = "interpolate";
  const Shape sizes = interpolated_sizes(shape_of(op, x), options);
  if (options.mode == InterpolateMode::Area) return adaptive_avg_pool(op, sizes.size(), x, sizes);
  return record([&] {
    const bool mixes = axes_of_mode(options.mode) != 0;
    const ImageBatch images(op, sizes.size(), mixes ? widen(floating_value(op, x)) : value_of(op, x));
    images.require_pixels();
    images.last_shape(sizes, images.channels());
    Value v = images.channels_last();
    for (int axis = sizes.size(); axis > 0; --axis)
      v = resize_axis(v, axis, sizes, widened(floating_or_default(x.dtype())), options);
    return images.result(cast(v, x.dtype()));
  });
}

}  // namespace warmfuse
