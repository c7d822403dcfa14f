#include <algorithm>
#include <optional>

#include "jit/cpu/folds.h"
#include "jit/cpu/gemm.h"
#include "jit/cpu/thread_pool.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// What handing a task to another thread costs, in cycles.
constexpr double task_overhead = 4000;
// Threads do not run evenly, so the last ends about this share of a task after the others. Several tasks for each
// let the faster take over, which pays where they repeat little packing.
constexpr double straggling = 0.15;
constexpr std::int64_t tasks_per_thread = 8;
// Bounds the scratch memory in which a task's product builds up.
constexpr std::int64_t max_task_rows = 86 * band_rows;

bool is_transposed(const Context& context, ir::Id operand) {
  return context.program[operand].shape.back() > 1 && context.schedule.placement.layout(operand).strides.back() != 1;
}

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
    if (context.schedule.stored[id]) {
      c_.emplace(context, id);
    } else if (only_copies(epilogue.kernel)) {
      c_.emplace(context, epilogue.bindings.back().layout, dims_);
    }
    if (!epilogue.kernel.stores.empty() && (context.schedule.stored[id] || !c_)) {
      epilogue_.emplace(context, epilogue);
      folds_ = Folds(context, epilogue, {.blocks = divide_up(rows_, band_rows)});
    }
    const codegen::Placement& placement = context.schedule.placement;
    if (const std::optional<codegen::OperandSum> sum = placement.operand_sum(id))
      summer_.emplace(context, lower_operand_sum(context.program, placement, id, *sum), sum->operand,
                      gemm_.depth_step(depth_));
    split(epilogue.fold_rows != 0 ? band_rows : codegen::cpu::tile_rows);
  }

  void run(Frame frame) const override {
    thread_local Scratch scratch;
    const Address partials = address_of(scratch.reserve(folds_.bytes() + (summer_ ? summer_->folds().bytes() : 0)));
    const std::int64_t across = divide_up(columns_, task_columns_);
    const std::int64_t blocks = divide_up(rows_, task_rows_) * across;
    parallel_for(divide_up(batches_, task_batches_) * blocks, [&](std::int64_t task) {
      Block block{.row = task % blocks / across * task_rows_, .column = task % across * task_columns_};
      block.rows = std::min(task_rows_, rows_ - block.row);
      block.columns = std::min(task_columns_, columns_ - block.column);
      const std::int64_t first = task / blocks * task_batches_;
      for (std::int64_t batch = first; batch < std::min(batches_, first + task_batches_); ++batch) {
        multiply(frame, partials, batch, block, {});
      }
    });
    finish(frame, partials);
  }

  // The partial sums, and then all of B in panels.
  std::int64_t shared_bytes() const override { return folds_.bytes() + gemm_.packer().bytes(depth_, columns_); }

  void prepare(Frame frame, Address shared, std::int64_t piece, std::int64_t pieces) const override {
    const std::int64_t panels = divide_up(columns_, gemm_.panel_width());
    const std::int64_t first = piece * panels / pieces * gemm_.panel_width();
    const std::int64_t end = std::min(columns_, (piece + 1) * panels / pieces * gemm_.panel_width());
    if (end > first)
      gemm_.packer().pack(b_.at(frame, 0).from(0, first), depth_, end - first, packed_b(shared).from(0, first).address);
  }

  void run_rows(Frame frame, Address shared, std::int64_t first, std::int64_t end) const override {
    multiply(frame, shared, 0, {.row = first, .rows = end - first, .column = 0, .columns = columns_}, packed_b(shared));
  }

  void finish(Frame frame, Address partials) const override {
    folds_.finish(frame, partials);
    if (summer_) summer_->folds().finish(frame, partials + folds_.bytes());
  }

 private:
  MatmulInstruction(const Context& context, const ir::Node& node)
      : dims_(node.shape),
        batches_(dims_.product(0, dims_.size() - 2)),
        rows_(dims_[dims_.size() - 2]),
        columns_(dims_.back()),
        depth_(context.program[node.inputs[0]].shape.back()),
        a_(context, node.inputs[0]),
        b_(context, node.inputs[1]),
        gemm_(context.kernels, context.program[node.inputs[0]].dtype, is_transposed(context, node.inputs[0]),
              is_transposed(context, node.inputs[1]), columns_) {}

  /// Chooses the blocks that finish soonest. Each task packs its own operands, so smaller blocks repeat more work.
  void split(std::int64_t row_multiple) {
    const std::int64_t threads = thread_count();
    const std::int64_t fewest_down = divide_up(rows_, max_task_rows);
    double best = std::numeric_limits<double>::infinity();
    const std::int64_t most_tasks = divide_up(threads == 1 ? 1 : tasks_per_thread * threads, batches_);
    for (std::int64_t across = 1; across <= std::min(most_tasks, divide_up(columns_, gemm_.panel_width())); ++across) {
      const std::int64_t most_down =
          std::min(fewest_down - 1 + divide_up(most_tasks, across), divide_up(rows_, row_multiple));
      for (std::int64_t down = fewest_down; down <= most_down; ++down) {
        const std::int64_t rows = round_up(divide_up(rows_, down), row_multiple);
        const std::int64_t columns = round_up(divide_up(columns_, across), gemm_.panel_width());
        const std::int64_t tasks = batches_ * divide_up(rows_, rows) * divide_up(columns_, columns);
        const double each = gemm_.cost(std::min(rows, rows_), columns, depth_);
        const double time =
            (static_cast<double>(divide_up(tasks, threads)) + straggling) * each + (tasks > 1 ? task_overhead : 0);
        if (time >= best) continue;
        best = time;
        task_rows_ = rows;
        task_columns_ = columns;
        task_batches_ = static_cast<std::int64_t>(2 * task_overhead / each) + 1;
      }
    }
  }

  Panels packed_b(Address shared) const { return gemm_.packer().panels_at(shared + folds_.bytes(), depth_); }

  void multiply(Frame frame, Address partials, std::int64_t batch, const Block& block, const Panels& packed) const {
    gemm_.multiply(
        {.a = a_.at(frame, batch),
         .b = b_.at(frame, batch),
         .packed_b = packed,
         .c = c_ ? c_->at(frame, batch) : Matrix(),
         .depth = depth_},
        block,
        [&](int operand, const Block& part) {
          if (summer_) summer_->add(frame, partials + folds_.bytes(), operand, part);
        },
        [&](const Block& part, const Matrix& product) { run_epilogue(frame, partials, batch, part, product); });
  }

  void run_epilogue(Frame frame, Address partials, std::int64_t batch, const Block& part, const Matrix& product) const {
    if (!epilogue_) return;
    BoundLoop::Args args;
    epilogue_->locate(frame, batch * rows_ + part.row, part.column, args);
    // A band's rows are too short for the processor to see as streams, so the epilogue would wait for each in turn.
    epilogue_->prefetch(args, part.rows, part.columns);
    args[0].address = product.address;
    args[0].row_stride = product.row_stride;
    const Folds::Cell cell{.block = part.row / band_rows, .chunk = 0, .column = part.column, .columns = part.columns};
    folds_.start(frame, partials, cell);
    folds_.aim(frame, partials, cell, args);
    epilogue_->run(args, part.rows, part.columns);
  }

  Shape dims_;
  std::int64_t batches_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t depth_;
  Stack a_;
  Stack b_;
  std::optional<Stack> c_;  ///< Empty if only the epilogue reads the product.
  Gemm gemm_;
  std::optional<BoundLoop> epilogue_;
  Folds folds_;
  std::optional<OperandSummer> summer_;
  std::int64_t task_batches_ = 1;
  std::int64_t task_rows_ = 0;
  std::int64_t task_columns_ = 0;
};

}  // namespace

std::unique_ptr<RowInstruction> matmul_instruction(const Context& context, ir::Id matmul,
                                                   const codegen::Loop& epilogue) {
  return std::make_unique<MatmulInstruction>(context, matmul, epilogue);
}

}  // namespace warmfuse::exec::cpu
