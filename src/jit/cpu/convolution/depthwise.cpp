#include <algorithm>
#include <functional>
#include <vector>

#include "jit/cpu/convolution/instructions.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu::convolution {
namespace {

using codegen::cpu::TapKernel;

/// Calls `visit` with each element of a tap's rows of weights, in order, and with its offset in the weight.
template <class T, class Visit>
T* for_weights_of(const Problem& problem, const Tap& tap, T* rows, const Visit& visit) {
  const std::int64_t size = problem.inputs();
  for (std::int64_t row = 0; row < size; ++row, rows += problem.source.channels) {
    for (std::int64_t output = 0; output < size; ++output) {
      const std::int64_t first =
          tap.weight + (output * problem.output_stride) + ((output ^ row) * problem.input_stride);
      for (std::int64_t group = 0; group < problem.groups; ++group)
        visit(rows[(group * size) + output], first + (group * problem.group_stride));
    }
  }
  return rows;
}

/// Runs a phase's taps along lines of its pixels. A tap that is outside the source reads zeros.
class TapSweep {
 public:
  TapSweep(KernelBatch& kernels, const Problem& problem, const Phase& phase, bool for_weight)
      : problem_(problem),
        phase_(phase),
        pixel_bytes_(problem.source.channels * size_of(problem.dtype)),
        zeros_(static_cast<std::size_t>(divide_up(std::min(stretch_span, problem.source.sizes[2]) * pixel_bytes_, 8))),
        longest_(divide_up(std::min(stretch_span, problem.source.sizes[2]), phase.stride[2])),
        cuts_{0, phase.count[2]} {
    const std::int64_t taps = std::ssize(phase.taps);
    const auto group = static_cast<int>(problem.inputs());
    const int registers = codegen::cpu::host_target().vector_registers * 3 / 4;
    const std::int64_t parts = divide_up(taps, std::min(codegen::cpu::most_taps, registers / group));
    for (std::int64_t part = 0; part < parts; ++part) {
      const std::int64_t first = part * taps / parts;
      const auto count = static_cast<int>(((part + 1) * taps / parts) - first);
      using enum TapKernel::Form;
      const TapKernel::Form form = for_weight ? AddsToWeights : part > 0 ? AddsToTarget : SetsTarget;
      parts_.push_back(
          {.first = first, .count = count, .code = request(kernels, TapKernel{problem.dtype, form, count, group})});
    }
    for (const Tap& tap : phase.taps) {
      for (const std::int64_t edge : {-tap.offset[2], problem.source.sizes[2] - tap.offset[2]})
        cuts_.push_back(std::min(divide_up(std::max<std::int64_t>(edge, 0), phase.stride[2]), phase.count[2]));
    }
    std::ranges::sort(cuts_);
    cuts_.erase(std::ranges::unique(cuts_).begin(), cuts_.end());
  }

  const Phase& phase() const { return phase_; }

  /// On `count` pixels from `first` on. `weights` has the rows of each tap.
  void run(Frame frame, Address weights, std::int64_t first, std::int64_t count) const {
    for (std::int64_t position = first; position < first + count;) {
      const Cursor cursor(phase_, position);
      const std::int64_t pixels =
          std::min({*std::ranges::upper_bound(cuts_, cursor.at[2]) - cursor.at[2], first + count - position, longest_});
      run_stretch(frame, weights, cursor, pixels);
      position += pixels;
    }
  }

 private:
  static constexpr std::int64_t stretch_span = 128;  // In pixels of the source.

  struct Part {
    std::int64_t first;
    std::int64_t count;
    KernelHandle code;
  };

  void run_stretch(Frame frame, Address weights, const Cursor& cursor, std::int64_t pixels) const {
    const Images& source = problem_.source;
    const Images& target = problem_.target;
    codegen::cpu::TapArgs args{
        .target = target.place.in(frame) + (target.pixel(cursor.example, cursor.in_target()) * pixel_bytes_),
        .target_stride = phase_.step[2] * pixel_bytes_,
        .sources = {},
        .source_stride = phase_.stride[2] * pixel_bytes_,
        .weights = weights,
        .pixels = pixels,
        .channels = source.channels};
    for (std::int64_t pixel = 0; pixel < pixels && parts_.empty(); ++pixel)
      std::fill_n(pointer_to<std::byte>(args.target + (pixel * args.target_stride)), pixel_bytes_, std::byte{0});
    for (const Part& part : parts_) {
      for (std::int64_t i = 0; i < part.count; ++i) {
        Point at = phase_.taps[part.first + i].offset;
        bool inside = true;
        for (int axis = 0; axis < 3; ++axis) {
          at[axis] += cursor.at[axis] * phase_.stride[axis];
          inside = inside && at[axis] >= 0 && at[axis] < source.sizes[axis];
        }
        args.sources[i] = inside ? source.place.in(frame) + (source.pixel(cursor.example, at) * pixel_bytes_)
                                 : address_of(zeros_.data());
      }
      part.code->as<codegen::cpu::TapFunction>()(&args);
      args.weights += part.count * problem_.inputs() * pixel_bytes_;
    }
  }

