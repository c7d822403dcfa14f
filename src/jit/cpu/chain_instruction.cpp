#include <algorithm>
#include <atomic>
#include <iterator>
#include <map>
#include <numeric>
#include <optional>

#include "jit/cpu/chain_scope.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/turn_memory.h"
#include "jit/cpu/zero_rows.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// Each block of packed weights is fetched once per tile, so more rows hide that; fewer keep the tile nearer.
constexpr std::int64_t rows_per_tile = 96;

/// The rows of a chain's bands, which divide those of each of its matmuls.
std::int64_t band_of(const Context& context, std::span<const Task> tasks, std::int64_t rows) {
  const auto band_for = [&](const MatmulEngine& engine) {
    return rows < 8 * engine.band_rows ? engine.fine_band_rows : engine.band_rows;
  };
  std::int64_t band = 0;
  for (const Task& task : tasks) {
    if (task.anchor != ir::no_id) band = std::gcd(band, band_for(context.engine_of(context.program[task.anchor])));
  }
  return band != 0 ? band : band_for(engine_for(DType::Float32));
}

/// The first few values that a backward chain reads row by row and does not make. Its gradients are among them.
std::vector<ir::Id> row_inputs_of(const Context& context, std::span<const Task> tasks, std::int64_t rows) {
  constexpr std::size_t most_inputs = 6;
  constexpr std::size_t most_tasks = 8;
  std::vector<ir::Id> inputs;
  std::vector<ir::Id> seen;
  bool is_worth_it = false;
  for (const Task& task : tasks.first(std::min(tasks.size(), most_tasks))) {
    if (context.program[task.group->nodes.back()].origin.role != ir::Role::Backward) return {};
    if (task.anchor != ir::no_id) {
      const ir::Id weight = context.program[task.anchor].inputs[1];
      const Shape& shape = context.program[weight].shape;
      is_worth_it = is_worth_it || is_worth_a_look(rows / 4, shape[1], shape[0]);
      seen.push_back(context.schedule.placement.layout(weight).base);
    }
    const codegen::Uses uses = uses_of(context.program, context.schedule, task);
    for (const ir::Id id : uses.reads) {
      const ir::Node& node = context.program[id];
      const std::int64_t size = node.shape.numel();
      if (is_virtual(node) || !is_floating(node.dtype) || size % rows != 0 || size / rows < 16) continue;
      if (std::ranges::find(seen, id) != seen.end() || inputs.size() == most_inputs) continue;
      seen.push_back(id);
      if (ir::is_dense(node.shape, context.schedule.placement.layout(id).strides)) inputs.push_back(id);
    }
    seen.insert(seen.end(), uses.writes.begin(), uses.writes.end());
  }
  return is_worth_it ? inputs : std::vector<ir::Id>();
}

/// Each thread takes a tile of rows through all the stages. Weights are packed once, for all threads.
class ChainInstruction final : public Instruction {
 public:
  ChainInstruction(const Context& outer, const codegen::Chain& chain, std::span<const Task> tasks)
      : rows_(chain.rows),
        band_(band_of(outer, tasks, rows_)),
        bands_(divide_up(rows_, band_)),
        keeps_weights_(chain.keeps_weights) {
    // Where the bands do not keep the threads evenly busy, each stage is better split by columns too.
    const std::int64_t threads = thread_count();
    if (8 * rows_ >= 7 * round_up(bands_, threads) * band_ || threads == 1) {
      const std::int64_t tiles = tiles_for(rows_);
      for (std::int64_t tile = 0; tile <= tiles; ++tile)
        cuts_.push_back(std::min(rows_, tile * bands_ / tiles * band_));
      for (const ir::Id id : row_inputs_of(outer, tasks, rows_))
        row_inputs_.push_back({outer.places[id], outer.program[id].shape.numel() / rows_, outer.program[id].dtype});
    }

    ChainScope scope(band_, !cuts_.empty() || chain.repeats_weights || keeps_weights_);
    Context context = outer;
    context.chain = &scope;
    for (const Task& task : tasks) {
      const codegen::Loop& loop = task.loop.value();
      const bool multiplies = task.anchor != ir::no_id;
      stages_.push_back(
          {.instruction = multiplies ? matmul_instruction(context, task.anchor, loop) : loop_instruction(context, loop),
           .multiplies = multiplies});
      scope.end_stage();
    }
    weights_ = scope.weights();
    shared_bytes_ = scope.shared_bytes();
    place_buffers(outer, chain, scope.buffers());
  }

