// Convolutions and pooling.

#include <algorithm>
#include <array>
#include <limits>

#include "onnx/operator.h"
#include "runtime/ops/common.h"

namespace warmfuse::onnx {
namespace {

constexpr std::int64_t largest_setting = std::numeric_limits<std::int32_t>::max();

/// `count` numbers that a window is laid out with.
Shape window_setting(const Call& c, std::string_view name, int count, std::int64_t least) {
  const Shape given = c.integers(name, Integers(count, least));
  const auto fits = [&](std::int64_t number) { return number >= least && number <= largest_setting; };
  if (given.size() != count || !std::ranges::all_of(given, fits))
    fail("its {} are {}, and must be {} numbers of at least {}", name, given, count, least);
  return given;
}

Shape spatial_sizes(const Shape& shape) {
  require_rank("an input", shape, 3, 5);
  return shape.erased(0).erased(0);
}

/// How a node's kernel moves over its first input.
struct Sliding {
  Sliding(const Call& c, const Shape& kernel_sizes)
      : sizes(spatial_sizes(c.value(0).shape())),
        kernel(kernel_sizes),
        strides(window_setting(c, "strides", sizes.size(), 1)),
        dilations(window_setting(c, "dilations", sizes.size(), 1)) {
    if (kernel.size() != sizes.size()) fail("the kernel {} does not fit the input {}", kernel, c.value(0).shape());
    const Shape pads = window_setting(c, "pads", 2 * sizes.size(), 0);
    const std::string_view mode = c.text("auto_pad", "NOTSET");
    for (int axis = 0; axis < sizes.size(); ++axis) {
      before.push_back(pads[axis]);
      after.push_back(pads[axis + sizes.size()]);
      const std::int64_t stride = strides[axis];
      // So that none of the products below overflows.
      ops::check_shape("an axis by its stride", {sizes[axis], stride});
      ops::check_shape("the kernel by its dilation", {kernel[axis], dilations[axis]});
      if (mode.starts_with("SAME")) {
        const std::int64_t last_start = (sizes[axis] - 1) / stride * stride;
        share_padding(axis, std::max<std::int64_t>(last_start + span(axis) - sizes[axis], 0), mode);
      }
      const std::int64_t room = sizes[axis] + before[axis] + after[axis] - span(axis);
      const bool rounds_up = c.flag("ceil_mode") && mode == "NOTSET";
      const std::int64_t last = (room + (rounds_up ? stride - 1 : 0)) / stride;
      counts.push_back(rounds_up && last * stride >= sizes[axis] + before[axis] ? last : last + 1);
    }
  }
  /// Of a pool.
  explicit Sliding(const Call& c)
      : Sliding(c, window_setting(c, "kernel_shape", spatial_sizes(c.value(0).shape()).size(), 1)) {}

  std::int64_t span(int axis) const { return (dilations[axis] * (kernel[axis] - 1)) + 1; }
  void share_padding(int axis, std::int64_t total, std::string_view mode) {
    before[axis] = std::max<std::int64_t>(mode == "SAME_UPPER" ? total / 2 : total - (total / 2), 0);
    after[axis] = total - before[axis];
  }
  /// Whether PyTorch's pools take its padding.
  bool is_plain() const {
    return before == after && std::ranges::equal(before, kernel, [](auto pad, auto size) { return pad <= size / 2; });
  }
  /// The padding after each axis at which the last window ends.
  Shape reach() const {
    Shape result;
    for (int axis = 0; axis < sizes.size(); ++axis)
      result.push_back(((counts[axis] - 1) * strides[axis]) + span(axis) - sizes[axis] - before[axis]);
    return result;
  }

