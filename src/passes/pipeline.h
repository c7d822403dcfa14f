#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "ir/program.h"
#include "passes/batch/batch_examples.h"
#include "passes/roll/roll_loops.h"
#include "passes/work.h"
#include "warmfuse/precision.h"

namespace warmfuse::passes {

/// What decides the core of a program, besides the device: the optional passes that are switched off, one bit each,
/// and above those the precision of float32 matmuls.
using PassMask = std::uint32_t;
inline constexpr int max_optional_passes = 30;
inline constexpr PassMask all_optional_passes = (PassMask{1} << max_optional_passes) - 1;
constexpr PassMask mask_of(Float32MatmulPrecision precision) {
  return static_cast<PassMask>(precision) << max_optional_passes;
}
constexpr Float32MatmulPrecision precision_of(PassMask mask) {
  return static_cast<Float32MatmulPrecision>(mask >> max_optional_passes);
}

/// Throws for a name that is not an optional pass's, and lists those.
PassMask disabled_passes(std::span<const std::string> names);

/// Batches the examples of a recorded program, if that is on and worth it.
std::optional<BatchedProgram> batch_recording(const ir::Program& recorded, PassMask disabled);
/// Turns the long loops of a recorded program into scans, if that is on and worth it.
std::optional<RolledProgram> roll_recording(const ir::Program& recorded, PassMask disabled);
bool may_cut_pieces(PassMask disabled);
/// For a batched program, a derivative of one, or one that is to be cut, if it will not be differentiated again.
ir::Program finish_batched(ir::Program program);

/// What the passes need to know of a device.
struct Target {
  /// Whether threads walk the rows, so that those can pass through a chain. Otherwise each wave is a launch.
  bool walks_rows = true;
  /// Whether it can run each region of a program. Unset if it always can.
  std::function<bool(const ir::Program&)> fits_regions = {};
};

/// Finds the regions of a recorded program, and then replaces its markers with derivatives.
/// Its inputs and gradient sources keep their order.
ir::Program prepare(ir::Program program, PassMask disabled, const Target& target = {});

/// Runs the other passes that rewrite the program. Under WARMFUSE_VERIFY the verifier follows each.
ir::Program optimise(ir::Program program, PassMask disabled, const Target& target = {});

/// Optimises a prepared program, groups its nodes into tasks, and orders those. For the body of a scan,
/// `shared_inputs` has the positions of the inputs that all turns share, in order.
Work schedule(ir::Program program, const Target& target, PassMask disabled, std::span<const int> shared_inputs = {});

}  // namespace warmfuse::passes
