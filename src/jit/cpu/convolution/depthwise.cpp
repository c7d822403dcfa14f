#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "jit/cpu/convolution/instructions.h"
#include "jit/cpu/convolution/step_list.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu::convolution {
namespace {

using codegen::LoopKernel;
using codegen::cpu::OperandArgs;

// A kernel of more taps would keep most of its addresses in memory.
constexpr std::int64_t max_kernel_taps = 9;

/// Operand 0 is the target, and each tap has two more: the source, and its own row of weights.
LoopKernel product_of_taps(DType dtype, int taps, bool adds) {
  StepList steps(dtype, 1 + (2 * taps));
  int total = -1;
  for (int tap = 0; tap < taps; ++tap) {
    const int source = steps.load(1 + (2 * tap));
    const int term = steps.compute(ir::Op::Mul, source, steps.load(2 + (2 * tap)));
    total = tap == 0 ? term : steps.compute(ir::Op::Add, total, term);
  }
  steps.store(0, total, adds);
  return steps.kernel;
}

/// With the same operands, it adds to the weights.
LoopKernel sums_of_taps(DType dtype, int taps) {
  StepList steps(dtype, 1 + (2 * taps));
  const int target = steps.load(0);
  for (int tap = 0; tap < taps; ++tap)
    steps.store(2 + (2 * tap), steps.compute(ir::Op::Mul, steps.load(1 + (2 * tap)), target), true);
  return steps.kernel;
}

/// Runs a phase's taps along lines of its pixels. A tap that is outside the source reads zeros.
class TapSweep {
 public:
  TapSweep(KernelBatch& kernels, const Problem& problem, const Phase& phase, bool for_weight)
      : problem_(problem),
        phase_(phase),
        pixel_bytes_(problem.source.channels * size_of(problem.dtype)),
        zeros_(static_cast<std::size_t>(problem.source.channels)),
        cuts_{0, phase.count[2]} {
    const std::int64_t taps = std::ssize(phase.taps);
    const std::int64_t parts = divide_up(taps, max_kernel_taps);
    for (std::int64_t part = 0; part < parts; ++part) {
      const std::int64_t first = part * taps / parts;
      const auto count = static_cast<int>(((part + 1) * taps / parts) - first);
      const LoopKernel loop =
          for_weight ? sums_of_taps(problem.dtype, count) : product_of_taps(problem.dtype, count, part > 0);
      parts_.push_back({.first = first, .count = count, .code = request(kernels, loop)});
    }
    for (const Tap& tap : phase.taps) {
      for (const std::int64_t edge : {-tap.offset[2], problem.source.sizes[2] - tap.offset[2]})
        cuts_.push_back(std::min(divide_up(std::max<std::int64_t>(edge, 0), phase.stride[2]), phase.count[2]));
    }
    std::ranges::sort(cuts_);
    cuts_.erase(std::ranges::unique(cuts_).begin(), cuts_.end());
  }

  const Phase& phase() const { return phase_; }

  /// On `count` pixels from `first` on. `weights` has a row for each tap.
  void run(Frame frame, Address weights, std::int64_t first, std::int64_t count) const {
    for (std::int64_t position = first; position < first + count;) {
      const Cursor cursor(phase_, position);
      const std::int64_t pixels =
          std::min(*std::ranges::upper_bound(cuts_, cursor.at[2]) - cursor.at[2], first + count - position);
      run_stretch(frame, weights, cursor, pixels);
      position += pixels;
    }
  }

 private:
  struct Part {
    std::int64_t first;
    std::int64_t count;
    KernelHandle code;
  };

  void run_stretch(Frame frame, Address weights, const Cursor& cursor, std::int64_t pixels) const {
    const Images& source = problem_.source;
    const Images& target = problem_.target;
    const auto rows = [&](Address address, std::int64_t step) {
      return OperandArgs{address, step * pixel_bytes_, size_of(problem_.dtype), 0};
    };
    std::array<OperandArgs, 1 + (2 * max_kernel_taps)> args{};
    args[0] = rows(target.place.in(frame) + (target.pixel(cursor.example, cursor.in_target()) * pixel_bytes_),
                   phase_.step[2]);
    for (std::int64_t pixel = 0; pixel < pixels && parts_.empty(); ++pixel)
      std::fill_n(pointer_to<std::byte>(args[0].address + (pixel * args[0].row_stride)), pixel_bytes_, std::byte{0});
    for (const Part& part : parts_) {
      for (std::int64_t i = 0; i < part.count; ++i) {
        Point at = phase_.taps[part.first + i].offset;
        bool inside = true;
        for (int axis = 0; axis < 3; ++axis) {
          at[axis] += cursor.at[axis] * phase_.stride[axis];
          inside = inside && at[axis] >= 0 && at[axis] < source.sizes[axis];
        }
        args[1 + (2 * i)] =
            inside ? rows(source.place.in(frame) + (source.pixel(cursor.example, at) * pixel_bytes_), phase_.stride[2])
                   : rows(address_of(zeros_.data()), 0);
        args[2 + (2 * i)] = rows(weights + ((part.first + i) * pixel_bytes_), 0);
      }
      part.code->as<codegen::cpu::LoopFunction>()(args.data(), pixels, source.channels, nullptr);
    }
  }

  const Problem& problem_;
  const Phase& phase_;
  std::int64_t pixel_bytes_;
  std::vector<double> zeros_;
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
    const std::int64_t elements = problem.examples * problem_.phases.front().pixels() * problem.groups;
    tasks_ = divide_up(elements, task_elements);
  }

  void run(Frame frame) const override {
    const std::int64_t channels = problem_.groups;
    T* const weights = pointer_to<T>(shared_memory(taps_ * channels * std::int64_t{sizeof(T)}));
    T* row = weights;
    for (const Phase& phase : problem_.phases) {
      for (const Tap& tap : phase.taps) {
        const T* const from = pointer_to<T>(problem_.weight.in(frame)) + tap.weight;
        for (std::int64_t channel = 0; channel < channels; ++channel) *row++ = from[channel * problem_.group_stride];
      }
    }
    // A task takes the same share of each phase, as those lie between each other.
    parallel_for(tasks_, [&](std::int64_t task) {
      const T* own = weights;
      for (const TapSweep& sweep : sweeps_) {
        const std::int64_t pixels = problem_.examples * sweep.phase().pixels();
        const std::int64_t first = task * pixels / tasks_;
        sweep.run(frame, address_of(own), first, ((task + 1) * pixels / tasks_) - first);
        own += std::ssize(sweep.phase().taps) * channels;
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
    const std::int64_t channels = problem_.groups;
    const std::int64_t size = std::ssize(taps) * channels;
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
    const double* total = totals.data();
    for (const Tap& tap : taps) {
      T* const to = pointer_to<T>(problem_.weight.in(frame)) + tap.weight;
      for (std::int64_t channel = 0; channel < channels; ++channel)
        to[channel * problem_.group_stride] = static_cast<T>(*total++);
    }
  }

 private:
  Problem problem_;
  TapSweep sweep_;
  std::int64_t pixels_;
  std::int64_t block_;
};

}  // namespace

std::unique_ptr<Instruction> depthwise_product(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<DepthwiseProduct>(kernels, problem);
}

std::unique_ptr<Instruction> depthwise_sums(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<DepthwiseSums>(kernels, problem);
}

}  // namespace warmfuse::exec::cpu::convolution
