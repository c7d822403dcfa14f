#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "ir/grouped_matmul.h"
#include "jit/cpu/gemm.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/zero_rows.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// Groups differ in size, so each thread gets several jobs, and the threads with the smaller ones take over the rest.
constexpr double grouped_jobs_per_thread = 4;
// In cycles. Less work than this is done before another thread has taken it up.
constexpr double least_shared_cost = 8000;

class NoHooks final : public Gemm::Listener {
 public:
  void packed(int /*operand*/, const Block& /*part*/) const override {}
  void announce(const Block& /*band*/, Regions& /*regions*/) const override {}
  void finished(const Block& /*band*/, const Matrix& /*product*/) const override {}
};

/// Reads the ends, and then shares the groups' products among the threads. No job is cut along its depth, so the bits
/// do not depend on how they are shared.
class GroupedInstruction final : public Instruction {
 public:
  GroupedInstruction(const Context& context, ir::Id id, const ir::IdList& operands)
      : sizes_(ir::GroupedSizes::of(context.program, operands)),
        a_(context, operands[0]),
        b_(context, operands[1]),
        c_(context, id),
        ends_(context.place_of(context.schedule.placement.layout(operands[2]))),
        element_bytes_(size_of(context.program[id].dtype)),
        form_(Gemm::Form::of(context, context.program[id])),
        gemm_(context.kernels, form_) {}

  void run(Frame frame) const override {
    Jobs products = products_in(frame);
    std::vector<std::optional<RowList>> lists(products.size());
    double total = 0;
    for (std::size_t i = 0; i < products.size(); ++i) {
      skip_zeros(products[i], lists[i]);
      total += cost_of({.rows = products[i].weight(), .columns = sizes_.columns}, products[i].end_depth);
    }
    if (thread_count() == 1 || total < 2 * least_shared_cost) {
      for (std::size_t i = 0; i < products.size(); ++i) run_job(products, i);
      return;
    }
    const double share = std::max(total / (grouped_jobs_per_thread * thread_count()), least_shared_cost);
    Jobs jobs;
    for (const GroupJob& product : products) cut(product, share, jobs);
    parallel_for(std::ssize(jobs), [&](std::int64_t i) { run_job(jobs, static_cast<std::size_t>(i)); });
  }

 private:
  /// A job without depth writes zeros.
  struct GroupJob : Gemm::Job {
    /// Set if the other rows of A are zeros.
    const RowList* live = nullptr;

    /// The work on a whole product's rows.
    std::int64_t weight() const { return live != nullptr ? weighed_rows(block.rows, std::ssize(*live)) : block.rows; }
  };
  using Jobs = std::vector<GroupJob>;

  /// Has a group's product leave out its zero rows or steps, if it has enough. It then refers to `list`.
  void skip_zeros(GroupJob& product, std::optional<RowList>& list) const {
    const std::int64_t rows = product.block.rows;
    const std::int64_t depth = product.end_depth;
    if (!is_worth_a_look(rows, sizes_.columns, depth)) return;
    if (!form_.a_transposed) {
      list = live_rows({product.a, rows, depth, form_.dtype}, sizes_.columns);
      if (!list) return;
      product.live = &*list;
      note_skipped(2 * (rows - std::ssize(*list)) * sizes_.columns * depth);
    } else if (!form_.b_transposed) {
      list = live_steps({product.a.transposed(), depth, rows, form_.dtype},
                        {product.b, depth, sizes_.columns, form_.dtype});
      if (!list) return;
      product.steps = *list;
      product.end_depth = std::ssize(*list);
      note_skipped(2 * rows * sizes_.columns * (depth - product.end_depth));
    }
  }

