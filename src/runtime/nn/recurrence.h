#pragma once

#include <span>
#include <string_view>
#include <utility>

#include "warmfuse/nn/recurrent.h"

// The arithmetic of the recurrent layers, which the torch.compile back end shares. A state is a list of the hidden
// state and, for an LSTM, the cell state. Those that are absent or undefined are zeros.
namespace warmfuse::nn {

/// Cells, for each layer and within that for each direction.
struct Recurrence {
  definitions::CellKind kind;
  std::span<const definitions::CellWeights> cells;
  bool bidirectional = false;
  bool batch_first = false;
  double dropout = 0;
};

std::string_view cell_name(definitions::CellKind kind);

/// The next state.
Tensors step_cell(definitions::CellKind kind, const definitions::CellWeights& cell, const Tensor& x,
                  const Tensors& state);

/// The outputs and the last state. Where a `mask` of [T, N] is false, the state stays as it is.
std::pair<Tensor, Tensors> run_layers(const Recurrence& layers, const Tensor& x, const Tensors& state,
                                      const Tensor& mask = {});

}  // namespace warmfuse::nn
