#include "codegen/cuda/loop_form.h"

#include <algorithm>
#include <bit>

#include "support/arithmetic.h"

namespace warmfuse::codegen::cuda {
namespace {

// Half the range of an int, so that a step past the end cannot overflow.
constexpr std::int64_t narrow_limit = std::int64_t{1} << 30;

std::int64_t power_of_two_from(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

bool has(const LoopKernel& kernel, StoreKind kind) {
  return std::ranges::any_of(kernel.stores, [&](const Store& store) { return kind_of(kernel, store) == kind; });
}

std::vector<int> outer_axes(const Loop& loop) {
  std::vector<int> axes;
  for (int axis = 0; axis < loop.dims.size() - 1; ++axis) {
    if (loop.dims[axis] > 1) axes.push_back(axis);
  }
  return axes;
}

bool needs_wide_offsets(const Loop& loop) {
  return loop.dims.numel() >= narrow_limit || std::ranges::any_of(loop.bindings, [&](const Binding& binding) {
           const ir::Reach reach = ir::reach_of(loop.dims, binding.layout.strides);
           return reach.before + reach.after >= narrow_limit;
         });
}

/// As many elements as make 16 bytes of the narrowest operand, if every row of every operand allows it.
int vector_width(const Loop& loop) {
  const auto is_vector = [&](std::size_t i) {
    return loop.kernel.operands[i].access == Access::Dense && !loop.bindings[i].position && !loop.bindings[i].folded;
  };
  std::int64_t width = 2;
  for (std::size_t i = 0; i < loop.bindings.size(); ++i) {
    const std::int64_t bytes = size_of(loop.kernel.operands[i].dtype);
    if (is_vector(i)) width = std::max(width, bytes == 1 ? 4 : 16 / bytes);
  }
  bool aligned = loop.dims.back() % width == 0;
  for (std::size_t i = 0; i < loop.bindings.size(); ++i) {
    if (!is_vector(i)) continue;
    const Binding& binding = loop.bindings[i];
    aligned = aligned && binding.layout.offset % width == 0 && binding.index_stride % width == 0 &&
              std::all_of(binding.layout.strides.begin(), binding.layout.strides.end() - 1,
                          [&](std::int64_t stride) { return stride % width == 0; });
  }
  return aligned ? static_cast<int>(width) : 1;
}

/// An estimate of the registers that each element of a row takes while a thread holds it.
int registers_per_element(const LoopKernel& kernel) {
  const Staging staging = stage(kernel);
  const auto registers = [](DType dtype) { return size_of(dtype) == 8 ? 2 : 1; };
  int total = 1;
  for (std::size_t i = 0; i < kernel.steps.size(); ++i) {
    const Step& step = kernel.steps[i];
    const bool loaded = step.kind == Step::Kind::Load || step.kind == Step::Kind::Gather;
    if (staging.levels[i] == Level::Element && (loaded || staging.stashes[i] >= 0)) total += registers(step.dtype);
  }
  for (const Store& store : kernel.stores) {
    if (kind_of(kernel, store) == StoreKind::ColumnFold) total += registers(kernel.operands[store.operand].dtype);
  }
  return total;
}

/// Rows of up to a power of two share a kernel.
void fit_whole_rows(LoopForm& form, const LoopKernel& kernel, std::int64_t vectors) {
  const std::int64_t bucket = power_of_two_from(vectors);
  const int registers = registers_per_element(kernel);
  const auto fits = [&](std::int64_t row_threads, std::int64_t most_elements, std::int64_t most_registers) {
    const std::int64_t elements = bucket / row_threads * form.vector;
    if (bucket > row_threads && (elements > most_elements || elements * registers > most_registers)) return false;
    form.row_threads = static_cast<int>(row_threads);
    form.items = static_cast<int>(bucket / row_threads);
    form.threads = std::max(form.threads, form.row_threads);
    return true;
  };
  // Few threads per row need no barrier, and few elements per thread leave room for more blocks.
  for (std::int64_t row_threads = std::min<std::int64_t>(bucket, 32); row_threads <= 256; row_threads *= 2) {
    if (fits(row_threads, 8, 96)) return;
  }
  // A thread has 255 registers in a block of 256, and 128 in a block of 512.
  if (fits(256, 32, 128) || (bucket > 512 && fits(512, 32, 64))) return;
  form.mapping = Mapping::LongRows;
  form.threads = form.row_threads = 512;
  form.items = form.vector == 1 && registers <= 12 ? 4 : 1;
}

/// For `divide` of the prelude: the method of Granlund and Montgomery, exact for dividends below 2^31.
std::int64_t divisor_word(std::int64_t size, bool wide) {
  if (wide) return size;
  const auto multiplier = static_cast<std::uint64_t>(((power_of_two_from(size) - size) << 32) / size + 1);
  return static_cast<std::int64_t>(multiplier << 32 | static_cast<std::uint64_t>(size));
}

std::int64_t span_rows(const Loop& loop) {
  return loop.fold_rows != 0 ? loop.fold_rows : loop.dims.numel() / loop.dims.back();
}

}  // namespace

StoreKind kind_of(const LoopKernel& kernel, const Store& store) {
  if (store.index >= 0) return StoreKind::Scatter;
  if (store.op == ir::Op::Copy) return StoreKind::Plain;
  return kernel.operands[store.operand].access == Access::Dense ? StoreKind::ColumnFold : StoreKind::TotalFold;
}

std::vector<bool> row_reductions(const LoopKernel& kernel) {
  std::vector<bool> needed(kernel.steps.size());
  const auto note_use = [&](int step) { needed[step] = kernel.steps[step].kind == Step::Kind::Reduce; };
  for (const Step& step : kernel.steps) std::ranges::for_each(step.args, note_use);
  for (const Store& store : kernel.stores) {
    if (kind_of(kernel, store) != StoreKind::TotalFold) note_use(store.value);
  }
  return needed;
}

LoopForm choose_form(const Loop& loop) {
  LoopForm form{.vector = vector_width(loop),
                .outer_rank = static_cast<int>(outer_axes(loop).size()),
                .wide = needs_wide_offsets(loop),
                .gated = {}};
  const std::vector<bool> reductions = row_reductions(loop.kernel);
  if (std::ranges::find(reductions, true) != reductions.end()) {
    form.mapping = Mapping::Tiled;
    fit_whole_rows(form, loop.kernel, loop.dims.back() / form.vector);
  } else if (has(loop.kernel, StoreKind::ColumnFold)) {
    form.mapping = Mapping::Tiled;
    form.row_threads = form.vector == 1 ? 32 : 8;  // A cache line of each row, and as many rows as that leaves.
  }
  return form;
}

std::vector<LoopForm> other_block_sizes(const LoopSpec& spec) {
  constexpr int most_shared_bytes = 47 << 10;  // With the reductions' own, what a kernel gets without asking.
  std::vector<LoopForm> forms;
  for (const int threads : {spec.form.threads / 2, spec.form.threads * 2}) {
    LoopSpec other = spec;
    other.form.threads = threads;
    if (other.form.mapping == Mapping::LongRows) other.form.row_threads = threads;
    if (threads >= other.form.row_threads && shared_bytes(other) <= most_shared_bytes) forms.push_back(other.form);
  }
  return forms;
}

void hash_into(cache::Hasher& hasher, const LoopSpec& spec) {
  const LoopForm& form = spec.form;
  hash_into(hasher, spec.kernel);
  hasher.add(form.mapping).add(form.vector).add(form.items).add(form.row_threads).add(form.threads);
  hasher.add(form.outer_rank).add(form.wide).add(form.capacity).add_all(form.gated);
}

LoopGrid choose_grid(const Loop& loop, const LoopForm& form, int multiprocessors) {
  const std::int64_t vectors = loop.dims.numel() / form.vector;
  const bool totals = has(loop.kernel, StoreKind::TotalFold);
  // Up to this many turns of a thread take less time than a second launch to combine partial results.
  constexpr std::int64_t turns_alone = 32;
  LoopGrid grid;
  if (form.mapping == Mapping::Flat) {
    const std::int64_t turns = divide_up(vectors, form.threads);
    grid.blocks = std::min<std::int64_t>(turns, 32 * multiprocessors);
    if (totals) grid.blocks = turns <= turns_alone ? 1 : std::min<std::int64_t>(turns / 4, 8 * multiprocessors);
    return grid;
  }
  const std::int64_t rows = span_rows(loop);
  const std::int64_t spans = loop.dims.numel() / loop.dims.back() / rows;
  const std::int64_t rows_at_once = form.threads / form.row_threads;
  const std::int64_t turns = divide_up(rows, rows_at_once);
  if (form.mapping == Mapping::Tiled) {
    grid.chunks = divide_up(loop.dims.back(), form.row_threads * form.items * form.vector);
  }
  std::int64_t turns_per_part = divide_up(turns, 1024 * multiprocessors);
  if (totals || loop.fold_rows != 0) {
    const bool light = stage(loop.kernel).last_sweep == 0;
    // Enough blocks to fill the GPU, and no sum so long that it drifts.
    turns_per_part = std::min<std::int64_t>(divide_up(turns * spans * grid.chunks, 4 * multiprocessors), 1024);
    turns_per_part = std::max<std::int64_t>(turns_per_part, light ? 4 : 1);
    if (turns <= (light ? turns_alone : 2)) turns_per_part = turns;
  }
  grid.part_rows = std::min(turns_per_part, turns) * rows_at_once;
  grid.parts = divide_up(rows, grid.part_rows);
  grid.blocks = spans * grid.parts * grid.chunks;
  return grid;
}

LoopWords::LoopWords(const LoopKernel& kernel, const LoopForm& form)
    : operands(kernel.operands.size()), size(divisors + form.outer_rank) {
  const auto take = [&](int words) { return (size += words) - words; };
  for (std::size_t i = 0; i < operands.size(); ++i) {
    operands[i].address = take(1);
    if (kernel.operands[i].access != Access::Uniform) operands[i].outer_strides = take(form.outer_rank);
    if (kernel.operands[i].access == Access::Strided) operands[i].column_stride = take(1);
  }
  for (const Step& step : kernel.steps) {
    if (step.kind == Step::Kind::Gather) operands[step.operand].index_stride = take(1);
  }
  for (const Store& store : kernel.stores) {
    if (store.index >= 0) operands[store.operand].index_stride = take(1);
  }
}

std::vector<std::int64_t> arguments_of(const Loop& loop, const LoopForm& form, const LoopGrid& grid) {
  const LoopWords layout(loop.kernel, form);
  const std::vector<int> axes = outer_axes(loop);
  std::vector<std::int64_t> words(static_cast<std::size_t>(layout.size));
  words[LoopWords::blocks] = grid.blocks;
  words[LoopWords::columns] = loop.dims.back();
  words[LoopWords::rows] = form.mapping == Mapping::Flat ? loop.dims.numel() / form.vector : span_rows(loop);
  words[LoopWords::parts] = grid.parts;
  words[LoopWords::part_rows] = grid.part_rows;
  words[LoopWords::chunks] = grid.chunks;
  for (int i = 0; i < form.outer_rank; ++i) {
    words[LoopWords::divisors + i] =
        divisor_word(i == 0 ? loop.dims.back() / form.vector : loop.dims[axes[i]], form.wide);
  }
  for (std::size_t i = 0; i < loop.bindings.size(); ++i) {
    const Binding& binding = loop.bindings[i];
    const LoopWords::Operand& at = layout.operands[i];
    words[at.address] = binding.layout.offset * (binding.position ? 1 : size_of(loop.kernel.operands[i].dtype));
    for (int axis = 0; axis < form.outer_rank && at.outer_strides >= 0; ++axis) {
      words[at.outer_strides + axis] = binding.layout.strides[axes[axis]];
    }
    if (at.column_stride >= 0) words[at.column_stride] = binding.layout.strides.back();
    if (at.index_stride >= 0) words[at.index_stride] = binding.index_stride;
  }
  return words;
}

}  // namespace warmfuse::codegen::cuda
