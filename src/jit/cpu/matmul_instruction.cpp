#include <algorithm>
#include <optional>

#include "jit/cpu/chain_scope.h"
#include "jit/cpu/folds.h"
#include "jit/cpu/matmul_split.h"
#include "jit/cpu/packed_weights.h"
#include "jit/cpu/thin_product.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/zero_rows.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// Below this many bytes of operands and product, listing what to fetch ahead costs more than it saves.
constexpr std::int64_t min_far_bytes = 128 << 10;

/// Whether the epilogue only copies the product, to rows that the tile kernel can write itself.
bool only_copies(const codegen::LoopKernel& kernel) {
  return kernel.steps.size() == 1 && kernel.stores.size() == 1 && kernel.stores[0].op == ir::Op::Copy &&
         kernel.operands.back().access != codegen::Access::Strided;
}

/// The rows of an epilogue that share partial sums. In a tall product, a set for each band would be a sixth as much
/// memory as the product.
std::int64_t fold_rows_of(std::int64_t rows, std::int64_t band_rows) {
  constexpr std::int64_t enough_blocks = 64;
  constexpr std::int64_t most_rows = 256;  // More would let a float sum drift.
  return band_rows * std::clamp<std::int64_t>(rows / (enough_blocks * band_rows), 1, most_rows / band_rows);
}

/// Sums each block of an operand just after it has been packed, while it is in cache.
class OperandSummer {
 public:
  OperandSummer(const Context& context, const codegen::Loop& loop, int operand, std::int64_t depth_step)
      : operand_(operand),
        depth_step_(depth_step),
        loop_(context, loop),
        folds_(context, loop, {.blocks = divide_up(loop.dims[0], depth_step)}) {}

  const Folds& folds() const { return folds_; }

  /// For a product that leaves steps out, and so packs only a part of the operand.
  void add_all(Frame frame, Address partials) const {
    constexpr std::int64_t chunk_columns = 512;
    const std::int64_t rows = loop_.dims()[0];
    const std::int64_t columns = loop_.dims()[1];
    const std::int64_t chunks = divide_up(columns, chunk_columns);
    parallel_for(divide_up(rows, depth_step_) * chunks, [&](std::int64_t task) {
      const std::int64_t row = task / chunks * depth_step_;
      const std::int64_t column = task % chunks * chunk_columns;
      add(frame, partials, operand_,
          {row, std::min(depth_step_, rows - row), column, std::min(chunk_columns, columns - column)});
    });
  }

  void add(Frame frame, Address partials, int operand, const Block& part) const {
    if (operand != operand_) return;
    BoundLoop::Args args;
    loop_.locate(frame, part.row, part.column, args);
    const Folds::Cell cell{.block = part.row / depth_step_, .chunk = 0, .column = part.column, .columns = part.columns};
    folds_.start(frame, partials, cell);
    folds_.aim(frame, partials, cell, args);
    loop_.run(args, part.rows, part.columns);
  }

 private:
  int operand_;
  std::int64_t depth_step_;
  BoundLoop loop_;
  Folds folds_;
};

class MatmulInstruction final : public RowInstruction {
 public:
  MatmulInstruction(const Context& context, ir::Id id, const codegen::Loop& epilogue)
      : MatmulInstruction(context, context.program[id]) {
    const codegen::Placement& placement = context.schedule.placement;
    const ir::Node& node = context.program[id];
    const bool copies = !context.schedule.stored[id] && only_copies(epilogue.kernel);
    if (context.schedule.stored[id] || copies) {
      const ir::Layout& layout = copies ? epilogue.bindings.back().layout : placement.layout(id);
      c_.emplace(context, layout, node.shape);
      far_.c = context.may_be_far(layout);
    }
    if (!epilogue.kernel.stores.empty() && !copies) {
      epilogue_.emplace(context, epilogue);
      folds_ = Folds(context, epilogue, {.blocks = divide_up(sizes_.rows, fold_rows_)});
    }
    if (const std::optional<codegen::OperandSum> sum = placement.operand_sum(id))
      summer_.emplace(context, lower_operand_sum(context.program, placement, id, *sum), sum->operand,
                      gemm_.depth_step());

    far_.a = context.may_be_far(placement.layout(node.inputs[0]));
    far_.b = context.may_be_far(placement.layout(node.inputs[1]));
    if (context.chain != nullptr) partials_ = context.chain->share(folds_.bytes());
    if (context.chain != nullptr && context.chain->packs_weights()) {
      packed_b_ = context.chain->pack({.layout = placement.layout(node.inputs[1]),
                                       .source = b_,
                                       .packer = gemm_.packer(),
                                       .depth = sizes_.depth,
                                       .columns = sizes_.columns});
      far_.b = far_.b || sizes_.depth * sizes_.columns * size_of(dtype_) > near_cache_bytes() / 2;
    }
    const Gemm::Form form = Gemm::Form::of(context, node);
    if (context.chain == nullptr && !summer_ && ThinProduct::suits(form, sizes_.rows))
      thin_.emplace(context, form, sizes_.rows);
    all_work_.split = thin_ ? thin_->split(sizes_) : choose_split(gemm_, sizes_, row_multiple(), !packed_b_);
    if (sizes_.batches == 1 && is_worth_a_look(sizes_.rows, sizes_.columns, sizes_.depth)) {
      skips_rows_ = !form.a_transposed && !summer_;
      skips_steps_ = form.a_transposed && !form.b_transposed && !packed_b_;
    }
    keeps_b_ = context.chain == nullptr && !thin_ && !summer_ && !form.a_transposed && sizes_.batches == 1 &&
               is_worth_keeping_packed(sizes_.rows, sizes_.columns, sizes_.depth);
    const std::int64_t elements = (sizes_.rows + sizes_.columns) * sizes_.depth + sizes_.rows * sizes_.columns;
    fetches_ahead_ = !thin_ && sizes_.batches * elements * size_of(dtype_) >= min_far_bytes;
  }

