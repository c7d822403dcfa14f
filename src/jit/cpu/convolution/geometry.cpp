#include "jit/cpu/convolution/geometry.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace warmfuse::exec::cpu::convolution {
namespace {

/// A phase along one axis. Its taps are pairs of an offset in the source and one in the weight.
struct AxisPhase {
  std::int64_t first = 0;
  std::int64_t step = 1;
  std::int64_t count = 1;
  std::int64_t stride = 1;
  std::vector<std::array<std::int64_t, 2>> taps;
};

std::vector<AxisPhase> phases_along(const ir::ConvolutionSizes& sizes, int axis, std::int64_t weight_stride,
                                    bool transposed) {
  if (axis < 0) return {{.taps = {{0, 0}}}};
  const std::int64_t stride = sizes.window.stride.at(axis);
  const std::int64_t taps = sizes.weight[axis + 2];
  if (!transposed) {
    AxisPhase phase{.count = sizes.output[axis + 1], .stride = stride, .taps = {}};
    for (std::int64_t tap = 0; tap < taps; ++tap)
      phase.taps.push_back({sizes.position(axis, 0, tap), tap * weight_stride});
    return {phase};
  }
  const std::int64_t size = sizes.image[axis + 1];
  std::vector<AxisPhase> phases;
  phases.reserve(static_cast<std::size_t>(std::min(stride, size)));
  for (std::int64_t first = 0; first < std::min(stride, size); ++first)
    phases.push_back({.first = first, .step = stride, .count = divide_up(size - first, stride), .taps = {}});
  for (std::int64_t tap = taps - 1; tap >= 0; --tap) {
    const std::int64_t position = sizes.position(axis, 0, tap);
    const std::int64_t first = ((position % stride) + stride) % stride;
    if (first < size) phases[first].taps.push_back({(first - position) / stride, tap * weight_stride});
  }
  return phases;
}

Phase crossed(const AxisPhase& a, const AxisPhase& b, const AxisPhase& c) {
  Phase phase{.first = {a.first, b.first, c.first},
              .step = {a.step, b.step, c.step},
              .count = {a.count, b.count, c.count},
              .stride = {a.stride, b.stride, c.stride},
              .taps = {}};
  for (const auto& i : a.taps) {
    for (const auto& j : b.taps) {
      for (const auto& k : c.taps) phase.taps.push_back({.offset = {i[0], j[0], k[0]}, .weight = i[1] + j[1] + k[1]});
    }
  }
  return phase;
}

}  // namespace

Cursor::Cursor(const Phase& of, std::int64_t position)
    : phase(of),
      example(position / of.pixels()),
      at{position / of.count[2] / of.count[1] % of.count[0], position / of.count[2] % of.count[1],
         position % of.count[2]} {}

void Cursor::advance() {
  for (int axis = 2; axis >= 0; --axis) {
    if (++at[axis] < phase.count[axis]) return;
    at[axis] = 0;
  }
  ++example;
}

Point Cursor::in_target() const {
  Point point{};
  for (int axis = 0; axis < 3; ++axis) point[axis] = phase.first[axis] + (at[axis] * phase.step[axis]);
  return point;
}

Problem Problem::of(const Context& context, ir::Id id) {
  const ir::Node& node = context.program[id];
  const ir::ConvolutionSizes sizes = ir::ConvolutionSizes::of(context.program, node);
  const bool transposed = node.op == ir::Op::ConvolutionImage;
  const bool for_weight = node.op == ir::Op::ConvolutionWeight;
  const auto images = [&](ir::Id value) {
    const Shape& shape = context.program[value].shape;
    Images made{.place = context.place_of(context.schedule.placement.layout(value)),
                .sizes = {1, 1, 1},
                .channels = shape.back()};
    std::copy_backward(shape.begin() + 1, shape.end() - 1, made.sizes.end());
    return made;
  };
  const ir::Layout& weight = context.schedule.placement.layout(for_weight ? id : node.inputs[1]);
  Problem problem{.dtype = node.dtype,
                  .examples = sizes.image[0],
                  .groups = sizes.window.groups,
                  .source = images(node.inputs[0]),
                  .target = images(for_weight ? node.inputs[1] : id),
                  .weight = context.place_of(weight),
                  .group_stride = sizes.group_outputs() * weight.strides[0],
                  .input_stride = weight.strides[transposed ? 0 : 1],
                  .output_stride = weight.strides[transposed ? 1 : 0],
                  .phases = {}};
  const auto along = [&](int from_end) {
    const int axis = sizes.axes() - from_end;
    return phases_along(sizes, axis, axis < 0 ? 0 : weight.strides[axis + 2], transposed);
  };
  const std::array axes{along(3), along(2), along(1)};
  for (const AxisPhase& a : axes[0]) {
    for (const AxisPhase& b : axes[1]) {
      for (const AxisPhase& c : axes[2]) problem.phases.push_back(crossed(a, b, c));
    }
  }
  return problem;
}

}  // namespace warmfuse::exec::cpu::convolution
