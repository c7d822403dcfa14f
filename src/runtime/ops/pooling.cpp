#include "warmfuse/ops/pooling.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ir/convolution.h"
#include "runtime/ops/images.h"
#include "support/arithmetic.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Windows of one size at even steps.
struct SlidingWindows {
  SlidingWindows(const ImageBatch& images, const Dims& kernel_size, const MaxPoolOptions& options)
      : kernel(images.per_axis("kernel_size", kernel_size, 1)),
        stride(options.stride.empty() ? kernel : images.per_axis("stride", options.stride, 1)),
        padding(images.per_axis("padding", options.padding, 0)),
        dilation(images.per_axis("dilation", options.dilation, 1)) {
    images.require_pixels();
    for (int axis = 0; axis < images.axes; ++axis) {
      if (padding[axis] > kernel[axis] / 2)
        fail("{}: the padding {} is more than half of the kernel {}", images.op, padding, kernel);
      const std::int64_t size = images.sizes()[axis];
      const std::int64_t room = size + (2 * padding[axis]) - (dilation[axis] * (kernel[axis] - 1)) - 1 +
                                (options.ceil_mode ? stride[axis] - 1 : 0);
      if (room < 0) fail("{}: the kernel {} does not fit into the padded input {}", images.op, kernel, images.given);
      const std::int64_t last = room / stride[axis];
      counts.push_back(options.ceil_mode && last * stride[axis] >= size + padding[axis] ? last : last + 1);
    }
  }

  /// Where each window starts, in a table with a row for each.
  Value starts(int axis, std::int64_t columns) const {
    const Value row = positions({counts[axis], columns}, 0);
    const Value unpadded = row * scalar_like(row, stride[axis]);
    return unpadded - scalar_like(row, padding[axis]);
  }

  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation;
  Shape counts;
};

/// The positions in each window along one axis. One that is outside repeats its neighbour, which changes no choice.
Value sliding_table(const SlidingWindows& windows, int axis, std::int64_t size) {
  const std::int64_t step = windows.dilation[axis];
  const Value start = windows.starts(axis, std::min(windows.kernel[axis], divide_up(size, step)));
  const Value dilation = scalar_like(start, step);
  const Value first = call(Op::Maximum, start, call(Op::Remainder, start, dilation));
  const Value end = scalar_like(start, size - 1);
  const Value last_inside = end - call(Op::Remainder, end - start, dilation);
  const Value last = call(Op::Minimum, last_inside, start + scalar_like(start, (windows.kernel[axis] - 1) * step));
  return call(Op::Minimum, first + (positions(start.shape(), 1) * dilation), last);
}

/// For each of [N, windows, C], the pixel of `rows` that wins. `table` has a row of pixels for each window.
Value choose_greatest(Value rows, Value table) {
  const std::int64_t windows = table.shape()[0];
  const std::int64_t taps = table.shape()[1];
  const Shape shape = rows.shape().with(1, windows);
  // One loop compares a small window's elements in turn. A larger one would not fit into a kernel.
  if (constexpr std::int64_t most_in_turn = 9; taps <= most_in_turn) {
    Value best;
    Value chosen;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const Value pixel = broadcast(slice(table, 1, tap, 1), shape);
      const Value seen = gather(rows, pixel, 1);
      const Value wins = tap == 0 ? Value() : call(Op::Or, call(Op::Less, best, seen), is_nan(seen));
      best = wins ? select(wins, seen, best) : seen;
      chosen = wins ? select(wins, pixel, chosen) : pixel;
    }
    return chosen;
  }
  const Shape all = shape.inserted(2, taps);
  const Value seen =
      reshape(gather(rows, broadcast(reshape(table, {windows * taps, 1}), shape.with(1, windows * taps)), 1), all);
  const Value pixel = broadcast(reshape(table, {windows, taps, 1}), all);
  const Value is_greatest = call(Op::Equal, seen, broadcast(reduce(Op::Max, seen, {2}), all));
  const Value first = reduce(Op::Min, select(is_greatest, pixel, scalar_like(pixel, rows.shape()[1])), {2});
  const Value last_nan = reduce(Op::Max, select(is_nan(seen), pixel, constant_like(pixel, -1)), {2});
  return reshape(select(call(Op::Less, last_nan, zero_like(last_nan)), first, last_nan), shape);
}

