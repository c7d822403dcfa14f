#include "binding.h"
#include "layer_binding.h"
#include "warmfuse/nn/definitions.h"

namespace warmfuse::python {

void bind_layers(nb::module_& layers) {
  namespace defined = nn::definitions;
  LayerBinding<defined::Linear>::bind(layers, "Linear");
  LayerBinding<defined::Bilinear>::bind(layers, "Bilinear");
  LayerBinding<defined::PReLU>::bind(layers, "PReLU");
  LayerBinding<defined::Embedding>::bind(layers, "Embedding");
  LayerBinding<defined::LayerNorm>::bind(layers, "LayerNorm");
  LayerBinding<defined::RMSNorm>::bind(layers, "RMSNorm");
  LayerBinding<defined::Dropout>::bind(layers, "Dropout");
  LayerBinding<defined::GELU>::bind(layers, "GELU");
  LayerBinding<defined::Activation<relu>>::bind(layers, "ReLU");
  LayerBinding<defined::Activation<sigmoid>>::bind(layers, "Sigmoid");
  LayerBinding<defined::Activation<silu>>::bind(layers, "SiLU");
  LayerBinding<defined::Activation<tanh>>::bind(layers, "Tanh");
  LayerBinding<defined::CrossEntropyLoss>::bind(layers, "CrossEntropyLoss");
  LayerBinding<defined::MSELoss>::bind(layers, "MSELoss");
}

}  // namespace warmfuse::python