  void run(Frame frame) const override {
    std::optional<Work> less = without_zeros(frame);
    if (auto kept = keeps_b_ ? packed_weight(gemm_.packer(), b_.at(frame, 0), sizes_.depth, sizes_.columns) : nullptr)
      (less ? *less : less.emplace(all_work_)).kept_b = std::move(kept);
    const Work& work = less ? *less : all_work_;
    thread_local Scratch scratch;
    const std::int64_t partial_bytes = folds_.bytes() + (summer_ ? summer_->folds().bytes() : 0);
    const std::int64_t slices = work.split.slices;
    const Address partials = address_of(scratch.reserve(partial_bytes + (slices > 1 ? slices * slice_bytes() : 0)));
    if (summer_ && work.steps) summer_->add_all(frame, partials + folds_.bytes());
    if (slices > 1) {
      run_slices(frame, work, partials, partials + partial_bytes);
    } else {
      parallel_for(work.split.tasks, [&](std::int64_t task) { run_task(frame, work, partials, task); });
    }
    folds_.finish(frame, partials);
    if (summer_) summer_->folds().finish(frame, partials + folds_.bytes());
  }

  void announce(Frame frame, std::int64_t first, std::int64_t end, Regions& regions) const override {
    gemm_.announce(job_for(frame, 0, whole_rows(first, end)), far_, regions);
  }
  void run_rows(Frame frame, std::int64_t first, std::int64_t end, const Regions& later) const override {
    const Gemm::Job job = job_for(frame, 0, whole_rows(first, end));
    std::optional<RowList> live;
    // A look costs a quarter as much here, where the rows are in this thread's cache.
    if (skips_rows_ && is_worth_a_look(4 * (end - first), sizes_.columns, sizes_.depth))
      live = find_live_rows(job.a.from(first, 0), end - first);
    if (live) {
      for (std::int64_t& row : *live) row += first;
    }
    multiply(job, live, Hooks(*this, frame, partials_.in(frame), 0), later);
  }
  void finish(Frame frame) const override { folds_.finish(frame, partials_.in(frame)); }

 private:
  /// What one run multiplies, and how that is shared among the threads.
  struct Work {
    MatmulSplit split;
    /// Set if some are skipped.
    std::optional<RowList> rows = {};
    std::optional<RowList> steps = {};
    /// If rows are skipped, where each row of blocks starts, and the last one ends.
    RowList cuts = {};
    /// All of B, if an earlier run has packed it.
    std::shared_ptr<const Buffer> kept_b = {};
  };

  /// Runs the operand's sum on what is packed, and the epilogue on what is finished.
  class Hooks final : public Gemm::Listener {
   public:
    Hooks(const MatmulInstruction& matmul, Frame frame, Address partials, std::int64_t batch, bool finishes = true)
        : matmul_(matmul),
          epilogue_(finishes && matmul.epilogue_ ? &*matmul.epilogue_ : nullptr),
          frame_(frame),
          partials_(partials),
          first_row_(batch * matmul.sizes_.rows) {}

