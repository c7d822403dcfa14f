#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <optional>
#include <utility>

#include "codegen/lower_attention.h"
#include "ir/attention.h"
#include "jit/cpu/attention_tiles.h"
#include "jit/cpu/bound_loop.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/tiles.h"
#include "jit/cpu/zero_rows.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

// Attention in tiles of queries by keys, so that no thread holds more of the scores than a tile or two.
namespace warmfuse::exec::cpu {
namespace {

using codegen::TileOperand;
using ir::AttentionOperand;

constexpr double no_limit = std::numeric_limits<double>::infinity();
// Sums of products of such values and gradients are finite in float32.
constexpr double value_limit = 0x1p48;

/// Hands out the calling thread's scratch memory, in pieces of the given sizes.
template <class... Sizes>
std::array<Address, sizeof...(Sizes)> reserve(Sizes... bytes) {
  thread_local Scratch scratch;
  Address next = address_of(scratch.reserve((round_up(bytes, 64) + ...)));
  return {std::exchange(next, next + round_up(bytes, 64))...};
}

/// A result of the region, seen with heads outside positions, like the operands.
Stack result_stack(const Context& context, ir::Id id) {
  const Shape order = ir::heads_inside(context.program[id].shape.size());
  return {context,
          {.base = id, .strides = ir::permuted(context.schedule.placement.layout(id).strides, order)},
          ir::permuted(context.program[id].shape, order)};
}

/// What the forward and the backward share.
class AttentionInstruction : public Instruction {
 protected:
  AttentionInstruction(const Context& context, ir::Id id, const ir::Node& node, const codegen::Loop& loop)
      : form_(ir::AttentionForm::of(node)),
        dtype_(node.dtype),
        operands_(context.program[node.inputs[AttentionOperand::query]].dtype),
        element_(size_of(dtype_)),
        batches_(loop.dims.product(0, loop.dims.size() - 2)),
        group_(ir::heads_per_key(context.program, node)),
        queries_(loop.dims[loop.dims.size() - 2]),
        keys_(loop.dims.back()),
        key_width_(context.program[node.inputs[AttentionOperand::key]].shape.back()),
        value_width_(context.program[node.inputs[AttentionOperand::value]].shape.back()),
        query_(context, node.inputs[AttentionOperand::query]),
        key_(context, node.inputs[AttentionOperand::key]),
        value_(context, node.inputs[AttentionOperand::value]),
        pack_transposed_(context.kernels, engine_for(operands_).pack_b(operands_, tile_keys, true)),
        // The scores are wide, so what they multiply is widened too.
        pack_(context.kernels, engine_for(dtype_).pack_b(operands_, std::max(key_width_, value_width_), false)),
        into_scores_(context.kernels, engine_for(operands_), operands_, tile_keys),
        from_scores_(context.kernels, engine_for(dtype_), dtype_, std::max(key_width_, value_width_)),
        loop_(context, loop),
        sight_(context, id, loop.dims, pack_transposed_.width()) {}

  struct Head {
    const Sight::Survey& survey;
    std::int64_t batch;
    Matrix queries;
    Matrix keys;
    Matrix values;
    /// Those that have a part in the results.
    std::int64_t live_queries;
    /// Whether the keys that are out of sight are left out.
    bool skips = false;
  };

  Head head_at(Frame frame, const Sight::Survey& survey, std::int64_t batch) const {
    return {.survey = survey,
            .batch = batch,
            .queries = query_.at(frame, batch),
            .keys = key_.at(frame, batch / group_),
            .values = value_.at(frame, batch / group_),
            .live_queries = queries_};
  }

  bool has_bounded_scores(const Head& head) const {
    const double limit = sight_.has_mask() ? codegen::masked_factor_limit : value_limit;
    return all_below(head.queries, queries_, key_width_, operands_, limit) &&
           all_below(head.keys, keys_, key_width_, operands_, limit);
  }
  bool has_bounded_values(const Head& head) const {
    return all_below(head.values, keys_, value_width_, operands_, value_limit);
  }

