// Winograd's minimal filtering, for kernels of 3 by 3 without a stride. A square of 2 by 2 pixels of the target reads 4
// by 4 of the source. Once those and the kernel are each transformed into 16 terms, the square takes one product for
// each term, where its patches would take 36. The transforms only add and halve, so they round about as little as the
// products that they save. Larger squares would save more, but lose a digit.

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "jit/cpu/convolution/blocks.h"
#include "jit/cpu/convolution/instructions.h"
#include "jit/cpu/convolution/step_list.h"
#include "jit/cpu/gemm.h"
#include "jit/cpu/thread_pool.h"

namespace warmfuse::exec::cpu::convolution {
namespace {

using codegen::cpu::OperandArgs;

constexpr std::int64_t terms = 16;

/// Each is applied along both axes.
struct Mixture {
  int rows;
  int columns;
  std::array<std::array<double, 4>, 4> factors;

  constexpr Mixture transposed() const {
    Mixture turned{.rows = columns, .columns = rows, .factors = {}};
    for (int i = 0; i < rows * columns; ++i)
      turned.factors[i % columns][i / columns] = factors[i / columns][i % columns];
    return turned;
  }
};
constexpr Mixture source_to_terms{4, 4, {{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}}}};
constexpr Mixture kernel_to_terms{4, 3, {{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}}};
constexpr Mixture terms_to_target{2, 4, {{{1, 1, 1, 0}, {0, 1, -1, -1}}}};

/// The sum of `values` times `factors`, each of which is 0, or a half or 1 with either sign.
int mix(StepList& steps, std::span<const int> values, const std::array<double, 4>& factors) {
  int total = -1;
  for (const double factor : {0.5, -0.5, 1.0, -1.0}) {
    if (factor == 1 && total >= 0) total = steps.compute(ir::Op::Mul, total, steps.constant(0.5));
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (factors.at(i) != factor) continue;
      if (total < 0 && factor < 0) total = steps.constant(0);
      total = total < 0 ? values[i] : steps.compute(factor > 0 ? ir::Op::Add : ir::Op::Sub, total, values[i]);
    }
  }
  return total;
}

/// Its operands are the square that it reads, row by row, and then the one that it writes.
KernelHandle transform_kernel(KernelBatch& kernels, DType dtype, const Mixture& mixture) {
  const int from = mixture.columns;
  const int to = mixture.rows;
  StepList steps(dtype, (from * from) + (to * to));
  std::vector<std::vector<int>> halfway(to);
  for (int column = 0; column < from; ++column) {
    std::vector<int> loaded(from);
    for (int row = 0; row < from; ++row) loaded[row] = steps.load((row * from) + column);
    for (int row = 0; row < to; ++row) halfway[row].push_back(mix(steps, loaded, mixture.factors.at(row)));
  }
  for (int i = 0; i < to * to; ++i)
    steps.store((from * from) + i, mix(steps, halfway[i / to], mixture.factors.at(i % to)));
  return request(kernels, steps.kernel);
}

/// Matrices of one shape at even distances, such as one for each term.
struct Planes {
  Matrix first;
  std::int64_t stride;

  Matrix operator[](std::int64_t index) const {
    return {first.address + (index * stride), first.row_stride, first.column_stride};
  }
  Planes from(std::int64_t row) const { return {first.from(row, 0), stride}; }
  void aim(std::span<OperandArgs> args) const {
    for (std::int64_t i = 0; i < std::ssize(args); ++i)
      args[i] = {(*this)[i].address, first.row_stride, first.column_stride, 0};
  }
};

template <class T>
Planes private_planes(Address memory, std::int64_t rows, std::int64_t columns) {
  const Matrix first = private_matrix<T>(memory, columns);
  return {first, padded_stride(round_up(rows, 2) * first.row_stride)};  // An odd number of cache lines.
}

void transform_planes(const KernelHandle& code, const Planes& from, std::size_t reads, const Planes& to,
                      std::size_t writes, std::int64_t rows, std::int64_t columns) {
  std::array<OperandArgs, 2 * terms> args{};
  from.aim(std::span(args).first(reads));
  to.aim(std::span(args).subspan(reads, writes));
  code->as<codegen::cpu::LoopFunction>()(args.data(), rows, columns, nullptr);
}