/// `tables` has, for each axis, the positions in each window. With `may_be_empty`, -1 or less marks a window of
/// padding.
ValuesAndIndices pool_greatest(const ImageBatch& images, const std::vector<Value>& tables, bool may_be_empty) {
  const Shape sizes = images.sizes();
  Shape grid = Shape::filled(2 * images.axes, 1);
  for (int axis = 0; axis < images.axes; ++axis) {
    grid[axis] = tables[axis].shape()[0];
    grid[images.axes + axis] = tables[axis].shape()[1];
  }
  const std::int64_t windows = grid.product(0, images.axes);
  const Shape counts(std::span(grid.begin(), static_cast<std::size_t>(images.axes)));
  check_shape(images.op, grid);
  check_shape(images.op, {images.count(), grid.numel(), images.channels()});
  Value table;
  Value is_empty;
  for (int axis = 0; axis < images.axes; ++axis) {
    const Shape own =
        Shape::filled(grid.size(), 1).with(axis, grid[axis]).with(images.axes + axis, grid[images.axes + axis]);
    const Value along = broadcast(reshape(tables[axis], own), grid);
    table = table ? (table * scalar_like(table, sizes[axis])) + along : along;
    if (!may_be_empty) continue;
    const Value is_outside = call(Op::Less, along, zero_like(along));
    is_empty = is_empty ? call(Op::Or, is_empty, is_outside) : is_outside;
  }
  if (is_empty) table = select(is_empty, zero_like(table), table);
  const Shape flat{windows, grid.product(images.axes, grid.size())};
  const Value rows = reshape(images.channels_last(), {images.count(), sizes.numel(), images.channels()});
  const Value chosen = choose_greatest(detach(rows), reshape(table, flat));
  Value greatest = gather(rows, chosen, 1);
  if (is_empty) {
    const Value least = constant_like(greatest, is_floating(rows.dtype()) ? Scalar(-infinity) : Scalar(0));
    greatest = select(broadcast(slice(reshape(is_empty, flat), 1, 0, 1), greatest.shape()), least, greatest);
  }
  const Shape result = images.last_shape(counts, images.channels());
  return {.values = images.result(reshape(greatest, result)), .indices = images.result(reshape(chosen, result))};
}

ValuesAndIndices max_pool(std::string_view op, int axes, const Tensor& x, const Dims& kernel_size,
                          const MaxPoolOptions& options) {
  return record([&] {
    const ImageBatch images(op, axes, value_of(op, x));
    if (x.dtype() == DType::Bool) fail("{}: needs numbers, got {}{}", op, x.dtype(), x.shape());
    const SlidingWindows windows(images, kernel_size, options);
    std::vector<Value> tables;
    bool may_be_empty = false;
    for (int axis = 0; axis < axes; ++axis) {
      tables.push_back(sliding_table(windows, axis, images.sizes()[axis]));
      may_be_empty = may_be_empty || (windows.padding[axis] > 0 && windows.dilation[axis] > images.sizes()[axis]);
    }
    return pool_greatest(images, tables, may_be_empty);
  });
}

/// How many elements each window has along one axis, as a vector.
Value window_lengths(const SlidingWindows& windows, int axis, std::int64_t size, bool with_padding) {
  const Value start = windows.starts(axis, 1);
  const std::int64_t margin = with_padding ? windows.padding[axis] : 0;
  const Value end =
      call(Op::Minimum, start + scalar_like(start, windows.kernel[axis]), scalar_like(start, size + margin));
  return end - call(Op::Maximum, start, scalar_like(start, -margin));
}

/// The sums are a depthwise convolution with ones.
Tensor avg_pool(std::string_view op, int axes, const Tensor& x, const Dims& kernel_size,
                const AvgPoolOptions& options) {
  if (options.divisor_override == 0) fail("{}: divisor_override must not be 0", op);
  return record([&] {
    const ImageBatch images(op, axes, widen(floating_value(op, x)));
    const SlidingWindows windows(
        images, kernel_size, {.stride = options.stride, .padding = options.padding, .ceil_mode = options.ceil_mode});
    const std::int64_t channels = images.channels();
    const Shape shape = images.last_shape(windows.counts, channels);
    const Shape weight = windows.kernel.inserted(0, 1).inserted(0, channels);
    check_shape(op, weight);
    const Value sums = wide_convolution(
        Op::Convolution, images.channels_last(), builder().constant(1, widened(x.dtype()), weight), shape,
        window_of(op, windows.stride, windows.dilation, windows.padding, std::max<std::int64_t>(channels, 1)));
    const Shape plane = shape.with(0, 1).with(-1, 1);
    Value divisor = runtime_scalar(options.divisor_override.value_or(1), sums.dtype(), plane);
    for (int axis = 0; axis < axes && !options.divisor_override; ++axis) {
      const Value lengths = window_lengths(windows, axis, images.sizes()[axis], options.count_include_pad);
      const Shape own = Shape::filled(shape.size(), 1).with(axis + 1, shape[axis + 1]);
      divisor = divisor * broadcast(reshape(cast(lengths, sums.dtype()), own), plane);
    }
    return images.result(cast(sums / broadcast(divisor, shape), x.dtype()));
  });
}

/// The first position of each of `count` even windows and the one after its last, in tables as wide as the longest.
std::pair<Value, Value> adaptive_bounds(std::string_view op, std::int64_t size, std::int64_t count) {
  check_shape(op, {size, count});
  const std::int64_t divisor = std::max<std::int64_t>(count, 1);
  const std::int64_t longest = size % divisor == 0 ? size / divisor : std::min(size, divide_up(size, divisor) + 1);
  const Value row = positions({count, longest}, 0);
  const Value scaled = row * scalar_like(row, size);
  const Value parts = scalar_like(row, divisor);
  const Value first = call(Op::FloorDiv, scaled, parts);
  return {first, call(Op::FloorDiv, scaled + scalar_like(row, size + count - 1), parts)};
}

