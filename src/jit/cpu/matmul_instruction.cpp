#include <algorithm>
#include <optional>

#include "jit/cpu/chain_scope.h"
#include "jit/cpu/folds.h"
#include "jit/cpu/matmul_split.h"
#include "jit/cpu/thread_pool.h"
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

/// Sums each block of an operand just after it has been packed, while it is in cache.
class OperandSummer {
 public:
  OperandSummer(const Context& context, const codegen::Loop& loop, int operand, std::int64_t depth_step)
      : operand_(operand),
        depth_step_(depth_step),
        loop_(context, loop),
        folds_(context, loop, {.blocks = divide_up(loop.dims[0], depth_step)}) {}

  const Folds& folds() const { return folds_; }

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
    const MatmulEngine& engine = gemm_.engine();
    split_ = choose_split(gemm_, sizes_, folds_.empty() ? engine.tile_rows : engine.band_rows, !packed_b_);
    const std::int64_t elements = (sizes_.rows + sizes_.columns) * sizes_.depth + sizes_.rows * sizes_.columns;
    fetches_ahead_ = sizes_.batches * elements * size_of(dtype_) >= min_far_bytes;
  }

  void run(Frame frame) const override {
    thread_local Scratch scratch;
    const std::int64_t partial_bytes = folds_.bytes() + (summer_ ? summer_->folds().bytes() : 0);
    const Address partials = address_of(scratch.reserve(partial_bytes + slice_bytes() * split_.slices));
    if (split_.slices > 1) {
      run_slices(frame, partials, partials + partial_bytes);
    } else {
      parallel_for(split_.tasks, [&](std::int64_t task) { run_task(frame, partials, task); });
    }
    folds_.finish(frame, partials);
    if (summer_) summer_->folds().finish(frame, partials + folds_.bytes());
  }

  void announce(Frame frame, std::int64_t first, std::int64_t end, Regions& regions) const override {
    gemm_.announce(job_for(frame, 0, whole_rows(first, end)), far_, regions);
  }
  void run_rows(Frame frame, std::int64_t first, std::int64_t end, const Regions& later) const override {
    gemm_.multiply(job_for(frame, 0, whole_rows(first, end)), Hooks(*this, frame, partials_.in(frame), 0), far_,
                   fetches_ahead_ ? &later : nullptr);
  }
  void finish(Frame frame) const override { folds_.finish(frame, partials_.in(frame)); }

 private:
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
          folds.start(frame_, partials_, cell);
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
        sizes_{.batches = node.shape.product(0, node.shape.size() - 2),
               .rows = node.shape[node.shape.size() - 2],
               .columns = node.shape.back(),
               .depth = context.program[node.inputs[0]].shape.back()},
        a_(context, node.inputs[0]),
        b_(context, node.inputs[1]),
        gemm_(context.kernels, Gemm::Form::of(context, node)),
        fold_rows_(context.chain != nullptr ? context.chain->band() : gemm_.engine().band_rows) {}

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

  Block block_at(std::int64_t index) const {
    if (split_.blocks == 1) return whole_rows(0, sizes_.rows);
    Block block{.row = index / split_.across * split_.rows, .column = index % split_.across * split_.columns};
    block.rows = std::min(split_.rows, sizes_.rows - block.row);
    block.columns = std::min(split_.columns, sizes_.columns - block.column);
    return block;
  }

  /// A thread's next task is most often the next in number, so a job fetches ahead for that.
  void run_task(Frame frame, Address partials, std::int64_t task) const {
    const std::int64_t block = task % split_.blocks;
    const std::int64_t first = task / split_.blocks * split_.batches;
    for (std::int64_t batch = first; batch < std::min(sizes_.batches, first + split_.batches); ++batch) {
      Regions later;
      if (fetches_ahead_ && block + 1 < split_.blocks) {
        gemm_.announce(job_for(frame, batch, block_at(block + 1)), far_, later);
      } else if (fetches_ahead_ && batch + 1 < sizes_.batches) {
        gemm_.announce(job_for(frame, batch + 1, block_at(0)), far_, later);
      }
      gemm_.multiply(job_for(frame, batch, block_at(block)), Hooks(*this, frame, partials, batch), far_,
                     fetches_ahead_ ? &later : nullptr);
    }
  }

  std::int64_t slice_bytes() const {
    return split_.slices == 1 ? 0 : round_up(sizes_.rows * sizes_.columns * size_of(dtype_), 64);
  }

  void run_slices(Frame frame, Address partials, Address products) const {
    const std::int64_t row_bytes = sizes_.columns * size_of(dtype_);
    const auto product_of = [&](std::int64_t slice) {
      return Matrix{products + slice * slice_bytes(), row_bytes, size_of(dtype_)};
    };
    const auto job_of = [&](std::int64_t slice) {
      Gemm::Job job = job_for(frame, 0, whole_rows(0, sizes_.rows));
      job.c = product_of(slice);
      job.first_depth = slice * gemm_.depth_step();
      job.end_depth = std::min(sizes_.depth, job.first_depth + gemm_.depth_step());
      return job;
    };
    parallel_for(split_.slices, [&](std::int64_t slice) {
      Regions later;
      if (slice + 1 < split_.slices) gemm_.announce(job_of(slice + 1), far_, later);
      gemm_.multiply(job_of(slice), Hooks(*this, frame, partials, 0, false), {.a = far_.a, .b = far_.b, .c = true},
                     &later);
    });
    const std::int64_t band_rows = gemm_.engine().band_rows;
    parallel_for(divide_up(sizes_.rows, band_rows), [&](std::int64_t index) {
      const Block band = whole_rows(index * band_rows, std::min(sizes_.rows, (index + 1) * band_rows));
      const Matrix sum = product_of(0).from(band.row, 0);
      for (std::int64_t slice = 1; slice < split_.slices; ++slice)
        add_in_place(dtype_, sum.address, product_of(slice).from(band.row, 0).address, band.rows * band.columns);
      if (c_) copy_rows(sum, c_->at(frame, 0).from(band.row, 0), band.rows, row_bytes);
      Hooks(*this, frame, partials, 0).finished(band, sum);
    });
  }

  DType dtype_;  ///< Of the product.
  MatmulSizes sizes_;
  Stack a_;
  Stack b_;
  std::optional<Stack> c_;  ///< Empty if only the epilogue reads the product.
  Gemm gemm_;
  std::int64_t fold_rows_;  ///< The rows that share partial sums.
  std::optional<BoundLoop> epilogue_;
  Folds folds_;
  std::optional<OperandSummer> summer_;
  MatmulSplit split_;
  Gemm::Far far_;
  bool fetches_ahead_ = false;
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