  /// The keys to work on, in the tile that starts at `query` and `key`.
  KeyRange range_of(const Head& head, std::int64_t query, std::int64_t key) const {
    return head.skips ? sight_.seen(head.survey, head.batch, query, key) : sight_.whole(key);
  }
  /// Where the last range ends among the tiles that start at `key`; 0 if all are empty.
  std::int64_t end_of_ranges(const Head& head, std::int64_t key) const {
    std::int64_t end = 0;
    for (std::int64_t query = 0; query < head.live_queries; query += tile_queries) {
      if (const KeyRange range = range_of(head, query, key); range.size() > 0) end = std::max(end, range.end);
    }
    return end;
  }

  /// The pairs of a query and a key that are left out. A trace counts none that a causal mask hides in the first place.
  std::int64_t skipped_pairs(const Head& head) const {
    if (!head.skips || form_.is_causal()) return 0;
    std::int64_t pairs = queries_ * keys_;
    for (std::int64_t query = 0; query < head.live_queries; query += tile_queries) {
      for (std::int64_t key = 0; key < keys_; key += tile_keys)
        pairs -= std::min(tile_queries, head.live_queries - query) * range_of(head, query, key).size();
    }
    return pairs;
  }

  void zero_rows(const Matrix& matrix, std::int64_t first, std::int64_t end, std::int64_t columns) const {
    clear_rows(matrix.from(first, 0), end - first, columns * element_);
  }

  Matrix private_matrix(Address memory, std::int64_t columns) const {
    return {memory, padded_stride(columns * element_), element_};
  }
  std::int64_t private_bytes(std::int64_t rows, std::int64_t columns) const {
    return rows * padded_stride(columns * element_);
  }
  std::int64_t tile_columns() const { return std::min(keys_, tile_keys); }

  /// Has the tile kernels fetch the first rows of one head of `stack`.
  void fetch(Lookahead& ahead, const Stack& stack, Frame frame, std::int64_t batch, std::int64_t rows,
             std::int64_t width, DType dtype) const {
    if (batch < batches_) ahead.add(stack.at(frame, batch).region(std::min(rows, tile_keys), width, size_of(dtype)));
  }
  /// A thread's next head is most often the next in number.
  void fetch_next_operands(Lookahead& ahead, Frame frame, std::int64_t batch) const {
    if (batch + 1 < batches_ && (batch + 1) % group_ == 0) {
      fetch(ahead, key_, frame, (batch + 1) / group_, keys_, key_width_, operands_);
      fetch(ahead, value_, frame, (batch + 1) / group_, keys_, value_width_, operands_);
    }
    fetch(ahead, query_, frame, batch + 1, queries_, key_width_, operands_);
  }

  ir::AttentionForm form_;
  DType dtype_;
  DType operands_;
  std::int64_t element_;
  std::int64_t batches_;
  std::int64_t group_;
  std::int64_t queries_;
  std::int64_t keys_;
  std::int64_t key_width_;
  std::int64_t value_width_;
  Stack query_;
  Stack key_;
  Stack value_;
  Packer pack_transposed_;
  Packer pack_;
  Multiplier into_scores_;
  Multiplier from_scores_;
  TileLoop loop_;
  Sight sight_;
};

/// `T` is the type of an element.
template <class T>
class Forward final : public AttentionInstruction {
 public:
  Forward(const Context& context, ir::Id id, const codegen::Loop& loop)
      : AttentionInstruction(context, id, context.program[id], loop),
        result_(result_stack(context, id)),
        scale_rows_(context, codegen::lower_row_scaling(context.program, dtype_)),
        // With few heads, threads share each one's queries, and each packs the keys again.
        shares_(std::min(divide_up(queries_, tile_queries), divide_up(thread_count(), batches_))) {
    for (const ir::Id statistics : context.schedule.placement.results(id)) statistics_.emplace(context, statistics);
  }

