#pragma once

#include <cstdint>

#include "codegen/schedule.h"

namespace warmfuse::passes {

/// Whether a loop kernel computes this node.
bool is_loop_node(const ir::Node& node);

/// Whether this is a reduction along rows or over everything. A matmul's tile holds only part of a row, so it can
/// feed column reductions but not these.
bool needs_whole_rows(const ir::Program& program, const codegen::Placement& placement, ir::Id id);

/// How a node's operand lines up with the node that computes it.
struct Edge {
  enum class Kind : std::uint8_t {
    Memory,  ///< It does not: the value must go through memory.
    Same,    ///< Element for element.
    PerRow,  ///< Each element of the producer is repeated `row` times.
  };
  Kind kind = Kind::Memory;
  ir::Id producer = ir::no_id;
  std::int64_t row = 0;
};

Edge edge_of(const ir::Program& program, const codegen::Placement& placement, ir::Id id, std::size_t operand);

}  // namespace warmfuse::passes
