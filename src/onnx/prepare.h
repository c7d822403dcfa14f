#pragma once

#include <cstdint>
#include <vector>

#include "onnx/graph.h"
#include "warmfuse/onnx.h"

// What is worked out once, between reading a model and running it.
namespace warmfuse::onnx {

enum class Role : std::uint8_t { Constant, Parameter, Buffer };

/// One for each of the stored tensors. ONNX does not say what was trained, so this goes by the exporter's notes, by
/// how a tensor is used, and by what it holds. It also sets each batch norm's `buffers`.
std::vector<Role> assign_roles(Contents& contents, const LoadOptions& options);

/// Makes one node of each softmax or log-softmax that is written out in several. Those would keep attention or a
/// vocabulary head from fusing. The nodes that it bypasses stay, for whatever else reads them.
void join_softmaxes(Graph& graph, const Values& constants);

/// Drops the nodes that nothing needs, and sets the others' `last_reads`. A tensor that still had a handle when the
/// recording runs would be written to memory.
void plan_lifetimes(Graph& graph);

}  // namespace warmfuse::onnx