  Shape sizes;
  Shape kernel;
  Shape strides;
  Shape dilations;
  Shape before;
  Shape after;
  Shape counts;
};

Shape difference(Shape a, const Shape& b) {
  for (int axis = 0; axis < a.size(); ++axis) a[axis] -= b[axis];
  return a;
}

Tensor padded_image(const Tensor& x, const Shape& before, const Shape& after, Scalar filling = 0) {
  Integers widths;
  for (int axis = before.size() - 1; axis >= 0; --axis) widths.insert(widths.end(), {before[axis], after[axis]});
  return std::ranges::count(widths, 0) == std::ssize(widths) ? x : pad(x, widths, filling);
}

Tensor convolved(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return std::array{conv1d, conv2d, conv3d}.at(x.dim() - 3)(x, weight, bias, options);
}

Outputs run_conv(const Call& c) {
  const Sliding w(c, spatial_sizes(c.value(1).shape()));
  Dims both;
  for (int axis = 0; axis < w.sizes.size(); ++axis) both.push_back(std::min(w.before[axis], w.after[axis]));
  return convolved(padded_image(c[0], difference(w.before, both), difference(w.after, both)), c[1], c.optional(2),
                   {.stride = w.strides, .padding = both, .dilation = w.dilations, .groups = c.integer("group", 1)});
}

Outputs run_conv_transpose(const Call& c) {
  Sliding w(c, spatial_sizes(c.value(1).shape()));
  const int axes = w.sizes.size();
  const Shape extra = window_setting(c, "output_padding", axes, 0);
  const Integers wanted = c.integers("output_shape");
  const std::string_view mode = c.text("auto_pad", "NOTSET");
  if (!wanted.empty() && (std::ssize(wanted) < axes || std::ranges::min(wanted) < 0))
    fail("its output_shape does not fit the input {}", c.value(0).shape());
  for (int axis = 0; axis < axes && (!wanted.empty() || mode.starts_with("SAME")); ++axis) {
    const std::int64_t whole = ((w.sizes[axis] - 1) * w.strides[axis]) + w.span(axis) + extra[axis];
    const std::int64_t size = wanted.empty() ? w.sizes[axis] * w.strides[axis] : wanted[wanted.size() - axes + axis];
    ops::check_shape("output_shape", {size});
    w.share_padding(axis, whole - size, mode);
  }
  const auto transposed = std::array{conv_transpose1d, conv_transpose2d, conv_transpose3d}.at(axes - 1);
  ConvTransposeOptions options{.stride = w.strides, .groups = c.integer("group", 1), .dilation = w.dilations};
  if (w.before == w.after && std::ranges::equal(extra, w.strides, std::less())) {
    options.padding = w.before;
    options.output_padding = extra;
    return transposed(c[0], c[1], c.optional(2), options);
  }
  const Tensor cut = padded_image(transposed(c[0], c[1], {}, options), difference(Shape::filled(axes, 0), w.before),
                                  difference(extra, w.after));
  return c.has(2) ? cut + along_axis(c[2], 1, cut.dim()) : cut;
}

/// From positions in a channel of `padded` sizes to those in the whole input.
Tensor positions_in_input(const Call& c, const Sliding& w, const Tensor& in_channel, const Shape& padded,
                          const Shape& before) {
  const int axes = w.sizes.size();
  const Shape planes = Shape::filled(axes + 2, 1).with(0, in_channel.size(0)).with(1, in_channel.size(1));
  Tensor position = arange(planes.numel()).reshape(planes) * w.sizes.numel();
  for (int axis = 0; axis < axes; ++axis) {
    const Tensor along = (floor_divide(in_channel, padded.product(axis + 1, axes)) % padded[axis]) - before[axis];
    const std::int64_t stride = c.flag("storage_order") ? w.sizes.product(0, axis) : w.sizes.product(axis + 1, axes);
    position = position + (clamp(along, 0, w.sizes[axis] - 1) * stride);
  }
  return position;
}

Outputs run_max_pool(const Call& c) {
  const Sliding w(c);
  const int axes = w.sizes.size();
  const bool is_plain = w.is_plain() && (!c.flag("ceil_mode") || c.text("auto_pad", "NOTSET") == "NOTSET");
  const Scalar least = extreme_of(c[0].dtype(), false);
  const Tensor x = is_plain ? c[0] : padded_image(c[0], w.before, w.reach(), least);
  const Shape none = Shape::filled(axes, 0);
  const auto pool = std::array{max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices}.at(axes - 1);
  const auto [values, indices] = pool(x, w.kernel,
                                      {.stride = w.strides,
                                       .padding = is_plain ? w.before : none,
                                       .dilation = w.dilations,
                                       .ceil_mode = is_plain && c.flag("ceil_mode")});
  if (!c.wants(1)) return values;
  return {values, positions_in_input(c, w, indices, spatial_sizes(x.shape()), is_plain ? none : w.before)};
}

/// Of an input that has its padding already, up to the last window's end.
Tensor window_sums(const Tensor& padded, const Sliding& w) {
  const std::int64_t channels = padded.size(1);
  return convolved(padded, ones(w.kernel.inserted(0, 1).inserted(0, channels), padded.dtype()), {},
                   {.stride = w.strides, .dilation = w.dilations, .groups = channels});
}

Outputs run_average_pool(const Call& c) {
  const Sliding w(c);
  const Tensor sums = window_sums(padded_image(c.wide(0), w.before, w.reach()), w);
  const Tensor inside = ones(w.sizes.inserted(0, 1).inserted(0, 1), sums.dtype());
  const Tensor counted = padded_image(inside, w.before, w.after, c.flag("count_include_pad") ? 1 : 0);
  const Shape none = Shape::filled(w.sizes.size(), 0);
  return (sums / window_sums(padded_image(counted, none, difference(w.reach(), w.after)), w)).to(c[0].dtype());
}

Outputs run_lp_pool(const Call& c) {
  const Sliding w(c);
  const auto p = static_cast<double>(c.integer("p", 2));
  const Tensor sums = window_sums(padded_image(pow(abs(c.wide(0)), p), w.before, w.reach()), w);
  // The root is infinitely steep at 0, so a window of zeros would have a gradient of NaN.
  const Tensor is_zero = sums == 0;
  return where(is_zero, 0, pow(where(is_zero, 1, sums), 1 / p)).to(c[0].dtype());
}

Dims spatial_axes(const Call& c) {
  require_rank("the input", c.value(0).shape(), 3, max_rank);
  return axes_from(2, c.value(0).dim());
}

Outputs run_local_response_norm(const Call& c) {
  const Tensor x = c.wide(0);
  require_rank("the input", x.shape(), 2, max_rank);
  const std::int64_t size = c.integer("size");
  if (size < 1 || size > largest_setting) fail("its size cannot be {}", size);
  const Tensor squares = square(x).reshape({x.size(0), 1, x.size(1), x.shape().product(2, x.dim())});
  const Tensor sums = conv2d(pad(squares, {0, 0, (size - 1) / 2, size / 2}), ones({1, 1, size, 1}, x.dtype()));
  const double scale = c.real("alpha", 1e-4F) / static_cast<double>(size);
  return (x / pow((sums.reshape(x.shape()) * scale) + c.real("bias", 1), c.real("beta", 0.75))).to(c[0].dtype());
}

#define WINDOW_ATTRIBUTES "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape pads strides dilations "
constexpr auto window_table = std::to_array<Operator>({
    {"Conv", run_conv, WINDOW_ATTRIBUTES "group"},
    {"ConvTranspose", run_conv_transpose, WINDOW_ATTRIBUTES "group output_padding output_shape"},
    {"MaxPool", run_max_pool, WINDOW_ATTRIBUTES "ceil_mode storage_order"},
    {"AveragePool", run_average_pool, WINDOW_ATTRIBUTES "ceil_mode count_include_pad"},
    {"LpPool", run_lp_pool, WINDOW_ATTRIBUTES "ceil_mode p"},
    {"GlobalAveragePool", [](const Call& c) -> Outputs { return mean(c[0], spatial_axes(c), true); }},
    {"GlobalMaxPool", [](const Call& c) -> Outputs { return amax(c[0], spatial_axes(c), true); }},
    {"GlobalLpPool",
     [](const Call& c) -> Outputs { return norm(c[0], static_cast<double>(c.integer("p", 2)), spatial_axes(c), true); },
     "p"},
    {"LRN", run_local_response_norm, "alpha beta bias size"},
});
#undef WINDOW_ATTRIBUTES

}  // namespace

std::span<const Operator> window_operators() { return window_table; }

}  // namespace warmfuse::onnx
