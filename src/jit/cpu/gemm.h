#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "jit/cpu/tiles.h"

namespace warmfuse::exec::cpu {

/// A rectangle of a matrix.
struct Block {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;
};

/// Multiplies matrices on one thread, in blocks that fit its caches, with generated kernels.
/// Each element is the sum, in order, of one partial sum per `depth_step`.
class Gemm {
 public:
  struct Form {
    DType dtype;
    bool a_transposed;
    bool b_transposed;
    std::int64_t columns;
    std::int64_t depth;
    MatmulEngine engine;

    /// For the first two operands of `product`, as they lie in memory.
    static Form of(const Context& context, const ir::Node& product);
  };
  /// The operands that may be far from the thread, and so are worth fetching ahead.
  struct Far {
    bool a = false;
    bool b = false;
    bool c = false;
  };
  /// One thread's part of A·B.
  struct Job {
    Matrix a;
    Matrix b;
    Panels packed_b;  ///< All of B, if it has an address.
    Matrix c;         ///< Scratch memory stands in if it has no address.
    Block block;
    std::int64_t first_depth;  ///< A multiple of `depth_step`.
    std::int64_t end_depth;
    /// Unless it is empty, only these rows of A are multiplied, and `block` counts through them. A is not transposed.
    std::span<const std::int64_t> rows = {};
    /// Likewise for the steps of the depth. A is transposed, and B is neither transposed nor packed.
    std::span<const std::int64_t> steps = {};
  };
  /// Gets a job's data while it is still in cache.
  class Listener {
   public:
    /// Each part of B (operand 1), and of a transposed A (0), once in the whole product, with the depth as its rows.
    /// It is not told of a job that lists its rows or steps.
    virtual void packed(int operand, const Block& part) const = 0;
    /// Before a band of the product is finished: lists what `finished` will touch.
    virtual void announce(const Block& band, Regions& regions) const = 0;
    virtual void finished(const Block& band, const Matrix& product) const = 0;

   protected:
    ~Listener() = default;
  };

  Gemm(KernelBatch& kernels, const Form& form);

  const MatmulEngine& engine() const { return engine_; }
  std::int64_t panel_width() const { return pack_b_.width(); }
  const Packer& packer() const { return pack_b_; }
  std::int64_t depth_step() const { return depth_step_; }
  /// The rough cycles that one job takes, for choosing how to split a product among threads.
  double cost(std::int64_t rows, std::int64_t columns, std::int64_t depth, bool packs_b) const;

  /// Lists what a job touches first.
  void announce(const Job& job, Far far, Regions& regions) const;
  /// Does the job. Unless `later` is null it fetches ahead, and towards its end also `later`.
  void multiply(const Job& job, const Listener& listener, Far far, const Regions* later) const;

 private:
  class Run;

  /// The rows of A that are copied together. A transposed A has several bands, so that its cache lines are read whole.
  std::int64_t group_rows() const { return (pack_a_ ? packed_bands : 1) * engine_.band_rows; }
  static constexpr std::int64_t packed_bands = 4;

  /// Whether a transposed A is worth packing, and is not read where it lies.
  bool packs_a(const Job& job) const;
  /// A part of B that is packed at once: its rows are the depth.
  Block first_part(const Job& job) const;
  /// The columns of a stretch, which a job takes through all the depth before the next. It has whole parts.
  std::int64_t stretch_columns(std::int64_t rows, std::int64_t columns, std::int64_t depth) const;
  std::int64_t part_columns(std::int64_t columns) const;
  /// Where the group of A's rows from `row` on lies, for the depth of `part`.
  Region region_of_a(const Job& job, const Block& part, std::int64_t row) const;
  Region region_of_b(const Job& job, const Block& part) const;

  MatmulEngine engine_;
  Packer pack_b_;
  std::optional<Packer> pack_a_;  ///< Only if A is transposed.
  Multiplier multiplier_;
  std::int64_t operand_bytes_;  ///< Of an element of A or B, before it is packed.
  std::int64_t depth_step_;
  std::int64_t max_columns_;
};

/// The bytes of one core's second-level cache.
std::int64_t near_cache_bytes();

}  // namespace warmfuse::exec::cpu