  void run(Frame frame) const override {
    const Sight::Survey survey = sight_.survey(frame);
    std::atomic<std::int64_t> skipped = 0;
    parallel_for(batches_ * shares_, [&](std::int64_t task) {
      Head head = head_at(frame, survey, task / shares_);
      // A causal mask replaces the scores that it hides, whatever they are.
      head.skips = sight_.hides_any(survey, head.batch) && has_bounded_values(head) &&
                   (!sight_.has_mask() || has_bounded_scores(head));
      run_share(frame, head, task % shares_);
      if (const std::int64_t pairs = task % shares_ == 0 ? skipped_pairs(head) : 0) skipped += pairs;
    });
    note_skipped(2 * skipped * (key_width_ + value_width_));
  }

 private:
  struct Rows {
    std::array<T, tile_queries> maximum;
    std::array<T, tile_queries> total;
    std::array<T, tile_queries> factor;
  };

  void run_share(Frame frame, const Head& head, std::int64_t share) const {
    const std::int64_t batch = head.batch;
    std::int64_t used_keys = 1;
    for (std::int64_t key = 0; key < keys_; key += tile_keys) used_keys = std::max(used_keys, end_of_ranges(head, key));
    const auto [keys_memory, values_memory, scores_memory, sums_memory] =
        reserve(pack_transposed_.bytes(key_width_, used_keys), pack_.bytes(used_keys, value_width_),
                private_bytes(tile_queries, tile_columns()), private_bytes(tile_queries, value_width_));
    const Panels keys = pack_transposed_.pack(head.keys.transposed(), key_width_, used_keys, keys_memory);
    const Panels values = pack_.pack(head.values, used_keys, value_width_, values_memory);
    const Matrix scores = private_matrix(scores_memory, tile_columns());
    const Matrix sums = private_matrix(sums_memory, value_width_);
    Lookahead ahead;
    fetch_next_operands(ahead, frame, batch);
    fetch(ahead, result_, frame, batch + 1, queries_, value_width_, dtype_);

    for (std::int64_t query = share * tile_queries; query < queries_; query += shares_ * tile_queries) {
      const std::int64_t rows = std::min(tile_queries, queries_ - query);
      Rows state;
      state.maximum.fill(-std::numeric_limits<T>::infinity());
      state.total.fill(0);
      bool has_sums = false;
      for (std::int64_t key = 0; key < keys_; key += tile_keys) {
        const KeyRange range = range_of(head, query, key);
        const std::int64_t columns = range.size();
        if (columns == 0) continue;
        into_scores_.multiply(head.queries.from(query, 0), keys.from(0, range.first), scores,
                              {rows, columns, key_width_}, false, ahead.take(rows, 2 * (queries_ - query)));
        BoundLoop::Args args;
        loop_.locate_tile(frame, batch, query, range.first, scores, args);
        aim(args[TileOperand::maximum], {address_of(state.maximum.data()), element_});
        aim(args[TileOperand::total], {address_of(state.total.data()), element_});
        aim(args[TileOperand::shrink], {address_of(state.factor.data()), element_});
        loop_.run(args, rows, columns);
        if (has_sums) scale_rows(sums, state, sums, rows);
        from_scores_.multiply(scores, values.from(range.first, 0), sums, {rows, value_width_, columns}, has_sums,
                              ahead.take(rows, 2 * (queries_ - query) - rows));
        has_sums = true;
      }
      if (!has_sums) zero_rows(sums, 0, rows, value_width_);
      normalise(frame, batch, query, rows, state);
      scale_rows(sums, state, result_.at(frame, batch).from(query, 0), rows);
    }
  }

  /// Sets each row's factor to the reciprocal of its total, and notes it for the backward.
  void normalise(Frame frame, std::int64_t batch, std::int64_t query, std::int64_t rows, Rows& state) const {
    for (std::int64_t row = 0; row < rows; ++row) {
      state.factor[row] = form_.zero_empty_rows && state.total[row] == 0 ? 1 : 1 / state.total[row];
    }
    if (!statistics_) return;
    T* const noted = pointer_to<T>(statistics_->at(frame, batch).from(query, 0).address);
    for (std::int64_t row = 0; row < rows; ++row) {
      noted[2 * row] = state.maximum[row] == -std::numeric_limits<T>::infinity() ? 0 : state.maximum[row];
      noted[2 * row + 1] = state.factor[row];
    }
  }