  void run(Frame outer) const override {
    thread_local Scratch scratch;
    const auto [memory, must_pack] = keeps_weights_
                                         ? TurnMemory::of(*this, shared_bytes_)
                                         : std::pair(address_of(scratch.reserve(shared_bytes_)), !weights_.empty());
    const Address shared = memory;
    const std::int64_t pieces = must_pack ? thread_count() : 0;
    parallel_for(pieces, [&](std::int64_t piece) { pack_weights(frame_for(outer, shared, 0, 0), piece, pieces); });
    if (cuts_.empty()) {
      const Frame frame = frame_for(outer, shared, 0, rows_);
      for (const Stage& stage : stages_) stage.instruction->run(frame);
      return;
    }
    const std::optional<RowList> uneven = cut_by_live_rows(outer);
    run_tiles(outer, shared, uneven ? *uneven : cuts_);
    // A frame takes as long to make as the chain is, so there is one for each thread and not for each stage.
    const std::int64_t shares = thread_count();
    parallel_for(shares, [&](std::int64_t share) {
      const Frame frame = frame_for(outer, shared, 0, 0);
      for (std::int64_t i = share; i < std::ssize(stages_); i += shares) stages_[i].instruction->finish(frame);
    });
  }

 private:
  struct Stage {
    std::unique_ptr<RowInstruction> instruction;
    bool multiplies;
  };
  struct RowInput {
    Place place;
    std::int64_t columns;
    DType dtype;
  };
  struct Slot {
    Place place;
    /// For a passing value: its bytes per row, and which of `areas_` holds it.
    std::int64_t row_bytes = 0;
    int area = -1;
  };

  /// A passing value takes over the area of an equally wide one that no later stage uses.
  void place_buffers(const Context& outer, const codegen::Chain& chain, std::span<const ChainScope::Buffer> buffers) {
    std::map<std::int64_t, std::multimap<int, int>> areas_by_last_stage;  // For each width.
    for (const auto& [id, first_stage, last_stage] : buffers) {
      Slot& slot = slots_.emplace_back(Slot{.place = outer.places[id]});
      if (!std::ranges::binary_search(chain.passing, id)) continue;
      slot.row_bytes = outer.program[id].shape.numel() / rows_ * size_of(outer.program[id].dtype);
      std::multimap<int, int>& areas = areas_by_last_stage[slot.row_bytes];
      if (const auto in_use = areas.lower_bound(first_stage); in_use != areas.begin()) {
        slot.area = areas.extract(std::prev(in_use)).mapped();
      } else {
        slot.area = static_cast<int>(areas_.size()) - 1;
        areas_.push_back(areas_.back() + slot.row_bytes);
      }
      areas.emplace(last_stage, slot.area);
    }
  }

  void pack_weights(Frame frame, std::int64_t piece, std::int64_t pieces) const {
    for (std::int64_t i = 0; i < std::ssize(weights_); ++i) {
      const auto& [layout, source, packer, depth, columns, place] = weights_[i];
      const std::int64_t panels = divide_up(columns, packer.width());
      const std::int64_t turn = (piece + (panels < pieces ? i : 0)) % pieces;
      const std::int64_t first = turn * panels / pieces * packer.width();
      const std::int64_t end = std::min(columns, (turn + 1) * panels / pieces * packer.width());
      if (end > first) packer.pack_share(source.at(frame, 0), depth, first, end, place.in(frame));
    }
  }

  std::int64_t tiles_for(std::int64_t rows) const {
    return std::min(bands_, round_up(divide_up(rows, rows_per_tile), thread_count()));
  }

