#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/program.h"
#include "support/function_ref.h"

// What several passes ask of an op, a node or a program.
namespace warmfuse::ir {

/// A matmul, a grouped matmul or a convolution.
inline bool multiplies(Op op) { return op == Op::Matmul || op == Op::GroupedMatmul || has(op, Convolves); }

/// Whether a node of it stands by itself, and so may join a batch or a body. Exchanges, regions, scans and markers are
/// tied to other ranks or to other nodes.
inline bool is_self_contained(Op op) {
  return !is_collective(op) && !is_region(op) && !has(op, FurtherResult) && op != Op::Scan && op != Op::Replicate &&
         op != Op::Backward && op != Op::Gradient;
}

/// Of its value, when that is dense.
inline std::int64_t size_in_bytes(const Node& node) { return node.shape.numel() * size_of(node.dtype); }

bool contains(const Program& program, Op op);
/// What a run leaves: the outputs, and then the values of the updates.
std::vector<Id> result_nodes(const Program& program);
/// How often each node is an operand or a result.
PerNode<int> count_uses(const Program& program);
/// As `ancestors`, looking no further back than the nodes for which `stops` holds.
PerNode<bool> ancestors_back_to(const Program& program, std::span<const Id> roots, FunctionRef<bool(Id)> stops);

}  // namespace warmfuse::ir
