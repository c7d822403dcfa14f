#pragma once

#include <unordered_map>
#include <vector>

#include "jit/cpu/tiles.h"

namespace warmfuse::exec::cpu {

/// What a chain's stages ask of it while they are made: the slots of their frame, and memory that all threads share.
class ChainScope {
 public:
  /// The frame has the zero slot, the shared memory, and then each buffer.
  static constexpr int shared_slot = zero_slot + 1;
  static constexpr int first_buffer_slot = shared_slot + 1;

  struct Buffer {
    ir::Id id;
    int first_stage;
    int last_stage;
  };
  /// A right operand, which is packed once for all the stages and threads that multiply by it.
  struct Weight {
    ir::Layout layout;
    Stack source;
    Packer packer;
    std::int64_t depth;
    std::int64_t columns;
    Place panels = {};
  };

  ChainScope(std::int64_t band, bool packs_weights) : band_(band), packs_weights_(packs_weights) {}

  /// Tiles are made of bands of this many rows, and each band has its own partial sums. It divides the band of
  /// each stage's engine.
  std::int64_t band() const { return band_; }
  bool packs_weights() const { return packs_weights_; }

  Place place_of(ir::Id buffer);
  /// Whether an earlier stage has just used the buffer.
  bool is_recent(ir::Id buffer) const;
  /// `bytes`, a multiple of 64, of the shared memory.
  Place share(std::int64_t bytes);
  /// Where the panels of a weight will be.
  Place pack(Weight weight);
  void end_stage();

  const std::vector<Buffer>& buffers() const { return buffers_; }
  const std::vector<Weight>& weights() const { return weights_; }
  std::int64_t shared_bytes() const { return shared_bytes_; }

 private:
  std::int64_t band_;
  bool packs_weights_;
  int stage_ = 0;
  std::vector<Buffer> buffers_;
  std::unordered_map<ir::Id, int> indices_;
  std::vector<int> in_stage_;  ///< The buffers of the stage that is being made.
  std::vector<Weight> weights_;
  std::int64_t shared_bytes_ = 0;
};

}  // namespace warmfuse::exec::cpu
