#include "ir/convolution.h"

#include <algorithm>
#include <vector>

#include "ir/layout.h"

namespace warmfuse::ir {
namespace {

/// The examples' channels side by side: [B, N, sizes..., C] as [N, sizes..., B * C].
Value examples_as_groups(Value x) { return join_examples(x, x.rank() - 2); }

/// The image's shape with its padding, and with all that the last patch reaches.
Shape padded_image(const ConvolutionSizes& sizes) {
  Shape shape = sizes.image;
  for (int axis = 0; axis < sizes.axes(); ++axis) {
    const std::int64_t last = sizes.position(axis, sizes.output[axis + 1] - 1, sizes.weight[axis + 2] - 1);
    shape[axis + 1] = sizes.window.padding.at(axis) + std::max(shape[axis + 1], last + 1);
  }
  return shape;
}

/// For each element of the patches, as [N, positions * taps, C], its pixel in the padded image.
Value patch_index(Builder& builder, const ConvolutionSizes& sizes) {
  const Shape padded = pixels_of(padded_image(sizes));
  Shape table = pixels_of(sizes.output);
  for (const std::int64_t length : sizes.kernel()) table.push_back(length);
  Value index;
  for (int i = 0; i < table.size(); ++i) {
    const int axis = i % sizes.axes();
    const std::int64_t step =
        (i == axis ? sizes.window.stride : sizes.window.dilation).at(axis) * padded.product(axis + 1, padded.size());
    const Value steps = slice(builder.iota({table[i] * step}), 0, 0, table[i], step);
    const Value term = broadcast(reshape(steps, Shape::filled(table.size(), 1).with(i, table[i])), table);
    index = index ? index + term : term;
  }
  return broadcast(reshape(index, {table.numel(), 1}), {sizes.image[0], table.numel(), sizes.image.back()});
}

}  // namespace

ConvolutionSizes ConvolutionSizes::of(const Node& node, const Shape& a, const Shape& b) {
  const auto window = node.attrs.as<attr::Window>();
  if (node.op == Op::Convolution) return {.image = a, .weight = b, .output = node.shape, .window = window};
  if (node.op == Op::ConvolutionImage) return {.image = node.shape, .weight = b, .output = a, .window = window};
  return {.image = a, .weight = node.shape, .output = b, .window = window};
}

ConvolutionSizes ConvolutionSizes::of(const Program& program, const Node& node) {
  return of(node, program[node.inputs[0]].shape, program[node.inputs[1]].shape);
}

bool ConvolutionSizes::is_valid() const {
  if (axes() < 1 || axes() > attr::Window::max_axes || weight.size() != image.size() || output.size() != image.size())
    return false;
  return window.groups > 0 && std::ranges::min(window.stride) > 0 && std::ranges::min(window.dilation) > 0 &&
         std::ranges::min(window.padding) >= 0 && image[0] == output[0] && output.back() == weight[0] &&
         weight[0] % window.groups == 0 && image.back() == weight[1] * window.groups;
}

Shape channels_last_order(int rank) {
  Shape order{0};
  for (int axis = 2; axis < rank; ++axis) order.push_back(axis);
  order.push_back(1);
  return order;
}

Shape channels_first_order(int rank) { return inverse_permutation(channels_last_order(rank)); }

Value wide_convolution(Op op, Value a, Value b, const Shape& shape, const attr::Window& window) {
  return a.builder->add(op, widened(a.dtype()), shape, {a.id, b.id}, window);
}

Value convolution_derivative(Value result, std::size_t operand, Value grad) {
  const Op op = result.node().op;
  const auto window = result.node().attrs.as<attr::Window>();
  const Value x = (*result.builder)[result.node().inputs[operand]];
  const Value other = (*result.builder)[result.node().inputs[1 - operand]];
  grad = cast(grad, x.dtype());
  const auto by = [&](Op form, Value a, Value b) {
    return cast(wide_convolution(form, a, b, x.shape(), window), x.dtype());
  };
  if (op == Op::Convolution)
    return operand == 0 ? by(Op::ConvolutionImage, grad, other) : by(Op::ConvolutionWeight, other, grad);
  if (op == Op::ConvolutionImage) return by(operand == 0 ? Op::Convolution : Op::ConvolutionWeight, grad, other);
  return by(operand == 0 ? Op::ConvolutionImage : Op::Convolution, other, grad);
}

Value batch_convolution(const Node& node, std::span<const BatchOperand> operands, std::int64_t size) {
  auto window = node.attrs.as<attr::Window>();
  const Shape result = node.shape.inserted(0, size);
  const Shape taller = node.shape.with(0, size * node.shape[0]);
  const Value a = stacked(operands[0], size);
  if (size == 0) return a.builder->constant(0, node.dtype, result);
  if (node.op != Op::ConvolutionWeight && !operands[1].is_stacked)
    return reshape(wide_convolution(node.op, join_examples(a, 0), operands[1].value, taller, window), result);

  // Each example has a weight of its own, and so has groups of its own.
  window.groups *= static_cast<std::int32_t>(size);
  const Value first = examples_as_groups(a);
  const Value b = stacked(operands[1], size);
  if (node.op == Op::ConvolutionWeight)
    return reshape(wide_convolution(node.op, first, examples_as_groups(b), taller, window), result);
  const int last = node.shape.size() - 1;
  const Value wide =
      wide_convolution(node.op, first, join_examples(b, 0), node.shape.with(last, size * node.shape[last]), window);
  Shape order{last};
  for (int axis = 0; axis <= last; ++axis) order.push_back(axis < last ? axis : last + 1);
  return permute(reshape(wide, node.shape.inserted(last, size)), order);
}

Value patches_of(Value image, const ConvolutionSizes& sizes) {
  Builder& builder = *image.builder;
  const Shape padded = padded_image(sizes);
  for (int axis = 1; axis <= sizes.axes(); ++axis) {
    const Shape shape = image.shape();
    const std::int64_t before = sizes.window.padding.at(axis - 1);
    const std::int64_t after = padded[axis] - before - shape[axis];
    std::vector<Value> parts;
    if (before > 0) parts.push_back(builder.constant(0, image.dtype(), shape.with(axis, before)));
    parts.push_back(image);
    if (after > 0) parts.push_back(builder.constant(0, image.dtype(), shape.with(axis, after)));
    image = concat(parts, axis);
  }
  const Value rows = reshape(image, {padded[0], pixels_of(padded).numel(), padded.back()});
  return reshape(gather(rows, patch_index(builder, sizes), 1),
                 {padded[0], pixels_of(sizes.output).numel(), sizes.taps(), padded.back()});
}

Value sum_of_patches(Value patches, const ConvolutionSizes& sizes) {
  Builder& builder = *patches.builder;
  const Shape padded = padded_image(sizes);
  const Value index = patch_index(builder, sizes);
  const Value zeros = builder.constant(0, patches.dtype(), {padded[0], pixels_of(padded).numel(), padded.back()});
  Value image = reshape(scatter_add(zeros, index, reshape(patches, index.shape()), 1), padded);
  for (int axis = 1; axis <= sizes.axes(); ++axis)
    image = slice(image, axis, sizes.window.padding.at(axis - 1), sizes.image[axis]);
  return image;
}

}  // namespace warmfuse::ir