    void packed(int operand, const Block& part) const override {
      if (matmul_.summer_) matmul_.summer_->add(frame_, partials_ + matmul_.folds_.bytes(), operand, part);
    }
    void announce(const Block& band, Regions& regions) const override {
      if (epilogue_ != nullptr)
        epilogue_->announce(frame_, first_row_ + band.row, band.rows, band.column, band.columns, regions);
    }
    void finished(const Block& band, const Matrix& product) const override {
      if (epilogue_ == nullptr) return;
      const Folds& folds = matmul_.folds_;
      const std::int64_t step = folds.empty() ? band.rows : matmul_.fold_rows_;
      BoundLoop::Args args;
      for (std::int64_t done = 0; done < band.rows; done += step) {
        epilogue_->locate(frame_, first_row_ + band.row + done, band.column, args);
        args[0].address = product.from(done, 0).address;
        args[0].row_stride = product.row_stride;
        if (!folds.empty()) {
          const Folds::Cell cell{(band.row + done) / step, 0, band.column, band.columns};
          if ((band.row + done) % step == 0) folds.start(frame_, partials_, cell);
          folds.aim(frame_, partials_, cell, args);
        }
        epilogue_->run(args, std::min(step, band.rows - done), band.columns);
      }
    }

   private:
    const MatmulInstruction& matmul_;
    const BoundLoop* epilogue_;
    Frame frame_;
    Address partials_;
    std::int64_t first_row_;
  };

  MatmulInstruction(const Context& context, const ir::Node& node)
      : dtype_(node.dtype),
        operands_(context.program[node.inputs[0]].dtype),
        sizes_{.batches = node.shape.product(0, node.shape.size() - 2),
               .rows = node.shape[node.shape.size() - 2],
               .columns = node.shape.back(),
               .depth = context.program[node.inputs[0]].shape.back()},
        a_(context, node.inputs[0]),
        b_(context, node.inputs[1]),
        gemm_(context.kernels, Gemm::Form::of(context, node)),
        fold_rows_(context.chain != nullptr ? context.chain->band()
                                            : fold_rows_of(sizes_.rows, gemm_.engine().band_rows)) {}

  Block whole_rows(std::int64_t first, std::int64_t end) const { return {first, end - first, 0, sizes_.columns}; }

  Gemm::Job job_for(Frame frame, std::int64_t batch, const Block& block) const {
    return {.a = a_.at(frame, batch),
            .b = b_.at(frame, batch),
            .packed_b = packed_b_ ? gemm_.packer().panels_at(packed_b_->in(frame), sizes_.depth) : Panels(),
            .c = c_ ? c_->at(frame, batch) : Matrix(),
            .block = block,
            .first_depth = 0,
            .end_depth = sizes_.depth};
  }

  /// Rows that share partial sums stay in one task.
  std::int64_t row_multiple() const { return folds_.empty() ? gemm_.engine().tile_rows : whole_bands(); }
  std::int64_t whole_bands() const { return round_up(fold_rows_, gemm_.engine().band_rows); }

  std::optional<RowList> find_live_rows(const Matrix& a, std::int64_t rows) const {
    std::optional<RowList> live = live_rows({a, rows, sizes_.depth, operands_}, sizes_.columns);
    if (live) note_skipped(2 * (rows - std::ssize(*live)) * sizes_.columns * sizes_.depth);
    return live;
  }

  std::optional<Work> without_zeros(Frame frame) const {
    if (!skips_rows_ && !skips_steps_) return std::nullopt;
    Work work;
    if (skips_rows_) work.rows = find_live_rows(a_.at(frame, 0), sizes_.rows);
    if (skips_steps_) {
      work.steps = live_steps({a_.at(frame, 0).transposed(), sizes_.depth, sizes_.rows, operands_},
                              {b_.at(frame, 0), sizes_.depth, sizes_.columns, operands_});
    }
    if (!work.rows && !work.steps) return std::nullopt;
    MatmulSizes fewer = sizes_;
    if (work.rows) {
      fewer.rows = weighed_rows(sizes_.rows, std::ssize(*work.rows));
      fewer.may_slice = false;
      work.split = choose_split(gemm_, fewer, row_multiple(), !packed_b_);
      work.cuts = cut_evenly(sizes_.rows, *work.rows, work.split.blocks / work.split.across, row_multiple());
    } else {
      fewer.depth = std::ssize(*work.steps);
      work.split = choose_split(gemm_, fewer, row_multiple(), true);
      note_skipped(2 * sizes_.rows * sizes_.columns * (sizes_.depth - fewer.depth));
    }
    return work;
  }

  Block block_at(const Work& work, std::int64_t index) const {
    const MatmulSplit& split = work.split;
    if (split.blocks == 1) return whole_rows(0, sizes_.rows);
    const std::int64_t down = index / split.across;
    Block block{.row = work.rows ? work.cuts[down] : down * split.rows, .column = index % split.across * split.columns};
    block.rows = work.rows ? work.cuts[down + 1] - block.row : std::min(split.rows, sizes_.rows - block.row);
    block.columns = std::min(split.columns, sizes_.columns - block.column);
    return block;
  }

  Gemm::Job job_at(Frame frame, const Work& work, std::int64_t batch, std::int64_t block) const {
    Gemm::Job job = job_for(frame, batch, block_at(work, block));
    if (work.kept_b) job.packed_b = gemm_.packer().panels_at(address_of(work.kept_b->data()), sizes_.depth);
    if (work.steps) {
      job.steps = *work.steps;
      job.end_depth = std::ssize(job.steps);
    }
    return job;
  }