  /// One job for each group that has a part of the result, and one for the rows in no group.
  Jobs products_in(Frame frame) const {
    Jobs jobs;
    const auto add = [&](const Matrix& a, const Matrix& b, const Matrix& c, std::int64_t rows, std::int64_t depth) {
      if (rows > 0) jobs.push_back({{a, b, {}, c, {0, rows, 0, sizes_.columns}, 0, depth}});
    };
    const std::int64_t* const ends = pointer_to<std::int64_t>(ends_.in(frame));
    for (std::int64_t batch = 0; batch < sizes_.batch.numel(); ++batch) {
      const Matrix a = a_.at(frame, batch);
      std::int64_t start = 0;
      for (std::int64_t group = batch * sizes_.groups; group < (batch + 1) * sizes_.groups; ++group) {
        const std::int64_t size = std::clamp(ends[group], start, sizes_.extent()) - start;
        if (sizes_.by_rows) {
          add(a.from(start, 0), b_.at(frame, group), c_.at(frame, batch).from(start, 0), size, sizes_.depth);
        } else {
          add(a.from(0, start), b_.at(frame, batch).from(start, 0), c_.at(frame, group), sizes_.rows, size);
        }
        start += size;
      }
      if (sizes_.by_rows) add({}, {}, c_.at(frame, batch).from(start, 0), sizes_.rows - start, 0);
    }
    return jobs;
  }

  /// Writing the result costs about as much as a few steps of the depth.
  double cost_of(const Block& block, std::int64_t depth) const {
    return gemm_.cost(block.rows, block.columns, depth + 8, true);
  }

  /// Adds `product` to `jobs` in blocks that cost about `share`, of the shape that repeats the least packing.
  void cut(const GroupJob& product, double share, Jobs& jobs) const {
    const Block whole{.rows = product.weight(), .columns = product.block.columns};
    const auto pieces = static_cast<std::int64_t>(std::ceil(cost_of(whole, product.end_depth) / share));
    Block best = whole;
    double least = std::numeric_limits<double>::infinity();
    for (std::int64_t across = 1; across <= pieces; ++across) {
      const Block block{.rows = round_up(divide_up(whole.rows, divide_up(pieces, across)), gemm_.engine().tile_rows),
                        .columns = round_up(divide_up(whole.columns, across), gemm_.panel_width())};
      const std::int64_t count = divide_up(whole.rows, block.rows) * divide_up(whole.columns, block.columns);
      // Too few blocks count as too slow, since threads are left without one.
      const double cost = cost_of(block, product.end_depth) * static_cast<double>(std::max(count, pieces));
      if (cost >= least) continue;
      least = cost;
      best = block;
    }
    const std::int64_t down = divide_up(whole.rows, best.rows);
    const RowList cuts = product.live != nullptr ? cut_evenly(product.block.rows, *product.live, down, 1) : RowList();
    for (std::int64_t i = 0; i < down; ++i) {
      const std::int64_t row = cuts.empty() ? i * best.rows : cuts[i];
      const std::int64_t end = cuts.empty() ? std::min(whole.rows, row + best.rows) : cuts[i + 1];
      for (std::int64_t column = 0; column < whole.columns && row < end; column += best.columns) {
        jobs.emplace_back(product).block = {row, end - row, column, std::min(best.columns, whole.columns - column)};
      }
    }
  }

  /// A thread's next job is most often the next in number, so a job fetches ahead for that.
  void run_job(const Jobs& jobs, std::size_t index) const {
    const GroupJob& job = jobs[index];
    if (job.end_depth == 0)
      return clear_rows(job.c.from(job.block.row, job.block.column), job.block.rows,
                        job.block.columns * element_bytes_);
    constexpr Gemm::Far far{.a = true, .b = true, .c = true};
    Regions later;
    if (index + 1 < jobs.size() && jobs[index + 1].end_depth > 0) gemm_.announce(jobs[index + 1], far, later);
    if (job.live != nullptr) return multiply_live_rows(gemm_, job, *job.live, NoHooks(), far, &later);
    gemm_.multiply(job, NoHooks(), far, &later);
  }

  ir::GroupedSizes sizes_;
  Stack a_;
  Stack b_;
  Stack c_;
  Place ends_;
  std::int64_t element_bytes_;  ///< Of the result.
  Gemm::Form form_;
  Gemm gemm_;
};

}  // namespace

std::unique_ptr<Instruction> grouped_instruction(const Context& context, ir::Id id) {
  return std::make_unique<GroupedInstruction>(context, id, context.program[id].inputs);
}

}  // namespace warmfuse::exec::cpu