  /// If the chain's inputs have zero rows, its matmuls will probably skip those, and tiles of equal work differ in
  /// size. A wrong guess costs only time.
  std::optional<RowList> cut_by_live_rows(Frame outer) const {
    std::optional<RowList> live;
    for (const auto& [place, columns, dtype] : row_inputs_) {
      const Matrix matrix{place.in(outer), columns * size_of(dtype), size_of(dtype)};
      const std::optional<RowList> more = live_rows({matrix, rows_, columns, dtype}, columns);
      if (!more) continue;
      RowList all;
      std::ranges::set_union(live ? *live : *more, *more, std::back_inserter(all));
      live = std::move(all);
    }
    if (!live) return std::nullopt;
    RowList cuts = cut_evenly(rows_, *live, tiles_for(weighed_rows(rows_, std::ssize(*live))), band_);
    cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
    return cuts;
  }

  void run_tiles(Frame outer, Address shared, const RowList& cuts) const {
    // What a tile skips is moved from its thread's count to the caller's.
    std::atomic<std::int64_t> skipped = 0;
    parallel_for(std::ssize(cuts) - 1, [&](std::int64_t tile) {
      const std::int64_t before = skipped_flops();
      run_tile(outer, shared, cuts, tile);
      if (const std::int64_t own = skipped_flops() - before; own > 0) {
        skipped += own;
        note_skipped(-own);
      }
    });
    note_skipped(skipped);
  }

  void run_tile(Frame outer, Address shared, const RowList& cuts, std::int64_t tile) const {
    const std::int64_t first = cuts[tile];
    const std::int64_t end = cuts[tile + 1];
    const Frame frame = frame_for(outer, shared, first, end);
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      // A matmul fetches for the stages up to the next one, which may be those of the next tile.
      Regions later;
      for (std::size_t next = i + 1; stages_[i].multiplies; ++next) {
        const bool wraps = next >= stages_.size();
        if (wraps && end == rows_) break;
        const Stage& stage = stages_[wraps ? next - stages_.size() : next];
        stage.instruction->announce(frame, wraps ? end : first, wraps ? cuts[tile + 2] : end, later);
        if (stage.multiplies) break;
      }
      stages_[i].instruction->run_rows(frame, first, end, later);
    }
  }

  /// The stages' frame, in which rows [first, end) of each passing value fall on this thread's scratch memory.
  /// It lasts until the thread's next call.
  Frame frame_for(Frame outer, Address shared, std::int64_t first, std::int64_t end) const {
    const std::size_t size = ChainScope::first_buffer_slot + slots_.size();
    const std::int64_t frame_bytes = round_up(static_cast<std::int64_t>(size * sizeof(Address)), 64);
    const auto offset_of = [&](std::int64_t area) { return round_up(areas_[area] * (end - first) + 64 * area, 64); };
    thread_local Scratch scratch;
    const Address memory = address_of(scratch.reserve(frame_bytes + offset_of(std::ssize(areas_) - 1)));

    const std::span frame(pointer_to<Address>(memory), size);
    frame[zero_slot] = 0;
    frame[ChainScope::shared_slot] = shared;
    std::ranges::transform(slots_, frame.begin() + ChainScope::first_buffer_slot, [&](const Slot& slot) {
      return slot.area < 0 ? slot.place.in(outer)
                           : memory + frame_bytes + offset_of(slot.area) - first * slot.row_bytes;
    });
    return frame;
  }

  std::int64_t rows_;
  std::int64_t band_;
  std::int64_t bands_;
  bool keeps_weights_;
  /// Where each tile starts, and the last one ends. It is empty if the stages run one after the other.
  RowList cuts_;
  std::vector<RowInput> row_inputs_;
  std::int64_t shared_bytes_ = 0;
  std::vector<Stage> stages_;
  std::vector<ChainScope::Weight> weights_;
  std::vector<Slot> slots_;
  std::vector<std::int64_t> areas_ = {0};  ///< The bytes per row before each area, and after the last.
};

}  // namespace

std::unique_ptr<Instruction> chain_instruction(const Context& context, const codegen::Chain& chain,
                                               std::span<const Task> tasks) {
  return std::make_unique<ChainInstruction>(context, chain, tasks);
}

}  // namespace warmfuse::exec::cpu