  void scale_rows(const Matrix& from, const Rows& state, const Matrix& to, std::int64_t rows) const {
    BoundLoop::Args args;
    aim(args[0], from);
    aim(args[1], {address_of(state.factor.data()), element_});
    aim(args[2], to);
    scale_rows_.run(args, rows, value_width_);
  }

  Stack result_;
  std::optional<Stack> statistics_;
  BoundLoop scale_rows_;
  std::int64_t shares_;
};

/// Computes each tile of the weights again. One thread takes a whole head, so its sums have a fixed order.
class Backward final : public AttentionInstruction {
 public:
  Backward(const Context& context, ir::Id id, const codegen::Loop& loop)
      : AttentionInstruction(context, id, context.program[id], loop),
        grad_(context, context.program[id].inputs[AttentionOperand::gradient]),
        delta_(context, context.program[id].inputs[AttentionOperand::delta]),
        query_grad_(result_stack(context, id)) {
    for (const ir::Id result : context.schedule.placement.results(id)) {
      const bool of_key = context.program[result].attrs.as<ir::attr::Number>().number == AttentionOperand::key;
      (of_key ? key_grads_ : value_grads_).push_back(result_stack(context, result));
    }
  }

  void run(Frame frame) const override {
    const Sight::Survey survey = sight_.survey(frame);
    std::atomic<std::int64_t> skipped = 0;
    parallel_for(batches_, [&](std::int64_t batch) {
      Lookahead ahead;
      fetch_next_operands(ahead, frame, batch);
      fetch(ahead, grad_, frame, batch + 1, queries_, value_width_, operands_);
      fetch(ahead, query_grad_, frame, batch + 1, queries_, key_width_, dtype_);
      for (const Stack& to : key_grads_) fetch(ahead, to, frame, batch + 1, keys_, key_width_, dtype_);
      for (const Stack& to : value_grads_) fetch(ahead, to, frame, batch + 1, keys_, value_width_, dtype_);
      Head head = head_at(frame, survey, batch);
      const std::int64_t live = live_queries(grad_.at(frame, batch));
      head.skips = (live < queries_ || sight_.hides_any(survey, batch)) && may_skip(frame, head);
      if (head.skips) head.live_queries = live;
      zero_rows(query_grad_.at(frame, batch), head.live_queries, queries_, key_width_);
      for (std::int64_t key = 0; key < keys_; key += tile_keys) run_keys(frame, head, key, ahead);
      if (const std::int64_t pairs = skipped_pairs(head)) skipped += pairs;
    });
    note_skipped(2 * skipped * (3 * key_width_ + 2 * value_width_));
  }

 private:
  /// The queries up to the last whose result has a gradient other than 0. Those that follow are often padding.
  std::int64_t live_queries(const Matrix& grads) const {
    const RowsOf rows{.matrix = grads, .rows = queries_, .columns = value_width_, .dtype = operands_};
    std::int64_t live = queries_;
    while (live > 0 && rows.is_zero(live - 1)) --live;
    return live;
  }

  /// A row's delta is finite only if its result and its gradient are.
  bool may_skip(Frame frame, const Head& head) const {
    return all_below(delta_.at(frame, head.batch), queries_, 1, dtype_, no_limit) && has_bounded_scores(head) &&
           (!sight_.has_mask() || (has_bounded_values(head) && all_below(grad_.at(frame, head.batch), queries_,
                                                                         value_width_, operands_, value_limit)));
  }

  /// Sets the gradients of the keys and values in `all` to 0, apart from those in `spared`.
  void zero_around(Frame frame, std::int64_t batch, KeyRange all, KeyRange spared) const {
    for (const auto& [first, end] : {KeyRange{all.first, spared.first}, KeyRange{spared.end, all.end}}) {
      for (const Stack& to : key_grads_) zero_rows(to.at(frame, batch), first, end, key_width_);
      for (const Stack& to : value_grads_) zero_rows(to.at(frame, batch), first, end, value_width_);
    }
  }

