#include <algorithm>

#include "jit/cpu/chain_scope.h"
#include "jit/cpu/folds.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

using codegen::Step;

/// A few microseconds of work: enough to pay for handing it to a thread, and little enough to balance.
std::int64_t elements_per_task(const codegen::LoopKernel& kernel) {
  constexpr int memory_cost = 4;
  const codegen::Staging staging = stage(kernel);
  std::int64_t cost = memory_cost * std::ssize(kernel.stores);
  for (std::size_t i = 0; i < kernel.steps.size(); ++i) {
    const Step& step = kernel.steps[i];
    if (staging.levels[i] == codegen::Level::Element) cost += step.operand >= 0 ? memory_cost : ir::info(step.op).cost;
  }
  return std::clamp<std::int64_t>((std::int64_t{1} << 18) / cost, 1024, 16384);
}

/// Whether parts of a row can run apart: no row's reduction is used, and a scatter keeps each column to itself.
bool splits_columns(const codegen::Loop& loop) {
  const codegen::LoopKernel& kernel = loop.kernel;
  const auto is_reduction = [&](int step) { return kernel.steps[step].kind == Step::Kind::Reduce; };
  return std::ranges::none_of(kernel.steps,
                              [&](const Step& step) { return std::ranges::any_of(step.args, is_reduction); }) &&
         std::ranges::all_of(kernel.stores, [&](const codegen::Store& store) {
           const codegen::Binding& binding = loop.bindings[store.operand];
           return binding.folded || binding.layout.strides.back() != 0;
         });
}

class LoopInstruction final : public RowInstruction {
 public:
  LoopInstruction(const Context& context, const codegen::Loop& loop)
      : loop_(context, loop), columns_(loop.dims.back()) {
    const std::int64_t rows = loop.dims.numel() / columns_;
    const std::int64_t elements = elements_per_task(loop.kernel);
    span_rows_ = loop.fold_rows != 0 ? loop.fold_rows : rows;
    block_rows_ = divide_up(elements, columns_);
    if (std::ranges::any_of(loop.bindings, &codegen::Binding::folded)) {
      // Fewer rows would make as much partial result as input; more would let a float sum drift.
      block_rows_ = std::clamp<std::int64_t>(block_rows_, loop.fold_rows != 0 ? 32 : 1, 256);
    }
    if (loop.kernel.stores.front().index >= 0) block_rows_ = rows;  // A scatter adds its rows in order.
    const bool chained = context.chain != nullptr;
    block_rows_ = std::min(chained ? context.chain->band() : block_rows_, span_rows_);

    chunk_columns_ = columns_;
    if (!chained && block_rows_ * columns_ > 2 * elements && splits_columns(loop)) {
      chunk_columns_ = std::min(columns_, round_up(divide_up(elements, block_rows_), loop.fold_rows != 0 ? 512 : 64));
    }
    grid_ = {.spans = rows / span_rows_,
             .blocks = divide_up(span_rows_, block_rows_),
             .chunks = divide_up(columns_, chunk_columns_)};
    folds_ = Folds(context, loop, grid_);
    if (chained) partials_ = context.chain->share(folds_.bytes());
    // Small spans go to a thread several at a time.
    cells_per_task_ = std::max<std::int64_t>(1, elements / (block_rows_ * chunk_columns_));
  }

  void run(Frame frame) const override {
    const Address partials = folds_.reserve();
    const std::int64_t cells = grid_.spans * grid_.blocks * grid_.chunks;
    if (cells == 1) {  // The many small loops of a step would feel the divisions below.
      const Folds::Cell whole{.block = 0, .chunk = 0, .column = 0, .columns = columns_};
      folds_.start(frame, partials, whole);
      return run_range(frame, partials, whole, 0, span_rows_);
    }
    parallel_for(divide_up(cells, cells_per_task_), [&](std::int64_t task) {
      for (std::int64_t cell = task * cells_per_task_; cell < std::min(cells, (task + 1) * cells_per_task_); ++cell) {
        const std::int64_t chunk = cell % grid_.chunks;
        const std::int64_t column = chunk * chunk_columns_;
        run_cell(frame, partials,
                 {.block = cell / grid_.chunks,
                  .chunk = chunk,
                  .column = column,
                  .columns = std::min(chunk_columns_, columns_ - column)});
      }
    });
    folds_.finish(frame, partials);
  }

  void announce(Frame frame, std::int64_t first, std::int64_t end, Regions& regions) const override {
    loop_.announce(frame, first, end - first, 0, columns_, regions);
  }
  void run_rows(Frame frame, std::int64_t first, std::int64_t end, const Regions& /*later*/) const override {
    if (folds_.empty())
      return run_range(frame, 0, {.block = 0, .chunk = 0, .column = 0, .columns = columns_}, first, end);
    for (std::int64_t block = first / block_rows_; block * block_rows_ < end; ++block)
      run_cell(frame, partials_.in(frame), {.block = block, .chunk = 0, .column = 0, .columns = columns_});
  }
  void finish(Frame frame) const override { folds_.finish(frame, partials_.in(frame)); }

 private:
  void run_cell(Frame frame, Address partials, const Folds::Cell& cell) const {
    const std::int64_t span_start = cell.block / grid_.blocks * span_rows_;
    const std::int64_t first = span_start + cell.block % grid_.blocks * block_rows_;
    folds_.start(frame, partials, cell);
    run_range(frame, partials, cell, first, std::min(first + block_rows_, span_start + span_rows_));
  }

  void run_range(Frame frame, Address partials, const Folds::Cell& cell, std::int64_t first, std::int64_t end) const {
    const std::int64_t run_length = loop_.dims()[loop_.dims().size() - 2];
    BoundLoop::Args args;
    for (std::int64_t row = first; row < end;) {
      const std::int64_t rows = std::min(end - row, run_length - (row < run_length ? row : row % run_length));
      loop_.locate(frame, row, cell.column, args);
      folds_.aim(frame, partials, cell, args);
      loop_.run(args, rows, cell.columns);
      row += rows;
    }
  }

  BoundLoop loop_;
  std::int64_t columns_;
  std::int64_t span_rows_;
  std::int64_t block_rows_;
  std::int64_t chunk_columns_;
  std::int64_t cells_per_task_;
  Folds::Grid grid_;
  Folds folds_;
  Place partials_;  ///< In a chain.
};

}  // namespace

std::unique_ptr<RowInstruction> loop_instruction(const Context& context, const codegen::Loop& loop) {
  return std::make_unique<LoopInstruction>(context, loop);
}

}  // namespace warmfuse::exec::cpu
