// Shapes, and the operators that make tensors or move their elements.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "onnx/operator.h"
#include "runtime/ops/common.h"

namespace warmfuse::onnx {
namespace {

/// All axes unless some are listed.
Shape listed_or_first(const Integers& listed, std::size_t count, int rank) {
  Integers axes = listed;
  for (std::size_t axis = 0; listed.empty() && axis < count; ++axis) axes.push_back(static_cast<std::int64_t>(axis));
  if (axes.size() != count) fail("it has {} axes, and bounds for {}", axes.size(), count);
  return axes_among(axes, rank);
}

Outputs run_shape(const Call& c) {
  const Shape shape = c.value(0).shape();
  const std::int64_t start = ops::clip_bound(c.integer("start", 0), shape.size());
  const std::int64_t end = std::max(start, ops::clip_bound(c.integer("end", shape.size()), shape.size()));
  return Value::list({shape.begin() + start, shape.begin() + end});
}

Outputs run_reshape(const Call& c) {
  const Shape own = c.value(0).shape();
  Shape shape = c.value(1).integers();
  for (int axis = 0; axis < std::min(own.size(), shape.size()) && !c.flag("allowzero"); ++axis) {
    if (shape[axis] == 0) shape[axis] = own[axis];
  }
  if (auto* const open = std::ranges::find(shape, -1); open != shape.end()) {
    const Shape others = shape.erased(open - shape.begin());
    ops::check_shape("reshape", others);
    if (others.numel() > 0 && own.numel() % others.numel() == 0) *open = own.numel() / others.numel();
  }
  return reshaped(c.value(0), shape);
}

Outputs run_flatten(const Call& c) {
  const Shape own = c.value(0).shape();
  const std::int64_t axis = c.integer("axis", 1) == own.size() ? own.size() : c.axis(own.size(), 1);
  return reshaped(c.value(0), {own.product(0, axis), own.product(axis, own.size())});
}

Outputs run_squeeze(const Call& c) {
  const Shape own = c.value(0).shape();
  const Shape axes = axes_among(c.list("axes", 1), own.size());
  Shape shape;
  for (int axis = 0; axis < own.size(); ++axis) {
    const bool is_dropped = axes.empty() ? own[axis] == 1 : std::ranges::count(axes, axis) > 0;
    if (is_dropped && own[axis] != 1) fail("the axis {} of {} does not have size 1", axis, own);
    if (!is_dropped) shape.push_back(own[axis]);
  }
  return reshaped(c.value(0), shape);
}

Outputs run_unsqueeze(const Call& c) {
  Shape shape = c.value(0).shape();
  const Integers listed = c.list("axes", 1);
  Shape axes = axes_among(listed, shape.size() + std::ssize(listed));
  std::ranges::sort(axes);
  for (const std::int64_t axis : axes) shape = shape.inserted(axis, 1);
  return reshaped(c.value(0), shape);
}

Outputs run_transpose(const Call& c) {
  const int rank = c.value(0).dim();
  Integers reversed(rank);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Shape order = axes_among(c.integers("perm", reversed), rank);
  if (order.size() != rank) fail("the order {} does not fit {}", order, c.value(0).shape());
  return permuted(c.value(0), order);
}

Outputs run_slice(const Call& c) {
  Value x = c.value(0);
  const Integers starts = c.list("starts", 1);
  const Integers ends = c.list("ends", 2);
  const Integers steps = c.has(4) ? c.value(4).integers() : Integers(starts.size(), 1);
  const Shape axes = listed_or_first(c.list("axes", 3), starts.size(), x.dim());
  if (ends.size() != starts.size() || steps.size() != starts.size())
    fail("its starts, ends and steps differ in number");
  for (int i = 0; i < axes.size(); ++i) {
    const std::int64_t size = x.shape()[axes[i]];
    if (steps[i] == 0) fail("a step is 0");
    if (size == 0) continue;
    const std::int64_t step = std::clamp(steps[i], -size, size);
    const std::int64_t back = step < 0 ? 1 : 0;
    const std::int64_t start = std::min(ops::clip_bound(starts[i], size), size - back);
    const std::int64_t end = std::clamp(ends[i] < 0 ? ends[i] + size : ends[i], -back, size - back);
    const std::int64_t count = std::max<std::int64_t>((end - start + step - (step < 0 ? -1 : 1)) / step, 0);
    x = sliced(x, axes[i], start, count, step);
  }
  return x;
}

Values split_by(const Value& x, std::int64_t axis, const Integers& sizes) {
  const std::int64_t size = x.shape()[axis];
  Values parts;
  std::int64_t start = 0;
  for (const std::int64_t count : sizes) {
    if (count < 0 || count > size - start) break;
    parts.push_back(sliced(x, axis, start, count));
    start += count;
  }
  if (start != size || parts.size() != sizes.size()) fail("its sizes do not add up to axis {} of {}", axis, x.shape());
  return parts;
}

/// `count` parts of `each`, of which the last may be shorter.
Integers even_sizes(std::int64_t size, std::int64_t each, std::int64_t count) {
  require_few(count, "parts");
  Integers sizes;
  for (std::int64_t i = 0; i < count; ++i) sizes.push_back(std::clamp<std::int64_t>(size - (i * each), 0, each));
  return sizes;
}

Outputs run_split(const Call& c) {
  const std::int64_t axis = c.axis(c.value(0).dim(), 0);
  const std::int64_t size = c.value(0).shape()[axis];
  const std::int64_t count = std::max<std::int64_t>(std::ssize(c.node.outputs), 1);
  const Integers sizes = c.list("split", 1);
  return split_by(c.value(0), axis, sizes.empty() ? even_sizes(size, (size + count - 1) / count, count) : sizes);
}

Outputs run_split_to_sequence(const Call& c) {
  const Value& x = c.value(0);
  const std::int64_t axis = c.axis(x.dim(), 0);
  if (c.has(1) && c.value(1).dim() > 0) return Value::sequence(split_by(x, axis, c.value(1).integers()));
  const std::int64_t size = x.shape()[axis];
  const std::int64_t each = c.has(1) ? c.value(1).item().integer() : 1;
  if (each < 1) fail("cannot split into parts of {}", each);
  Values parts = split_by(x, axis, even_sizes(size, each, size == 0 ? 0 : 1 + ((size - 1) / each)));
  if (!c.has(1) && !c.flag("keepdims", true)) {
    for (Value& part : parts) part = reshaped(part, x.shape().erased(axis));
  }
  return Value::sequence(parts);
}

Outputs run_constant_of_shape(const Call& c) {
  const Attribute* const given = c.node.attribute("value");
  const Value element = given == nullptr ? Value::of(0, DType::Float32) : reshaped(given->tensor, {});
  return expanded(element, c.value(0).integers());
}

Outputs run_range(const Call& c) {
  const DType dtype = c.value(0).dtype();
  const Scalar start = c.value(0).item();
  const Scalar limit = c.value(1).item();
  const Scalar step = c.value(2).item();
  const double count = std::ceil((limit.real() - start.real()) / step.real());
  if (step.real() != 0 && count <= 0) return Value(Known{.dtype = dtype, .shape = {0}, .elements = {}});
  // Short lists of axes are made so. A longer range is more likely to be positions, which cost no memory as an op.
  if (is_floating(dtype) || !(std::abs(count) <= max_rank)) return arange(start, limit, step, dtype);
  Integers numbers;
  for (std::uint64_t i = 0; i < static_cast<std::uint64_t>(count); ++i)
    numbers.push_back(static_cast<std::int64_t>(start.integer() + (i * step.integer())));
  return converted(Value::list(numbers), dtype);
}

Outputs run_eye_like(const Call& c) {
  const Shape shape = c.value(0).shape();
  require_rank("the input", shape, 2, 2);
  const Tensor columns = arange(shape[1]);
  return eq(columns - arange(shape[0]).unsqueeze(1), c.integer("k", 0)).to(c.dtype("dtype", c.value(0).dtype()));
}

Outputs run_trilu(const Call& c) {
  const std::int64_t diagonal = c.has(1) ? c.value(1).item().integer() : 0;
  return c.flag("upper", true) ? triu(c[0], diagonal) : tril(c[0], diagonal);
}

/// Fills with `filling`, or else by `mode` with the tensor's own elements. A negative width crops.
Value padded_along(const Value& x, std::int64_t axis, std::int64_t before, std::int64_t after, std::string_view mode,
                   Scalar filling) {
  if (before == 0 && after == 0) return x;
  const auto padded = [&](const Tensor& t, std::int64_t first, std::int64_t last) {
    return padded_axis(t, axis, first, last, filling);
  };
  const Shape added{std::max<std::int64_t>(before, 0), std::max<std::int64_t>(after, 0)};
  ops::check_shape("pad", added);
  // One end may crop what the other has filled.
  if (mode == "constant") return padded(padded(x.tensor(), added[0], added[1]), before - added[0], after - added[1]);
  const Tensor cropped = padded(x.tensor(), before - added[0], after - added[1]);
  const std::int64_t size = cropped.size(axis);
  const Tensor place = arange(-added[0], size + added[1]);
  if (mode == "wrap") return index_select(cropped, axis, place % size);
  if (mode == "edge" || size == 1) return index_select(cropped, axis, clamp(place, 0, size - 1));
  const Tensor phase = place % (2 * (size - 1));
  return index_select(cropped, axis, minimum(phase, (2 * (size - 1)) - phase));
}

Outputs run_pad(const Call& c) {
  Value x = c.value(0);
  const Integers widths = c.list("pads", 1);
  const Shape axes = listed_or_first(c.list("axes", 3), widths.size() / 2, x.dim());
  if (widths.size() % 2 != 0 || (!c.has(3) && axes.size() != x.dim()))
    fail("it has {} pads, which does not fit {}", widths.size(), x.shape());
  const bool has_filling = c.has(2) && c.value(2).shape().numel() > 0;
  const Scalar filling = has_filling ? c.value(2).item() : Scalar(c.real("value", 0));
  for (int i = 0; i < axes.size(); ++i)
    x = padded_along(x, axes[i], widths[i], widths[i + axes.size()], c.text("mode", "constant"), filling);
  return x;
}

Outputs run_center_crop_pad(const Call& c) {
  Value x = c.value(0);
  const Shape sizes = c.value(1).integers();
  ops::check_shape("its shape", sizes);
  const Shape axes = listed_or_first(c.integers("axes"), sizes.size(), x.dim());
  for (int i = 0; i < axes.size(); ++i) {
    const std::int64_t more = sizes[i] - x.shape()[axes[i]];
    x = padded_along(x, axes[i], more / 2, more - (more / 2), "constant", 0);
  }
  return x;
}

/// The two modes differ in whether a block's channels lie together, as they do in `pixel_shuffle`.
Tensor regrouped(const Call& c, const Tensor& x, bool blocks_first) {
  require_rank("the input", x.shape(), 4, 4);
  if (c.text("mode") == "CRD") return x;
  const Shape block = Shape::filled(2, c.integer("blocksize"));
  ops::check_shape("blocksize", block);
  const Shape sizes = blocks_first ? Shape{block.numel(), -1} : Shape{-1, block.numel()};
  return unflatten(x, 1, sizes).transpose(1, 2).flatten(1, 2);
}

constexpr auto layout_table = std::to_array<Operator>({
    {"Identity", [](const Call& c) -> Outputs { return c.value(0); }},
    {"Shape", run_shape, "start end"},
    {"Size", [](const Call& c) -> Outputs { return Value::of(c.value(0).shape().numel(), DType::Int64); }},
    {"Reshape", run_reshape, "allowzero"},
    {"Flatten", run_flatten, "axis"},
    {"Squeeze", run_squeeze, "axes"},
    {"Unsqueeze", run_unsqueeze, "axes"},
    {"Transpose", run_transpose, "perm"},
    {"Slice", run_slice, "starts ends axes"},
    {"Split", run_split, "axis split num_outputs"},
    {"SplitToSequence", run_split_to_sequence, "axis keepdims"},
    {"Concat", [](const Call& c) -> Outputs { return joined(c.values(), c.axis(c.value(0).dim())); }, "axis"},
    {"Expand", [](const Call& c) -> Outputs { return expanded(c.value(0), c.value(1).integers()); }},
    {"Tile", [](const Call& c) -> Outputs { return repeat(c[0], c.value(1).integers()); }},
    {"ConstantOfShape", run_constant_of_shape, "value"},
    {"Range", run_range, "stash_type", inputs_from(0)},
    {"EyeLike", run_eye_like, "dtype k"},
    {"Trilu", run_trilu, "upper"},
    {"Pad", run_pad, "mode=constant|reflect|edge|wrap pads value", inputs_from(1)},
    {"CenterCropPad", run_center_crop_pad, "axes"},
    {"DepthToSpace",
     [](const Call& c) -> Outputs { return pixel_shuffle(regrouped(c, c[0], true), c.integer("blocksize")); },
     "blocksize mode=DCR|CRD"},
    {"SpaceToDepth",
     [](const Call& c) -> Outputs { return regrouped(c, pixel_unshuffle(c[0], c.integer("blocksize")), false); },
     "blocksize mode=DCR|CRD"},
});

}  // namespace

std::span<const Operator> layout_operators() { return layout_table; }

}  // namespace warmfuse::onnx