  void run_keys(Frame frame, const Head& head, std::int64_t key, Lookahead& ahead) const {
    const std::int64_t batch = head.batch;
    const Matrix query_grads = query_grad_.at(frame, batch);
    const std::int64_t count = end_of_ranges(head, key) - key;
    if (count <= 0) {
      zero_around(frame, batch, sight_.whole(key), {key, key});
      if (key == 0) zero_rows(query_grads, 0, head.live_queries, key_width_);
      return;
    }

    const auto [keys_t_memory, values_t_memory, keys_memory, rows_memory, weights_memory, slopes_memory] =
        reserve(pack_transposed_.bytes(key_width_, count), pack_transposed_.bytes(value_width_, count),
                pack_.bytes(count, key_width_), pack_.bytes(tile_queries, std::max(key_width_, value_width_)),
                private_bytes(tile_queries, count), private_bytes(tile_queries, count));
    const Matrix key_rows = head.keys.from(key, 0);
    const Panels keys_t = pack_transposed_.pack(key_rows.transposed(), key_width_, count, keys_t_memory);
    const Panels values_t =
        pack_transposed_.pack(head.values.from(key, 0).transposed(), value_width_, count, values_t_memory);
    const Panels keys = pack_.pack(key_rows, count, key_width_, keys_memory);
    const Matrix weights = private_matrix(weights_memory, count);
    const Matrix slopes = private_matrix(slopes_memory, count);

    // The last queries come first: under a causal mask they see all these keys, and so start every sum.
    bool has_sums = false;
    for (std::int64_t query = round_up(head.live_queries, tile_queries) - tile_queries; query >= 0;
         query -= tile_queries) {
      const std::int64_t rows = std::min(tile_queries, head.live_queries - query);
      const KeyRange range = range_of(head, query, key);
      const std::int64_t columns = range.size();
      if (columns == 0) {
        if (key == 0) zero_rows(query_grads, query, query + rows, key_width_);
        continue;
      }
      if (!has_sums) zero_around(frame, batch, sight_.whole(key), range);
      const std::int64_t lead = range.first - key;
      const Matrix queries = head.queries.from(query, 0);
      const Matrix grads = grad_.at(frame, batch).from(query, 0);
      std::int64_t rows_to_go = 5 * (query + rows) + rows;  // Through five products.
      const auto share = [&] { return ahead.take(rows, rows_to_go -= rows); };
      into_scores_.multiply(queries, keys_t.from(0, lead), weights, {rows, columns, key_width_}, false, share());
      into_scores_.multiply(grads, values_t.from(0, lead), slopes, {rows, columns, value_width_}, false, share());
      BoundLoop::Args args;
      loop_.locate_tile(frame, batch, query, range.first, weights, args);
      aim(args[TileOperand::slopes], slopes);
      loop_.run(args, rows, columns);

      from_scores_.multiply(slopes, keys.from(lead, 0), query_grads.from(query, 0), {rows, key_width_, columns},
                            key > 0, share());
      for (const Stack& to : key_grads_) {
        from_scores_.multiply(slopes.transposed(), pack_.pack(queries, rows, key_width_, rows_memory),
                              to.at(frame, batch).from(range.first, 0), {columns, key_width_, rows}, has_sums, share());
      }
      for (const Stack& to : value_grads_) {
        from_scores_.multiply(weights.transposed(), pack_.pack(grads, rows, value_width_, rows_memory),
                              to.at(frame, batch).from(range.first, 0), {columns, value_width_, rows}, has_sums,
                              share());
      }
      has_sums = true;
    }
  }

  Stack grad_;
  Stack delta_;
  Stack query_grad_;
  /// None if the gradient is not wanted.
  std::vector<Stack> key_grads_;
  std::vector<Stack> value_grads_;
};

}  // namespace

std::unique_ptr<Instruction> attention_instruction(const Context& context, ir::Id region, const codegen::Loop& tile) {
  const ir::Node& node = context.program[region];
  if (node.op == ir::Op::AttentionGradient) return std::make_unique<Backward>(context, region, tile);
  if (node.dtype == DType::Float64) return std::make_unique<Forward<double>>(context, region, tile);
  return std::make_unique<Forward<float>>(context, region, tile);
}

}  // namespace warmfuse::exec::cpu
