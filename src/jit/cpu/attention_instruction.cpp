#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "codegen/lower_attention.h"
#include "ir/attention.h"
#include "jit/cpu/bound_loop.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/tiles.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

// Attention in tiles of queries by keys, so that no thread holds more of the scores than a tile or two.
namespace warmfuse::exec::cpu {
namespace {

using codegen::TileOperand;
using ir::AttentionOperand;

// Fewer queries would skip more of a causal mask, but they are the depth of the keys' and values' gradients.
constexpr std::int64_t tile_queries = 48;
constexpr std::int64_t tile_keys = 256;
// A causal mask is cut at whole vectors.
constexpr std::int64_t key_multiple = 16;

/// Hands out the calling thread's scratch memory, in pieces of the given sizes.
template <class... Sizes>
std::array<Address, sizeof...(Sizes)> reserve(Sizes... bytes) {
  thread_local Scratch scratch;
  Address next = address_of(scratch.reserve((round_up(bytes, 64) + ...)));
  return {std::exchange(next, next + round_up(bytes, 64))...};
}

void aim(codegen::cpu::OperandArgs& operand, const Matrix& matrix) {
  operand.address = matrix.address;
  operand.row_stride = matrix.row_stride;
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
  AttentionInstruction(const Context& context, const ir::Node& node, const codegen::Loop& loop)
      : form_(ir::AttentionForm::of(node)),
        dtype_(node.dtype),
        operands_(context.program[node.inputs[AttentionOperand::query]].dtype),
        element_(size_of(dtype_)),
        batches_(loop.dims.product(0, loop.dims.size() - 2)),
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
        future_(static_cast<std::size_t>(2 * tile_keys + 2 * tile_queries)) {
    std::iota(future_.begin(), future_.end(), static_cast<std::int32_t>(-tile_keys - tile_queries));
  }

  /// The keys that a range of queries attends to. Under a causal mask the rest are skipped.
  std::int64_t keys_before(std::int64_t query_end) const {
    return form_.is_causal() ? std::min(keys_, round_up(query_end, key_multiple)) : keys_;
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
    fetch(ahead, key_, frame, batch + 1, keys_, key_width_, operands_);
    fetch(ahead, value_, frame, batch + 1, keys_, value_width_, operands_);
    fetch(ahead, query_, frame, batch + 1, queries_, key_width_, operands_);
  }

  /// Points the loop at the tile whose first element is that of `query` and `key`.
  void locate(Frame frame, std::int64_t batch, std::int64_t query, std::int64_t key, const Matrix& scores,
              BoundLoop::Args& args) const {
    loop_.locate(frame, batch * queries_ + query, key, args);
    aim(args[TileOperand::scores], scores);
    // One row of "key minus query" serves all, each row starting one entry earlier.
    const std::int64_t lead = std::clamp(key - query, -tile_keys, tile_queries);
    aim(args[TileOperand::future], {address_of(future_.data() + tile_keys + tile_queries + lead), -4});
  }

  ir::AttentionForm form_;
  DType dtype_;
  DType operands_;
  std::int64_t element_;
  std::int64_t batches_;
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
  BoundLoop loop_;

 private:
  std::vector<std::int32_t> future_;
};

/// `T` is the type of an element.
template <class T>
class Forward final : public AttentionInstruction {
 public:
  Forward(const Context& context, ir::Id id, const codegen::Loop& loop)
      : AttentionInstruction(context, context.program[id], loop),
        result_(result_stack(context, id)),
        scale_rows_(context, codegen::lower_row_scaling(context.program, dtype_)),
        // With few heads, threads share each one's queries, and each packs the keys again.
        shares_(std::min(divide_up(queries_, tile_queries), divide_up(thread_count(), batches_))) {
    for (const ir::Id statistics : context.schedule.placement.results(id)) statistics_.emplace(context, statistics);
  }

  void run(Frame frame) const override {
    parallel_for(batches_ * shares_, [&](std::int64_t task) { run_share(frame, task / shares_, task % shares_); });
  }

 private:
  struct Rows {
    std::array<T, tile_queries> maximum;
    std::array<T, tile_queries> total;
    std::array<T, tile_queries> factor;
  };

