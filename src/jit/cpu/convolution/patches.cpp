#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "jit/cpu/convolution/blocks.h"
#include "jit/cpu/convolution/instructions.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/tiles.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu::convolution {
namespace {

/// A patch has all of a group's channels for each tap in turn. This is a range of it.
class PatchRange {
 public:
  PatchRange(const Problem& problem, const Phase& phase, std::int64_t start, std::int64_t size)
      : first(start), length(size) {
    const std::int64_t inputs = problem.inputs();
    for (std::int64_t k = first; k < first + length;) {
      const Point& offset = phase.taps[k / inputs].offset;
      const Run run{.plane = offset[0],
                    .line = offset[1],
                    .start = (offset[2] * problem.source.channels) + (k % inputs),
                    .length = std::min(inputs - (k % inputs), first + length - k)};
      k += run.length;
      Run* const last = runs_.empty() ? nullptr : &runs_.back();
      if (last != nullptr && last->plane == run.plane && last->line == run.line &&
          last->start + last->length == run.start) {
        last->length += run.length;
      } else {
        runs_.push_back(run);
      }
    }
  }

  /// Copies it for `count` pixels, each into a row of `rows`.
  template <class T>
  void gather(const Images& source, const T* data, std::int64_t first_channel, Cursor cursor, std::int64_t count,
              const Matrix& rows) const {
    const Point& stride = cursor.phase.stride;
    const std::int64_t line_length = source.sizes[2] * source.channels;
    for (std::int64_t row = 0; row < count; ++row, cursor.advance()) {
      T* to = pointer_to<T>(rows.from(row, 0).address);
      for (const Run& run : runs_) {
        const std::int64_t plane = (cursor.at[0] * stride[0]) + run.plane;
        const std::int64_t line = (cursor.at[1] * stride[1]) + run.line;
        const std::int64_t start = (cursor.at[2] * stride[2] * source.channels) + first_channel + run.start;
        const bool inside = plane >= 0 && plane < source.sizes[0] && line >= 0 && line < source.sizes[1];
        const std::int64_t low = std::max<std::int64_t>(-start, 0);
        const std::int64_t high = inside ? std::min(run.length, line_length - start) : 0;
        if (high - low < run.length) std::fill_n(to, run.length, T{0});
        if (high > low) {
          const std::int64_t from = (source.pixel(cursor.example, {plane, line, 0}) * source.channels) + start + low;
          std::memcpy(to + low, data + from, static_cast<std::size_t>(high - low) * sizeof(T));
        }
        to += run.length;
      }
    }
  }

  std::int64_t first;
  std::int64_t length;

 private:
  /// Elements that are neighbours in the source too.
  struct Run {
    std::int64_t plane;
    std::int64_t line;
    std::int64_t start;
    std::int64_t length;
  };
  std::vector<Run> runs_;
};

std::vector<PatchRange> cut_patch(const Problem& problem, const Phase& phase, std::int64_t limit,
                                  std::int64_t multiple) {
  std::vector<PatchRange> ranges;
  const std::int64_t depth = std::ssize(phase.taps) * problem.inputs();
  const std::int64_t step = depth == 0 ? 1 : even_size(depth, limit, multiple);
  for (std::int64_t k = 0; k < depth; k += step) ranges.emplace_back(problem, phase, k, std::min(step, depth - k));
  return ranges;
}

/// Packs the weight, and then multiplies each block of patches by it.
template <class T>
class PatchProduct final : public Instruction {
 public:
  PatchProduct(KernelBatch& kernels, const Problem& problem)
      : problem_(problem),
        tiles_(kernels, problem.dtype, problem.outputs()),
        chunks_(divide_up(problem.outputs(), chunk_columns)) {
    std::int64_t all_rows = 0;
    for (const Phase& phase : problem_.phases) all_rows += problem.groups * problem.examples * phase.pixels();
    const std::int64_t parts = std::min(chunks_, divide_up(2 * thread_count(), divide_up(all_rows, max_rows)));
    for (const Phase& phase : problem_.phases) {
      const std::size_t first_piece = pieces_.size();
      for (PatchRange& range : cut_patch(problem, phase, max_depth, 16)) {
        const std::int64_t bytes = tiles_.packer.bytes(range.length, std::min(chunk_columns, problem.outputs()));
        pieces_.push_back({.phase = &phase, .range = std::move(range), .offset = group_bytes_, .chunk_bytes = bytes});
        group_bytes_ += chunks_ * bytes;
      }
      const std::int64_t rows = problem.examples * phase.pixels();
      const std::int64_t step = even_size(rows, max_rows, tiles_.engine.tile_rows);
      for (std::int64_t row = 0; row < rows; row += step) {
        for (std::int64_t part = 0; part < parts; ++part) {
          jobs_.push_back({&phase, first_piece, pieces_.size(), row, std::min(step, rows - row), part * chunks_ / parts,
                           (part + 1) * chunks_ / parts});
        }
      }
    }
    // Phases differ in their work, and read the same part of the source. So each thread gets some of each.
    std::ranges::stable_sort(jobs_, {}, [](const Job& job) {
      return static_cast<double>(job.row) / static_cast<double>(job.phase->pixels());
    });
  }

