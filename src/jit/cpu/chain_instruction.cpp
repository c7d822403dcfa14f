#include <algorithm>
#include <map>
#include <numeric>

#include "jit/cpu/chain_scope.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cpu/turn_memory.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// Each block of packed weights is fetched once per tile, so more rows hide that; fewer keep the tile nearer.
constexpr std::int64_t rows_per_tile = 96;

/// The rows of a chain's bands, which divide those of each of its matmuls.
std::int64_t band_of(const ir::Program& program, std::span<const Task> tasks, std::int64_t rows) {
  const auto band_for = [&](DType dtype) {
    const MatmulEngine engine = engine_for(dtype);
    return rows < 8 * engine.band_rows ? engine.fine_band_rows : engine.band_rows;
  };
  std::int64_t band = 0;
  for (const Task& task : tasks) {
    if (task.anchor != ir::no_id) band = std::gcd(band, band_for(program[program[task.anchor].inputs[0]].dtype));
  }
  return band != 0 ? band : band_for(DType::Float32);
}

/// Each thread takes a tile of rows through all the stages. Weights are packed once, for all threads.
class ChainInstruction final : public Instruction {
 public:
  ChainInstruction(const Context& outer, const codegen::Chain& chain, std::span<const Task> tasks)
      : rows_(chain.rows),
        band_(band_of(outer.program, tasks, rows_)),
        bands_(divide_up(rows_, band_)),
        keeps_weights_(chain.keeps_weights) {
    // Where the bands do not keep the threads evenly busy, each stage is better split by columns too.
    const std::int64_t threads = thread_count();
    if (8 * rows_ >= 7 * round_up(bands_, threads) * band_ || threads == 1)
      tiles_ = std::min(bands_, round_up(divide_up(rows_, rows_per_tile), threads));

    ChainScope scope(band_, tiles_ != 0 || chain.repeats_weights || keeps_weights_);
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
    if (tiles_ == 0) {
      const Frame frame = frame_for(outer, shared, 0, rows_);
      for (const Stage& stage : stages_) stage.instruction->run(frame);
      return;
    }
    parallel_for(tiles_, [&](std::int64_t tile) { run_tile(outer, shared, tile); });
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
      if (end <= first) continue;
      packer.pack(source.at(frame, 0).from(0, first), depth, end - first,
                  packer.panels_at(place.in(frame), depth).from(0, first).address);
    }
  }

  std::int64_t start_of(std::int64_t tile) const { return std::min(rows_, tile * bands_ / tiles_ * band_); }

  void run_tile(Frame outer, Address shared, std::int64_t tile) const {
    const std::int64_t first = start_of(tile);
    const std::int64_t end = start_of(tile + 1);
    const Frame frame = frame_for(outer, shared, first, end);
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      // A matmul fetches for the stages up to the next one, which may be those of the next tile.
      Regions later;
      for (std::size_t next = i + 1; stages_[i].multiplies; ++next) {
        const bool wraps = next >= stages_.size();
        if (wraps && end == rows_) break;
        const Stage& stage = stages_[wraps ? next - stages_.size() : next];
        stage.instruction->announce(frame, wraps ? end : first, wraps ? start_of(tile + 2) : end, later);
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
  std::int64_t tiles_ = 0;  ///< 0 if the stages run one after the other.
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