  void run_share(Frame frame, std::int64_t batch, std::int64_t share) const {
    const std::int64_t used_keys = keys_before(queries_);
    const auto [keys_memory, values_memory, scores_memory, sums_memory] =
        reserve(pack_transposed_.bytes(key_width_, used_keys), pack_.bytes(used_keys, value_width_),
                private_bytes(tile_queries, tile_columns()), private_bytes(tile_queries, value_width_));
    const Panels keys = pack_transposed_.pack(key_.at(frame, batch).transposed(), key_width_, used_keys, keys_memory);
    const Panels values = pack_.pack(value_.at(frame, batch), used_keys, value_width_, values_memory);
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
      for (std::int64_t key = 0, end = keys_before(query + rows); key < end; key += tile_keys) {
        const std::int64_t columns = std::min(tile_keys, end - key);
        into_scores_.multiply(query_.at(frame, batch).from(query, 0), keys.from(0, key), scores,
                              {rows, columns, key_width_}, false, ahead.take(rows, 2 * (queries_ - query)));
        BoundLoop::Args args;
        locate(frame, batch, query, key, scores, args);
        aim(args[TileOperand::maximum], {address_of(state.maximum.data()), element_});
        aim(args[TileOperand::total], {address_of(state.total.data()), element_});
        aim(args[TileOperand::shrink], {address_of(state.factor.data()), element_});
        loop_.run(args, rows, columns);
        if (key > 0) scale_rows(sums, state, sums, rows);
        from_scores_.multiply(scores, values.from(key, 0), sums, {rows, value_width_, columns}, key > 0,
                              ahead.take(rows, 2 * (queries_ - query) - rows));
      }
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
      : AttentionInstruction(context, context.program[id], loop),
        grad_(context, context.program[id].inputs[AttentionOperand::gradient]),
        query_grad_(result_stack(context, id)) {
    for (const ir::Id result : context.schedule.placement.results(id)) {
      const bool of_key = context.program[result].attrs.as<ir::attr::Number>().number == AttentionOperand::key;
      (of_key ? key_grads_ : value_grads_).push_back(result_stack(context, result));
    }
  }

  void run(Frame frame) const override {
    parallel_for(batches_, [&](std::int64_t batch) {
      Lookahead ahead;
      fetch_next_operands(ahead, frame, batch);
      fetch(ahead, grad_, frame, batch + 1, queries_, value_width_, operands_);
      fetch(ahead, query_grad_, frame, batch + 1, queries_, key_width_, dtype_);
      for (const Stack& to : key_grads_) fetch(ahead, to, frame, batch + 1, keys_, key_width_, dtype_);
      for (const Stack& to : value_grads_) fetch(ahead, to, frame, batch + 1, keys_, value_width_, dtype_);
      for (std::int64_t key = 0; key < keys_; key += tile_keys) run_keys(frame, batch, key, ahead);
    });
  }

 private:
  void run_keys(Frame frame, std::int64_t batch, std::int64_t key, Lookahead& ahead) const {
    const std::int64_t all = std::min(tile_keys, keys_ - key);
    const std::int64_t count = std::clamp<std::int64_t>(keys_before(queries_) - key, 0, all);
    for (const Stack& to : key_grads_) zero_rows(to.at(frame, batch).from(key + count, 0), all - count, key_width_);
    for (const Stack& to : value_grads_) zero_rows(to.at(frame, batch).from(key + count, 0), all - count, value_width_);
    if (count == 0) return;

    const auto [keys_t_memory, values_t_memory, keys_memory, rows_memory, weights_memory, slopes_memory] =
        reserve(pack_transposed_.bytes(key_width_, count), pack_transposed_.bytes(value_width_, count),
                pack_.bytes(count, key_width_), pack_.bytes(tile_queries, std::max(key_width_, value_width_)),
                private_bytes(tile_queries, count), private_bytes(tile_queries, count));
    const Matrix key_rows = key_.at(frame, batch).from(key, 0);
    const Panels keys_t = pack_transposed_.pack(key_rows.transposed(), key_width_, count, keys_t_memory);
    const Panels values_t =
        pack_transposed_.pack(value_.at(frame, batch).from(key, 0).transposed(), value_width_, count, values_t_memory);
    const Panels keys = pack_.pack(key_rows, count, key_width_, keys_memory);
    const Matrix weights = private_matrix(weights_memory, count);
    const Matrix slopes = private_matrix(slopes_memory, count);

    // The last queries come first: they see all these keys, and so start every sum of their gradients.
    for (std::int64_t end = queries_; end > 0 && keys_before(end) > key; end -= tile_queries) {
      const std::int64_t rows = std::min(tile_queries, end);
      const std::int64_t query = end - rows;
      const std::int64_t columns = std::min(count, keys_before(end) - key);
      const Matrix queries = query_.at(frame, batch).from(query, 0);
      const Matrix grads = grad_.at(frame, batch).from(query, 0);
      std::int64_t rows_to_go = 5 * end + rows;  // Through five products.
      const auto share = [&] { return ahead.take(rows, rows_to_go -= rows); };
      into_scores_.multiply(queries, keys_t, weights, {rows, columns, key_width_}, false, share());
      into_scores_.multiply(grads, values_t, slopes, {rows, columns, value_width_}, false, share());
      BoundLoop::Args args;
      locate(frame, batch, query, key, weights, args);
      aim(args[TileOperand::slopes], slopes);
      loop_.run(args, rows, columns);

      from_scores_.multiply(slopes, keys, query_grad_.at(frame, batch).from(query, 0), {rows, key_width_, columns},
                            key > 0, share());
      for (const Stack& to : key_grads_) {
        from_scores_.multiply(slopes.transposed(), pack_.pack(queries, rows, key_width_, rows_memory),
                              to.at(frame, batch).from(key, 0), {columns, key_width_, rows}, end < queries_, share());
      }
      for (const Stack& to : value_grads_) {
        from_scores_.multiply(weights.transposed(), pack_.pack(grads, rows, value_width_, rows_memory),
                              to.at(frame, batch).from(key, 0), {columns, value_width_, rows}, end < queries_, share());
      }
    }
  }

  void zero_rows(const Matrix& matrix, std::int64_t rows, std::int64_t columns) const {
    for (std::int64_t row = 0; row < rows; ++row)
      std::memset(pointer_to<void>(matrix.from(row, 0).address), 0, static_cast<std::size_t>(columns * element_));
  }

  Stack grad_;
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
