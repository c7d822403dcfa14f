#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ir/convolution.h"
#include "jit/cpu/instructions.h"

// A convolution and its transpose have one form here: each pixel of a target sums a few pixels of a source. All have
// three spatial axes, of which the first may have size 1. Strides and offsets count elements.
namespace warmfuse::exec::cpu::convolution {

using Point = std::array<std::int64_t, 3>;

/// A dense batch of channels-last images.
struct Images {
  Place place;
  Point sizes;
  std::int64_t channels;

  /// The number of a pixel, counted through the whole batch.
  std::int64_t pixel(std::int64_t example, const Point& at) const {
    return (((((example * sizes[0]) + at[0]) * sizes[1]) + at[1]) * sizes[2]) + at[2];
  }
};

/// One element of the kernel.
struct Tap {
  Point offset;         ///< In the source.
  std::int64_t weight;  ///< Its offset in the weight.
};

/// The target's pixels that use the same taps. A convolution has one phase, and a transposed one has a phase for each
/// remainder by its stride, so that it multiplies no gaps.
struct Phase {
  /// Its pixel i lies at `first + i * step` in the target, and reads the source at `i * stride + offset`.
  Point first;
  Point step;
  Point count;
  Point stride;
  std::vector<Tap> taps;  ///< In the order of their offsets.

  std::int64_t pixels() const { return count[0] * count[1] * count[2]; }
};

/// Goes through a phase's pixels in all examples.
struct Cursor {
  Cursor(const Phase& of, std::int64_t position);

  void advance();
  Point in_target() const;

  const Phase& phase;
  std::int64_t example;
  Point at;
};

/// For a ConvolutionWeight the source is the image, the target is the output, and it is the weight that is written.
struct Problem {
  static Problem of(const Context& context, ir::Id id);

  /// The channels of one group.
  std::int64_t inputs() const { return source.channels / groups; }
  std::int64_t outputs() const { return target.channels / groups; }

  DType dtype;
  std::int64_t examples;
  std::int64_t groups;
  Images source;
  Images target;
  Place weight;
  /// The weight's strides: from group to group, and along a group's channels in the source and in the target.
  std::int64_t group_stride;
  std::int64_t input_stride;
  std::int64_t output_stride;
  std::vector<Phase> phases;
};

}  // namespace warmfuse::exec::cpu::convolution
