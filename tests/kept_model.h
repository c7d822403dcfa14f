#pragma once

#include <array>
#include <string>

#include "warmfuse/warmfuse.h"

namespace warmfuse {

/// The model of tests/checkpoints: each kind of layer that has state, and a buffer of each dtype.
struct KeptModel : nn::ModuleOf<KeptModel> {
  KeptModel() {
    layers.emplace_back<nn::Embedding>(3, 4);
    layers.emplace_back<nn::LayerNorm>(4);
    layers.emplace_back<nn::Linear>(4, 3);
    register_module("layers", layers);
    for (std::size_t i = 0; i < dtypes.size(); ++i) {
      buffers[i] = zeros({2}, dtypes[i]);
      register_buffer(std::string(name_of(dtypes[i])), buffers[i]);
    }
  }
  Tensor forward() const { return cross_entropy(layers(tensor({0, 1, 2})), tensor<std::int64_t>({2, 0, 1})); }

  static constexpr std::array dtypes = {DType::Bool,    DType::UInt8,    DType::Int32,   DType::Int64,
                                        DType::Float16, DType::BFloat16, DType::Float32, DType::Float64};
  nn::Sequential layers;
  std::array<Tensor, dtypes.size()> buffers;
};

}  // namespace warmfuse