/// The target's squares, counted through all examples, and the transforms between images and their terms.
class Squares {
 public:
  explicit Squares(const Problem& problem)
      : problem_(problem),
        down_(divide_up(problem.target.sizes[1], 2)),
        across_(divide_up(problem.target.sizes[2], 2)),
        zeros_(static_cast<std::size_t>(std::max(problem.source.channels, problem.target.channels))) {}

  std::int64_t count() const { return problem_.examples * down_ * across_; }

  /// `block` has squares for rows and channels for columns.
  void read_source(const KernelHandle& code, Frame frame, const Block& block, const Planes& to) const {
    const Side side{problem_.source, problem_.phases[0].taps[0].offset, 4, address_of(zeros_.data()), true};
    transform(code, frame, side, block, to);
  }
  void read_target(const KernelHandle& code, Frame frame, const Block& block, const Planes& to) const {
    transform(code, frame, {problem_.target, {}, 2, address_of(zeros_.data()), true}, block, to);
  }
  /// `spare` is a row that takes the pixels beyond the edge.
  void write_target(const KernelHandle& code, Frame frame, const Block& block, const Planes& from,
                    Address spare) const {
    transform(code, frame, {problem_.target, {}, 2, spare, false}, block, from);
  }

 private:
  struct Side {
    const Images& images;
    Point origin;
    std::int64_t width;  ///< The pixels that a square takes, along each axis.
    Address outside;
    bool is_read;
  };

  void transform(const KernelHandle& code, Frame frame, const Side& side, const Block& block,
                 const Planes& planes) const {
    const std::int64_t bytes = size_of(problem_.dtype);
    const Point& sizes = side.images.sizes;
    const Matrix pixels =
        Matrix{side.images.place.in(frame), side.images.channels * bytes, bytes}.from(0, block.column);
    const std::int64_t reached = side.width * side.width;
    std::array<OperandArgs, 2 * terms> args{};
    const auto own = std::span(args).subspan(side.is_read ? 0 : terms, reached);
    for (std::int64_t done = 0; done < block.rows;) {
      const std::int64_t square = block.row + done;
      const std::int64_t top = side.origin[1] + (square / across_ % down_ * 2);
      const std::int64_t left = side.origin[2] + (square % across_ * 2);
      // Those that cross the left or the right edge go one by one.
      const std::int64_t inside = left < 0 ? 0 : divide_up(sizes[2] - side.width - left + 1, 2);
      const std::int64_t count =
          std::clamp<std::int64_t>(inside, 1, std::min(across_ - (square % across_), block.rows - done));
      const Matrix corner = pixels.from(side.images.pixel(square / across_ / down_, {0, top, left}), 0);
      auto next = own.begin();
      for (std::int64_t y = 0; y < side.width; ++y) {
        for (std::int64_t x = 0; x < side.width; ++x) {
          const bool exists = top + y >= 0 && top + y < sizes[1] && left + x >= 0 && left + x < sizes[2];
          *next++ = exists ? OperandArgs{corner.from((y * sizes[2]) + x, 0).address, 2 * pixels.row_stride, bytes, 0}
                           : OperandArgs{side.outside, 0, bytes, 0};
        }
      }
      planes.from(done).aim(std::span(args).subspan(side.is_read ? reached : 0, terms));
      code->as<codegen::cpu::LoopFunction>()(args.data(), count, block.columns, nullptr);
      done += count;
    }
  }

  const Problem& problem_;
  std::int64_t down_;
  std::int64_t across_;
  std::vector<double> zeros_;
};

template <class T>
class WinogradProduct final : public Instruction {
 public:
  WinogradProduct(KernelBatch& kernels, const Problem& problem)
      : problem_(problem),
        squares_(problem_),
        tiles_(kernels, problem.dtype, problem.outputs()),
        of_source_(transform_kernel(kernels, problem.dtype, source_to_terms)),
        of_kernel_(transform_kernel(kernels, problem.dtype, kernel_to_terms)),
        to_target_(transform_kernel(kernels, problem.dtype, terms_to_target)),
        depth_(even_size(problem.inputs(), max_depth, 8)),
        pieces_(divide_up(problem.inputs(), depth_)),
        chunks_(divide_up(problem.outputs(), chunk_columns)),
        chunk_bytes_(tiles_.packer.bytes(depth_, chunk_columns)) {
    const std::int64_t fewest = divide_up(squares_.count(), problem.inputs() > 64 ? 72 : 36);
    const std::int64_t blocks = fewest < thread_count() ? fewest : round_up(fewest, thread_count());
    rows_ = round_up(divide_up(squares_.count(), blocks), 2);
    parts_ = std::min(chunks_, divide_up(thread_count(), blocks));
  }