  void multiply(const Gemm::Job& job, const std::optional<RowList>& live, const Hooks& hooks,
                const Regions& later) const {
    if (thin_) return thin_->multiply(job, hooks);
    if (!live) return gemm_.multiply(job, hooks, far_, fetches_ahead_ ? &later : nullptr);
    if (job.block.rows > 0) multiply_live_rows(gemm_, job, *live, hooks, far_, fetches_ahead_ ? &later : nullptr);
  }

  /// A thread's next task is most often the next in number, so a job fetches ahead for that.
  void run_task(Frame frame, const Work& work, Address partials, std::int64_t task) const {
    const MatmulSplit& split = work.split;
    const std::int64_t block = task % split.blocks;
    const std::int64_t first = task / split.blocks * split.batches;
    for (std::int64_t batch = first; batch < std::min(sizes_.batches, first + split.batches); ++batch) {
      Regions later;
      if (fetches_ahead_ && block + 1 < split.blocks) {
        gemm_.announce(job_at(frame, work, batch, block + 1), far_, later);
      } else if (fetches_ahead_ && batch + 1 < sizes_.batches) {
        gemm_.announce(job_at(frame, work, batch + 1, 0), far_, later);
      }
      multiply(job_at(frame, work, batch, block), work.rows, Hooks(*this, frame, partials, batch), later);
    }
  }

  std::int64_t slice_bytes() const { return round_up(sizes_.rows * sizes_.columns * size_of(dtype_), 64); }

  void run_slices(Frame frame, const Work& work, Address partials, Address products) const {
    const std::int64_t slices = work.split.slices;
    const std::int64_t step = thin_ ? thin_->depth_step() : gemm_.depth_step();
    const std::int64_t row_bytes = sizes_.columns * size_of(dtype_);
    const auto product_of = [&](std::int64_t slice) {
      return Matrix{products + slice * slice_bytes(), row_bytes, size_of(dtype_)};
    };
    const auto job_of = [&](std::int64_t slice) {
      Gemm::Job job = job_at(frame, work, 0, 0);
      job.c = product_of(slice);
      job.first_depth = slice * step;
      job.end_depth = std::min(job.end_depth, job.first_depth + step);
      return job;
    };
    parallel_for(slices, [&](std::int64_t slice) {
      const Hooks hooks(*this, frame, partials, 0, false);
      if (thin_) return thin_->multiply(job_of(slice), hooks);
      Regions later;
      if (slice + 1 < slices) gemm_.announce(job_of(slice + 1), far_, later);
      gemm_.multiply(job_of(slice), hooks, {.a = far_.a, .b = far_.b, .c = true}, &later);
    });
    const std::int64_t band_rows = whole_bands();
    parallel_for(divide_up(sizes_.rows, band_rows), [&](std::int64_t index) {
      const Block band = whole_rows(index * band_rows, std::min(sizes_.rows, (index + 1) * band_rows));
      const Matrix sum = product_of(0).from(band.row, 0);
      for (std::int64_t slice = 1; slice < slices; ++slice)
        add_in_place(dtype_, sum.address, product_of(slice).from(band.row, 0).address, band.rows * band.columns);
      if (c_) copy_rows(sum, c_->at(frame, 0).from(band.row, 0), band.rows, row_bytes);
      Hooks(*this, frame, partials, 0).finished(band, sum);
    });
  }

  DType dtype_;  ///< Of the product.
  DType operands_;
  MatmulSizes sizes_;
  Stack a_;
  Stack b_;
  std::optional<Stack> c_;  ///< Empty if only the epilogue reads the product.
  Gemm gemm_;
  std::optional<ThinProduct> thin_;  ///< If set, it multiplies in place of `gemm_`.
  std::int64_t fold_rows_;           ///< The rows that share partial sums.
  std::optional<BoundLoop> epilogue_;
  Folds folds_;
  std::optional<OperandSummer> summer_;
  Work all_work_;  ///< If nothing is skipped. It is never written again, so it stays in all threads' caches.
  Gemm::Far far_;
  bool fetches_ahead_ = false;
  bool keeps_b_ = false;
  // What it looks for zeros in.
  bool skips_rows_ = false;
  bool skips_steps_ = false;
  // In a chain.
  Place partials_;
  std::optional<Place> packed_b_;
};

}  // namespace

std::unique_ptr<RowInstruction> matmul_instruction(const Context& context, ir::Id matmul,
                                                   const codegen::Loop& epilogue) {
  return std::make_unique<MatmulInstruction>(context, matmul, epilogue);
}

}  // namespace warmfuse::exec::cpu
