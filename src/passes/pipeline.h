#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "codegen/chain.h"
#include "codegen/schedule.h"
#include "ir/program.h"

namespace warmfuse::passes {

/// The optional passes that are switched off, one bit each.
using PassMask = std::uint32_t;
inline constexpr PassMask all_optional_passes = ~PassMask{0};

/// Throws for a name that is not an optional pass's, and lists those.
PassMask disabled_passes(std::span<const std::string> names);

/// Finds the regions of a recorded program, and then replaces its markers with derivatives.
/// Its inputs and gradient sources keep their order.
ir::Program prepare(ir::Program program, PassMask disabled);

/// Runs the other passes that rewrite the program. Under WARMFUSE_VERIFY the verifier follows each.
ir::Program optimise(ir::Program program, PassMask disabled);

/// Groups an optimised program, which must outlive the result, into instructions.
codegen::Schedule schedule(const ir::Program& optimised, PassMask disabled);

/// For a back end that can run chains. It reorders the groups, which stay right to run one by one.
std::vector<codegen::Chain> chains(const ir::Program& optimised, codegen::Schedule& schedule, PassMask disabled);

}  // namespace warmfuse::passes