  void run(Frame frame) const override {
    const Address packed = shared_memory(chunks_ * terms * pieces_ * chunk_bytes_);
    const std::int64_t width = tiles_.packer.width();
    parallel_for(divide_up(problem_.outputs(), width) * pieces_,
                 [&](std::int64_t task) { pack(frame, packed, task % pieces_, task / pieces_ * width); });
    parallel_for(divide_up(squares_.count(), rows_) * parts_,
                 [&](std::int64_t task) { multiply(frame, packed, task / parts_ * rows_, task % parts_); });
  }

 private:
  static constexpr std::int64_t max_depth = 1024 / sizeof(T);
  static constexpr std::int64_t chunk_columns = 64;

  std::int64_t depth_of(std::int64_t piece) const { return std::min(depth_, problem_.inputs() - (piece * depth_)); }
  /// They lie in the order in which they are read: by chunk, by term and by piece of the depth.
  Panels panels_of(Address packed, std::int64_t step) const {
    return tiles_.packer.panels_at(packed + (step * chunk_bytes_), depth_of(step % pieces_));
  }

  /// One panel of each term.
  void pack(Frame frame, Address packed, std::int64_t piece, std::int64_t column) const {
    const std::int64_t depth = depth_of(piece);
    const std::int64_t columns = std::min(tiles_.packer.width(), problem_.outputs() - column);
    const std::vector<Tap>& taps = problem_.phases[0].taps;
    constexpr std::int64_t bytes = sizeof(T);
    Planes kernel{{0, columns * bytes, bytes}, padded_stride(depth * columns * bytes)};
    kernel.first.address = task_memory((std::ssize(taps) + terms) * kernel.stride);
    const Planes transformed{kernel[std::ssize(taps)], kernel.stride};
    const T* const weight = pointer_to<T>(problem_.weight.in(frame)) + (piece * depth_ * problem_.input_stride) +
                            (column * problem_.output_stride);
    constexpr std::int64_t few = 32;  // Their weights stay in the first-level cache from tap to tap.
    for (std::int64_t row = 0; row < depth; row += few) {
      for (std::int64_t tap = 0; tap < std::ssize(taps); ++tap) {
        copy_strided(weight + (row * problem_.input_stride) + taps[tap].weight, problem_.input_stride,
                     problem_.output_stride, kernel[tap].from(row, 0), std::min(few, depth - row), columns);
      }
    }
    transform_planes(of_kernel_, kernel, taps.size(), transformed, terms, 1, depth * columns);
    for (std::int64_t term = 0; term < terms; ++term) {
      const Panels panels = panels_of(packed, (((column / chunk_columns * terms) + term) * pieces_) + piece);
      tiles_.packer.pack(transformed[term], depth, columns, panels.from(0, column % chunk_columns).address);
    }
  }

  void multiply(Frame frame, Address packed, std::int64_t row, std::int64_t part) const {
    const std::int64_t rows = std::min(rows_, squares_.count() - row);
    Planes source = private_planes<T>(0, rows, problem_.inputs());
    Planes product = private_planes<T>(0, rows, chunk_columns);
    source.first.address = task_memory((terms * source.stride) + ((terms + 1) * product.stride));
    product.first.address = source[terms].address;
    squares_.read_source(of_source_, frame, {row, rows, 0, problem_.inputs()}, source);
    Lookahead lookahead;
    for (std::int64_t chunk = part * chunks_ / parts_; chunk < (part + 1) * chunks_ / parts_; ++chunk) {
      const std::int64_t columns = std::min(chunk_columns, problem_.outputs() - (chunk * chunk_columns));
      for (std::int64_t i = 0; i < terms * pieces_; ++i) {
        const std::int64_t step = (chunk * terms * pieces_) + i;
        const std::int64_t piece = i % pieces_;
        lookahead.clear();
        lookahead.add(
            panels_of(packed, (step + 1) % (chunks_ * terms * pieces_)).region(depth_of((i + 1) % pieces_), columns));
        tiles_.multiplier.multiply(source[i / pieces_].from(0, piece * depth_), panels_of(packed, step),
                                   product[i / pieces_], {rows, columns, depth_of(piece)}, piece > 0, lookahead.all());
      }
      squares_.write_target(to_target_, frame, {row, rows, chunk * chunk_columns, columns}, product,
                            product[terms].address);
    }
  }