  const Problem& problem_;
  const Phase& phase_;
  std::int64_t pixel_bytes_;
  std::vector<double> zeros_;
  std::int64_t longest_;  ///< The pixels of a stretch, which then reads no further than the zeros reach.
  std::vector<Part> parts_;
  /// Where along a line a tap enters or leaves the source.
  std::vector<std::int64_t> cuts_;
};

template <class T>
class DepthwiseProduct final : public Instruction {
 public:
  DepthwiseProduct(KernelBatch& kernels, const Problem& problem) : problem_(problem) {
    for (const Phase& phase : problem_.phases) {
      sweeps_.emplace_back(kernels, problem_, phase, false);
      taps_ += std::ssize(phase.taps);
    }
    const std::int64_t elements = problem.examples * problem_.phases.front().pixels() * problem.source.channels;
    tasks_ = divide_up(elements, task_elements);
  }

  void run(Frame frame) const override {
    const std::int64_t per_tap = problem_.inputs() * problem_.source.channels;
    T* const weights = pointer_to<T>(shared_memory(taps_ * per_tap * std::int64_t{sizeof(T)}));
    const T* const from = pointer_to<T>(problem_.weight.in(frame));
    T* rows = weights;
    for (const Phase& phase : problem_.phases) {
      for (const Tap& tap : phase.taps)
        rows = for_weights_of(problem_, tap, rows, [&](T& element, std::int64_t offset) { element = from[offset]; });
    }
    // A task takes the same share of each phase, as those lie between each other.
    parallel_for(tasks_, [&](std::int64_t task) {
      const T* own = weights;
      for (const TapSweep& sweep : sweeps_) {
        const std::int64_t pixels = problem_.examples * sweep.phase().pixels();
        const std::int64_t first = task * pixels / tasks_;
        sweep.run(frame, address_of(own), first, ((task + 1) * pixels / tasks_) - first);
        own += std::ssize(sweep.phase().taps) * per_tap;
      }
    });
  }

 private:
  static constexpr std::int64_t task_elements = 16384;

  Problem problem_;
  std::vector<TapSweep> sweeps_;
  std::int64_t taps_ = 0;
  std::int64_t tasks_;
};

/// Each task sums a block of pixels, and the blocks are added in float64.
template <class T>
class DepthwiseSums final : public Instruction {
 public:
  DepthwiseSums(KernelBatch& kernels, const Problem& problem)
      : problem_(problem),
        sweep_(kernels, problem_, problem_.phases.front(), true),
        pixels_(problem.examples * sweep_.phase().pixels()),
        block_(std::clamp<std::int64_t>(pixels_ / 16, 32, 512)) {}

  void run(Frame frame) const override {
    const std::vector<Tap>& taps = sweep_.phase().taps;
    const std::int64_t size = std::ssize(taps) * problem_.inputs() * problem_.source.channels;
    const std::int64_t stride = round_up(size, 16);
    const std::int64_t blocks = divide_up(pixels_, block_);
    T* const sums = pointer_to<T>(shared_memory(blocks * stride * std::int64_t{sizeof(T)}));
    parallel_for(blocks, [&](std::int64_t block) {
      std::fill_n(sums + (block * stride), size, T{0});
      sweep_.run(frame, address_of(sums + (block * stride)), block * block_,
                 std::min(block_, pixels_ - (block * block_)));
    });
    std::vector<double> totals(static_cast<std::size_t>(size));
    for (std::int64_t block = 0; block < blocks; ++block)
      std::transform(totals.begin(), totals.end(), sums + (block * stride), totals.begin(), std::plus());
    T* const to = pointer_to<T>(problem_.weight.in(frame));
    double* rows = totals.data();
    for (const Tap& tap : taps)
      rows =
          for_weights_of(problem_, tap, rows, [&](double total, std::int64_t at) { to[at] = static_cast<T>(total); });
  }

 private:
  Problem problem_;
  TapSweep sweep_;
  std::int64_t pixels_;
  std::int64_t block_;
};

}  // namespace

bool suits_depthwise(const Problem& problem) {
  return problem.inputs() == problem.outputs() && ir::fits_lanes(problem.inputs());
}

std::unique_ptr<Instruction> depthwise_product(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<DepthwiseProduct>(kernels, problem);
}

std::unique_ptr<Instruction> depthwise_sums(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<DepthwiseSums>(kernels, problem);
}

}  // namespace warmfuse::exec::cpu::convolution
