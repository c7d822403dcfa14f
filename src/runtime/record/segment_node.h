#pragma once

#include <vector>

#include "runtime/tensor/grad_node.h"

namespace warmfuse::runtime {

/// The edges to which a gradient along `edge` goes on. From an output of a segment, those are only the sources and the
/// other outputs that it was computed from.
std::vector<Edge> edges_after(const Edge& edge);

}  // namespace warmfuse::runtime