ValuesAndIndices adaptive_max_pool(std::string_view op, int axes, const Tensor& x, const Dims& output_size) {
  return record([&] {
    const ImageBatch images(op, axes, floating_value(op, x));
    images.require_pixels();
    const Shape counts = images.per_axis("output_size", output_size, 0);
    std::vector<Value> tables;
    for (int axis = 0; axis < axes; ++axis) {
      const auto [first, end] = adaptive_bounds(op, images.sizes()[axis], counts[axis]);
      const Value position = first + positions(first.shape(), 1);
      tables.push_back(call(Op::Minimum, position, end - 1));
    }
    return pool_greatest(images, tables, false);
  });
}

}  // namespace

Tensor ops::adaptive_avg_pool(std::string_view op, int axes, const Tensor& x, const Dims& output_size) {
  return record([&] {
    const ImageBatch images(op, axes, widen(floating_value(op, x)));
    images.require_pixels();
    const Shape counts = images.per_axis("output_size", output_size, 0);
    Value v = images.channels_last();
    if (counts.numel() == 1) {
      const Shape shape = images.last_shape(counts, images.channels());
      v = reshape(mean_over(reshape(v, {images.count(), images.sizes().numel(), images.channels()}), {1}), shape);
    }
    for (int axis = 0; axis < axes; ++axis) {
      if (v.shape()[axis + 1] == counts[axis]) continue;
      const auto [first, end] = adaptive_bounds(op, images.sizes()[axis], counts[axis]);
      const Value position = first + positions(first.shape(), 1);
      const Value share = 1.0 / cast(end - first, v.dtype());
      const Value is_inside = call(Op::Less, position, end);
      v = resample(op, v, axis + 1, position, select(is_inside, share, zero_like(share)));
    }
    return images.result(cast(v, x.dtype()));
  });
}

Tensor max_pool1d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  return record([&] { return max_pool1d_with_indices(x, kernel_size, options).values; });
}
Tensor max_pool2d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  return record([&] { return max_pool2d_with_indices(x, kernel_size, options).values; });
}
Tensor max_pool3d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  return record([&] { return max_pool3d_with_indices(x, kernel_size, options).values; });
}

ValuesAndIndices max_pool1d_with_indices(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  return max_pool("max_pool1d", 1, x, kernel_size, options);
}
ValuesAndIndices max_pool2d_with_indices(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  return max_pool("max_pool2d", 2, x, kernel_size, options);
}
ValuesAndIndices max_pool3d_with_indices(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  return max_pool("max_pool3d", 3, x, kernel_size, options);
}

Tensor avg_pool1d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options) {
  return avg_pool("avg_pool1d", 1, x, kernel_size, options);
}
Tensor avg_pool2d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options) {
  return avg_pool("avg_pool2d", 2, x, kernel_size, options);
}
Tensor avg_pool3d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options) {
  return avg_pool("avg_pool3d", 3, x, kernel_size, options);
}

Tensor adaptive_avg_pool1d(const Tensor& x, const Dims& output_size) {
  return adaptive_avg_pool("adaptive_avg_pool1d", 1, x, output_size);
}
Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size) {
  return adaptive_avg_pool("adaptive_avg_pool2d", 2, x, output_size);
}
Tensor adaptive_avg_pool3d(const Tensor& x, const Dims& output_size) {
  return adaptive_avg_pool("adaptive_avg_pool3d", 3, x, output_size);
}

Tensor adaptive_max_pool1d(const Tensor& x, const Dims& output_size) {
  return record([&] { return adaptive_max_pool1d_with_indices(x, output_size).values; });
}
Tensor adaptive_max_pool2d(const Tensor& x, const Dims& output_size) {
  return record([&] { return adaptive_max_pool2d_with_indices(x, output_size).values; });
}
Tensor adaptive_max_pool3d(const Tensor& x, const Dims& output_size) {
  return record([&] { return adaptive_max_pool3d_with_indices(x, output_size).values; });
}

ValuesAndIndices adaptive_max_pool1d_with_indices(const Tensor& x, const Dims& output_size) {
  return adaptive_max_pool("adaptive_max_pool1d", 1, x, output_size);
}
ValuesAndIndices adaptive_max_pool2d_with_indices(const Tensor& x, const Dims& output_size) {
  return adaptive_max_pool("adaptive_max_pool2d", 2, x, output_size);
}
ValuesAndIndices adaptive_max_pool3d_with_indices(const Tensor& x, const Dims& output_size) {
  return adaptive_max_pool("adaptive_max_pool3d", 3, x, output_size);
}

}  // namespace warmfuse