  Problem problem_;
  Squares squares_;
  Tiles tiles_;
  KernelHandle of_source_;
  KernelHandle of_kernel_;
  KernelHandle to_target_;
  std::int64_t depth_;
  std::int64_t pieces_;
  std::int64_t chunks_;
  std::int64_t chunk_bytes_;
  std::int64_t rows_;   ///< The squares of one task.
  std::int64_t parts_;  ///< The tasks that share those, each with some of the chunks.
};

/// The same steps transposed. A task takes a block of the weight through a share of the squares.
template <class T>
class WinogradSums final : public Instruction {
 public:
  WinogradSums(KernelBatch& kernels, const Problem& problem)
      : problem_(problem),
        squares_(problem_),
        tiles_(kernels, problem.dtype, problem.outputs()),
        of_source_(transform_kernel(kernels, problem.dtype, source_to_terms)),
        of_target_(transform_kernel(kernels, problem.dtype, terms_to_target.transposed())),
        to_kernel_(transform_kernel(kernels, problem.dtype, kernel_to_terms.transposed())),
        rows_(even_size(problem.inputs(), max_channels, 8)),
        columns_(even_size(problem.outputs(), max_channels, tiles_.packer.width())),
        across_(divide_up(problem.outputs(), columns_)),
        blocks_(divide_up(problem.inputs(), rows_) * across_),
        step_(even_size(squares_.count(), max_squares, 1)) {
    steps_ = divide_up(squares_.count(), step_);
    shares_ = std::clamp(divide_up(least_tasks, blocks_), divide_up(steps_, max_steps), steps_);
  }

  void run(Frame frame) const override {
    if (shares_ == 1) {
      return parallel_for(blocks_, [&](std::int64_t block) {
        // Nothing is shared here, and sum() takes the task's memory.
        const Matrix sums = private_matrix<T>(shared_memory(sums_bytes()), columns_);
        sum(frame, block_of(block), 0, sums);
        write(frame, block_of(block), sums);
      });
    }
    const Address memory = shared_memory(blocks_ * shares_ * sums_bytes());
    const auto sums = [&](std::int64_t task) { return private_matrix<T>(memory + (task * sums_bytes()), columns_); };
    parallel_for(blocks_ * shares_,
                 [&](std::int64_t task) { sum(frame, block_of(task % blocks_), task / blocks_, sums(task)); });
    const std::int64_t strips = divide_up(rows_, strip_rows);
    parallel_for(blocks_ * strips, [&](std::int64_t task) {
      Block block = block_of(task / strips);
      const std::int64_t first = task % strips * strip_rows;
      block.row += first;
      block.rows = std::min(strip_rows, block.rows - first);
      const Matrix total = sums(task / strips).from(first * taps, 0);
      for (std::int64_t share = 1; share < shares_; ++share) {
        for (std::int64_t row = 0; row < block.rows * taps; ++row) {
          T* const to = pointer_to<T>(total.from(row, 0).address);
          const T* const from = pointer_to<T>(total.from(row, 0).address + (share * blocks_ * sums_bytes()));
          std::transform(to, to + block.columns, from, to, std::plus());
        }
      }
      write(frame, block, total);
    });
  }

 private:
  static constexpr std::int64_t taps = 9;
  static constexpr std::int64_t max_channels = 128;
  static constexpr std::int64_t max_squares = 128;
  // More steps in a share would let its sums drift, and fewer tasks would leave threads idle.
  static constexpr std::int64_t max_steps = 128;
  static constexpr std::int64_t least_tasks = 8;
  static constexpr std::int64_t strip_rows = 16;