  void run(Frame frame) const override {
    const Address packed = shared_memory(problem_.groups * group_bytes_);
    parallel_for(problem_.groups * chunks_, [&](std::int64_t task) {
      for (const Piece& piece : pieces_) pack(frame, packed, piece, task / chunks_, task % chunks_);
    });
    parallel_for(problem_.groups * std::ssize(jobs_), [&](std::int64_t task) {
      multiply(frame, packed, jobs_[task / problem_.groups], task % problem_.groups);
    });
  }

 private:
  // A block of patches and a chunk of the weight share the second-level cache with the block of the product.
  static constexpr std::int64_t max_rows = 108;
  static constexpr std::int64_t max_depth = 1536 / sizeof(T);
  static constexpr std::int64_t chunk_columns = 64;

  /// A range of the depth, and where a group's packed weights for it are.
  struct Piece {
    const Phase* phase;
    PatchRange range;
    std::int64_t offset;
    std::int64_t chunk_bytes;
  };
  struct Job {
    const Phase* phase;
    std::size_t first_piece;
    std::size_t end_piece;
    std::int64_t row;
    std::int64_t rows;
    std::int64_t first_chunk;
    std::int64_t end_chunk;
  };

  std::int64_t columns_of(std::int64_t chunk) const {
    return std::min(chunk_columns, problem_.outputs() - (chunk * chunk_columns));
  }
  Address place_of(Address packed, const Piece& piece, std::int64_t group, std::int64_t chunk) const {
    return packed + (group * group_bytes_) + piece.offset + (chunk * piece.chunk_bytes);
  }

  void pack(Frame frame, Address packed, const Piece& piece, std::int64_t group, std::int64_t chunk) const {
    const std::int64_t columns = columns_of(chunk);
    const std::int64_t inputs = problem_.inputs();
    const std::int64_t stride = problem_.output_stride;
    Matrix plain = private_matrix<T>(0, columns);
    plain.address = task_memory(piece.range.length * plain.row_stride);
    const T* const weight =
        pointer_to<T>(problem_.weight.in(frame)) + (group * problem_.group_stride) + (chunk * chunk_columns * stride);
    for (std::int64_t row = 0, rows = 0; row < piece.range.length; row += rows) {
      const std::int64_t k = piece.range.first + row;
      rows = std::min(inputs - (k % inputs), piece.range.length - row);
      copy_strided(weight + piece.phase->taps[k / inputs].weight + (k % inputs * problem_.input_stride),
                   problem_.input_stride, stride, plain.from(row, 0), rows, columns);
    }
    tiles_.packer.pack(plain, piece.range.length, columns, place_of(packed, piece, group, chunk));
  }

