#pragma once

#include <cstdint>
#include <vector>

#include "onnx/graph.h"
#include "warmfuse/onnx.h"

// What is worked out once, between reading a model and running it.
namespace warmfuse::onnx {

enum class Role : std::uint8_t { Constant, Parameter, Buffer };

/// One for each of the stored tensors. ONNX does not say what was trained, so this goes by the exporter's notes, by
/// how a tensor is used, and by what it holds.
std::vector<Role> roles_of(const Contents& contents, const LoadOptions& options);

/// Joins the nodes in which PyTorch writes attention's softmax, which would otherwise keep attention from fusing.
void join_guarded_softmaxes(Graph& graph, const Values& constants);

/// Sets each node's `last_reads`. A tensor that still had a handle when the recording runs would be written to memory.
void note_last_reads(Graph& graph);

}  // namespace warmfuse::onnx