  /// Of the source's channels by the target's.
  Block block_of(std::int64_t index) const {
    const std::int64_t row = index / across_ * rows_;
    const std::int64_t column = index % across_ * columns_;
    return {row, std::min(rows_, problem_.inputs() - row), column, std::min(columns_, problem_.outputs() - column)};
  }
  std::int64_t sums_bytes() const { return rows_ * taps * private_matrix<T>(0, columns_).row_stride; }

  /// `sums` gets a row for each tap of each of the block's rows.
  void sum(Frame frame, const Block& block, std::int64_t share, const Matrix& sums) const {
    Planes source = private_planes<T>(0, step_, block.rows);
    Planes target = private_planes<T>(0, step_, block.columns);
    Planes product = private_planes<T>(0, block.rows, block.columns);
    source.first.address =
        task_memory((terms * (source.stride + target.stride + product.stride)) + tiles_.packer.bytes(step_, columns_));
    target.first.address = source[terms].address;
    product.first.address = target[terms].address;
    const std::int64_t first = share * steps_ / shares_;
    for (std::int64_t step = first; step < (share + 1) * steps_ / shares_; ++step) {
      const std::int64_t count = std::min(step_, squares_.count() - (step * step_));
      squares_.read_source(of_source_, frame, {step * step_, count, block.row, block.rows}, source);
      squares_.read_target(of_target_, frame, {step * step_, count, block.column, block.columns}, target);
      for (std::int64_t term = 0; term < terms; ++term) {
        const Panels panels = tiles_.packer.pack(target[term], count, block.columns, product[terms].address);
        Lookahead lookahead;
        if (term + 1 < terms) {
          lookahead.add(target[term + 1].region(count, block.columns, sizeof(T)));
          lookahead.add(source[term + 1].region(count, block.rows, sizeof(T)));
        }
        tiles_.multiplier.multiply(source[term].transposed(), panels, product[term], {block.rows, block.columns, count},
                                   step > first, lookahead.all());
      }
    }
    const Planes by_tap{{sums.address, taps * sums.row_stride, sums.column_stride}, sums.row_stride};
    transform_planes(to_kernel_, product, terms, by_tap, taps, block.rows, block.columns);
  }

  void write(Frame frame, const Block& block, const Matrix& sums) const {
    constexpr std::int64_t bytes = sizeof(T);
    const Matrix weight{problem_.weight.in(frame), problem_.output_stride * bytes, bytes};
    for (std::int64_t row = 0; row < block.rows; row += strip_rows) {
      copy_strided(pointer_to<T>(sums.from(row * taps, 0).address), 1, sums.row_stride / bytes,
                   weight.from(block.column, (block.row + row) * taps), block.columns,
                   std::min(strip_rows, block.rows - row) * taps);
    }
  }

  Problem problem_;
  Squares squares_;
  Tiles tiles_;
  KernelHandle of_source_;
  KernelHandle of_target_;
  KernelHandle to_kernel_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t across_;
  std::int64_t blocks_;
  std::int64_t step_;  ///< The squares that are multiplied at once.
  std::int64_t steps_;
  std::int64_t shares_;
};

}  // namespace

bool suits_winograd(const Problem& problem) {
  constexpr std::int64_t least_channels = 32;  // With fewer, the transforms cost what they save.
  if (problem.groups != 1 || std::min(problem.inputs(), problem.outputs()) < least_channels) return false;
  const Phase& phase = problem.phases[0];
  constexpr Point ones{1, 1, 1};
  if (phase.step != ones || phase.stride != ones || phase.taps.size() != 9) return false;
  const Point& origin = phase.taps[0].offset;
  for (int i = 0; i < 9; ++i) {
    if (phase.taps[i].offset != Point{0, origin[1] + (i / 3), origin[2] + (i % 3)}) return false;
  }
  return problem.source.sizes[0] == 1 && problem.target.sizes[0] == 1;
}

std::unique_ptr<Instruction> winograd_product(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<WinogradProduct>(kernels, problem);
}

std::unique_ptr<Instruction> winograd_sums(KernelBatch& kernels, const Problem& problem) {
  return in_dtype<WinogradSums>(kernels, problem);
}

}  // namespace warmfuse::exec::cpu::convolution