  void multiply(Frame frame, Address packed, const Job& job, std::int64_t group) const {
    const Images& target = problem_.target;
    const Cursor start(*job.phase, job.row);
    const std::int64_t first_column = job.first_chunk * chunk_columns;
    const std::int64_t columns = std::min(problem_.outputs(), job.end_chunk * chunk_columns) - first_column;
    const Matrix whole = Matrix{target.place.in(frame), target.channels * std::int64_t{sizeof(T)}, sizeof(T)}.from(
        0, (group * problem_.outputs()) + first_column);
    const bool in_place = job.phase->step == Point{1, 1, 1};

    const std::int64_t patch_bytes = job.rows * private_matrix<T>(0, max_depth).row_stride;
    const Address memory =
        task_memory(patch_bytes + (in_place ? 0 : job.rows * private_matrix<T>(0, columns).row_stride));
    const Matrix product = in_place ? whole.from(job.row, 0) : private_matrix<T>(memory + patch_bytes, columns);
    for (std::size_t i = job.first_piece; i < job.end_piece; ++i) {
      const Piece& piece = pieces_[i];
      const std::int64_t depth = piece.range.length;
      const Matrix patches = private_matrix<T>(memory, depth);
      piece.range.gather(problem_.source, pointer_to<T>(problem_.source.place.in(frame)), group * problem_.inputs(),
                         start, job.rows, patches);
      for (std::int64_t chunk = job.first_chunk; chunk < job.end_chunk; ++chunk) {
        tiles_.multiplier.multiply(patches, tiles_.packer.panels_at(place_of(packed, piece, group, chunk), depth),
                                   product.from(0, (chunk * chunk_columns) - first_column),
                                   {job.rows, columns_of(chunk), depth}, i > job.first_piece);
      }
    }
    if (in_place) return;
    Cursor cursor = start;
    for (std::int64_t row = 0; row < job.rows; ++row, cursor.advance()) {
      T* const to = pointer_to<T>(whole.from(target.pixel(cursor.example, cursor.in_target()), 0).address);
      if (job.first_piece == job.end_piece) {
        std::fill_n(to, columns, T{0});
      } else {
        std::copy_n(pointer_to<T>(product.from(row, 0).address), columns, to);
      }
    }
  }

  Problem problem_;
  Tiles tiles_;
  std::int64_t chunks_;
  std::int64_t group_bytes_ = 0;
  std::vector<Piece> pieces_;
  std::vector<Job> jobs_;
};

/// Multiplies the transposed patches by the output, in shares of the pixels, and then adds the shares up.
template <class T>
class PatchSums final : public Instruction {
 public:
  PatchSums(KernelBatch& kernels, const Problem& problem)
      : problem_(problem),
        phase_(problem_.phases.front()),
        tiles_(kernels, problem.dtype, problem.outputs()),
        ranges_(cut_patch(problem, phase_, max_rows, tiles_.engine.tile_rows)),
        pixels_(problem.examples * phase_.pixels()),
        depth_(std::ssize(phase_.taps) * problem.inputs()),
        step_(even_size(pixels_, max_pixels, 1)),
        columns_(std::min(max_columns, problem.outputs())),
        chunks_(divide_up(problem.outputs(), columns_)),
        blocks_(problem.groups * chunks_ * std::ssize(ranges_)),
        share_(step_ * std::min(max_steps, divide_up(divide_up(pixels_, step_), divide_up(least_tasks, blocks_)))),
        shares_(divide_up(pixels_, share_)) {}

  void run(Frame frame) const override {
    const std::int64_t matrices = problem_.groups * chunks_;
    T* const sums = pointer_to<T>(shared_memory(shares_ * matrices * depth_ * columns_ * bytes));
    const auto matrix = [&](std::int64_t share, std::int64_t index) {
      return sums + (((share * matrices) + index) * depth_ * columns_);
    };
    parallel_for(shares_ * blocks_, [&](std::int64_t task) {
      const std::int64_t index = task % blocks_ / std::ssize(ranges_);
      const PatchRange& range = ranges_[task % std::ssize(ranges_)];
      multiply(frame, task / blocks_, index, range, matrix(task / blocks_, index) + (range.first * columns_));
    });
    const std::int64_t parts = divide_up(problem_.inputs(), written_inputs);
    parallel_for(matrices * parts, [&](std::int64_t task) {
      write(frame, task / parts, task % parts * written_inputs, matrix(0, task / parts), matrices * depth_ * columns_);
    });
  }

