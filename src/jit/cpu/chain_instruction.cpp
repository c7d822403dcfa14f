#include <algorithm>

#include "jit/cpu/instructions.h"
#include "jit/cpu/thread_pool.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// Each block of packed weights is fetched once per tile, so more rows hide that; fewer keep the tile nearer.
constexpr std::int64_t tile_bands = 4;

/// Each thread takes a tile of rows through all the stages. Weights are packed once, for all threads.
class ChainInstruction final : public Instruction {
 public:
  ChainInstruction(const Context& outer, const codegen::Chain& chain, std::span<const Task> tasks)
      : rows_(chain.rows), bands_(divide_up(rows_, band_rows)) {
    std::vector<ir::Id> buffers;
    Context context = outer;
    context.chain_slots = &buffers;
    for (const Task& task : tasks) {
      const codegen::Loop& loop = task.loop.value();
      stages_.push_back({.instruction = task.anchor == ir::no_id ? loop_instruction(context, loop)
                                                                 : matmul_instruction(context, task.anchor, loop),
                         .shared_offset = shared_bytes_});
      shared_bytes_ += stages_.back().instruction->shared_bytes();
    }
    for (const ir::Id buffer : buffers) {
      const ir::Node& node = outer.program[buffer];
      const bool passing = std::ranges::find(chain.passing, buffer) != chain.passing.end();
      slots_.push_back(
          {.place = outer.places[buffer], .row_bytes = passing ? node.shape.numel() / rows_ * size_of(node.dtype) : 0});
    }

    // Where the bands do not keep the threads evenly busy, each stage is better split by columns too.
    const std::int64_t threads = thread_count();
    if (8 * rows_ >= 7 * round_up(bands_, threads) * band_rows)
      tiles_ = std::min(bands_, round_up(divide_up(bands_, tile_bands), threads));
  }

  void run(Frame outer) const override {
    if (tiles_ == 0) {
      const Frame frame = frame_for(outer, 0, rows_);
      for (const Stage& stage : stages_) stage.instruction->run(frame);
      return;
    }
    thread_local Scratch scratch;
    const Address shared = address_of(scratch.reserve(shared_bytes_));
    const std::int64_t pieces = thread_count();
    parallel_for(pieces, [&](std::int64_t piece) {
      const Frame frame = frame_for(outer, 0, 0);
      for (const Stage& stage : stages_) stage.instruction->prepare(frame, shared + stage.shared_offset, piece, pieces);
    });
    parallel_for(tiles_, [&](std::int64_t tile) {
      const std::int64_t first = tile * bands_ / tiles_ * band_rows;
      const std::int64_t end = std::min(rows_, (tile + 1) * bands_ / tiles_ * band_rows);
      const Frame frame = frame_for(outer, first, end);
      for (const Stage& stage : stages_) stage.instruction->run_rows(frame, shared + stage.shared_offset, first, end);
    });
    const Frame frame = frame_for(outer, 0, 0);
    for (const Stage& stage : stages_) stage.instruction->finish(frame, shared + stage.shared_offset);
  }

 private:
  struct Stage {
    std::unique_ptr<RowInstruction> instruction;
    std::int64_t shared_offset;
  };
  struct Slot {
    Place place;
    std::int64_t row_bytes;  ///< 0 unless the value is passing.
  };

  /// The stages' frame, in which rows [first, end) of each passing value fall on this thread's scratch memory.
  /// It lasts until the thread's next call.
  Frame frame_for(Frame outer, std::int64_t first, std::int64_t end) const {
    const auto bytes_of = [&](const Slot& slot) { return round_up((end - first) * slot.row_bytes, 64); };
    const std::int64_t frame_bytes = round_up((1 + std::ssize(slots_)) * std::int64_t{sizeof(Address)}, 64);
    std::int64_t bytes = frame_bytes;
    for (const Slot& slot : slots_) bytes += bytes_of(slot);
    thread_local Scratch scratch;
    const Address memory = address_of(scratch.reserve(bytes));

    const std::span frame(pointer_to<Address>(memory), 1 + slots_.size());
    frame[zero_slot] = 0;
    Address next = memory + frame_bytes;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      frame[zero_slot + 1 + i] =
          slots_[i].row_bytes == 0 ? slots_[i].place.in(outer) : next - first * slots_[i].row_bytes;
      next += bytes_of(slots_[i]);
    }
    return frame;
  }

  std::int64_t rows_;
  std::int64_t bands_;
  std::int64_t tiles_ = 0;  ///< 0 if the stages run one after the other.
  std::int64_t shared_bytes_ = 0;
  std::vector<Stage> stages_;
  std::vector<Slot> slots_;
};

}  // namespace

std::unique_ptr<Instruction> chain_instruction(const Context& context, const codegen::Chain& chain,
                                               std::span<const Task> tasks) {
  return std::make_unique<ChainInstruction>(context, chain, tasks);
}

}  // namespace warmfuse::exec::cpu