 private:
  static constexpr std::int64_t bytes = sizeof(T);
  // The patches, the packed output and the sums of one step share the second-level cache.
  static constexpr std::int64_t max_rows = 192;
  static constexpr std::int64_t max_columns = 128;
  static constexpr std::int64_t max_pixels = 800 / bytes;
  // More steps in a share would let its sums drift, and fewer tasks would leave threads idle.
  static constexpr std::int64_t max_steps = 256;
  static constexpr std::int64_t least_tasks = 32;
  static constexpr std::int64_t written_inputs = 16;

  /// `index` counts the chunks of columns through all groups.
  std::int64_t columns_of(std::int64_t index) const {
    return std::min(columns_, problem_.outputs() - (index % chunks_ * columns_));
  }

  void multiply(Frame frame, std::int64_t share, std::int64_t index, const PatchRange& range, T* sums) const {
    const std::int64_t group = index / chunks_;
    const Matrix output = Matrix{problem_.target.place.in(frame), problem_.target.channels * bytes, bytes}.from(
        0, (group * problem_.outputs()) + (index % chunks_ * columns_));
    Matrix patches = private_matrix<T>(0, range.length);
    patches.address = task_memory((step_ * patches.row_stride) + tiles_.packer.bytes(step_, columns_));
    const std::int64_t end = std::min(pixels_, (share + 1) * share_);
    for (std::int64_t pixel = share * share_; pixel < end; pixel += step_) {
      const std::int64_t count = std::min(step_, end - pixel);
      range.gather(problem_.source, pointer_to<T>(problem_.source.place.in(frame)), group * problem_.inputs(),
                   Cursor(phase_, pixel), count, patches);
      const Panels panels =
          tiles_.packer.pack(output.from(pixel, 0), count, columns_of(index), patches.from(step_, 0).address);
      tiles_.multiplier.multiply(patches.transposed(), panels, {address_of(sums), columns_ * bytes, bytes},
                                 {range.length, columns_of(index), count}, pixel > share * share_);
    }
  }

  /// Adds up the shares for a few channels of the image, and writes them in the weight's order.
  void write(Frame frame, std::int64_t index, std::int64_t first, T* sums, std::int64_t share_stride) const {
    const std::int64_t inputs = problem_.inputs();
    const std::int64_t count = std::min(written_inputs, inputs - first);
    const std::int64_t taps = std::ssize(phase_.taps);
    const std::int64_t columns = columns_of(index);
    // The rows are copied together in the order in which they are read, and spread over the sets of the cache.
    const std::int64_t stride = padded_stride(columns * bytes) / bytes;
    T* const totals = pointer_to<T>(task_memory(count * taps * stride * bytes));
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      for (std::int64_t input = 0; input < count; ++input) {
        const T* from = sums + (((tap * inputs) + first + input) * columns_);
        T* const to = totals + (((input * taps) + tap) * stride);
        std::copy_n(from, columns, to);
        for (std::int64_t share = 1; share < shares_; ++share)
          std::transform(to, to + columns, from + (share * share_stride), to, std::plus());
      }
    }
    const Matrix weight{problem_.weight.in(frame), problem_.output_stride * bytes, bytes};
    const std::int64_t output = (index / chunks_ * problem_.outputs()) + (index % chunks_ * columns_);
    copy_strided(totals, 1, stride, weight.from(output, first * taps), columns, count * taps);
  }

  Problem problem_;
  const Phase& phase_;
  Tiles tiles_;
  std::vector<PatchRange> ranges_;
  std::int64_t pixels_;
  std::int64_t depth_;
  std::int64_t step_;  ///< The pixels that are multiplied at once.
  std::int64_t columns_;
  std::int64_t chunks_;
  std::int64_t blocks_;
  std::int64_t share_;  ///< The pixels of one task.
  std::int64_t shares_;
};

}  // namespace

std::unique_ptr<Instruction> patch_product(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<PatchProduct>(kernels, problem);
}

std::unique_ptr<Instruction> patch_sums(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<PatchSums>(kernels, problem);
}

}  // namespace warmfuse::exec::cpu::convolution
