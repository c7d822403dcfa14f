#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "runtime/tensor/grad_node.h"
#include "warmfuse/tensor.h"

namespace warmfuse::runtime {

struct BackwardOptions {
  std::string_view op;  ///< For messages.
  bool retain_graph = false;
  bool create_graph = false;
  /// Targets that are leaves add their gradients to their `grad()`, and those are not returned.
  bool leaves_collect = false;
};

/// One backward pass from `outputs`, each with its seed. With `targets` it returns their gradients, undefined
/// where none arrives; with null it adds to the `grad()` of every leaf that it reaches.
Tensors run_backward(const Tensors& outputs, const Tensors& seeds, const Tensors* targets,
                     const BackwardOptions& options);

/// `Tensor::backward` from several `outputs` in one pass, each with a gradient that may be undefined. With `inputs` it
/// goes only as far as those, which need not be leaves, and changes no other leaf's `grad()`.
void backward_from(const Tensors& outputs, const Tensors& gradients, const Tensors* inputs, bool retain_graph,
                   bool create_graph);

struct Start {
  Edge edge;
  Tensor grad;
};
/// A pass from gradients that are known already, to the leaves. Not while recording.
void run_backward(std::span<const Start> starts, const BackwardOptions& options);

/// Adds work to the end of each outermost pass that goes on to the leaves, on any thread.
class BackwardListener {
 public:
  BackwardListener() = default;
  BackwardListener(const BackwardListener&) = delete;
  BackwardListener& operator=(const BackwardListener&) = delete;
  virtual ~BackwardListener() = default;

  /// Whether it takes part in a pass that is about to begin. It may refuse the pass, by throwing.
  virtual bool joins(const BackwardOptions& options) const = 0;
  /// Offers it a dense gradient that has been computed for a leaf, while the pass goes on. The leaf does not get one
  /// that it takes.
  virtual bool takes(const Tensor& leaf, const Tensor& grad) = 0;
  /// Records its work. `finished` has the leaves that the pass sent a gradient to, in that order.
  virtual void after_pass(std::span<const GradNode* const> finished) = 0;
};
/// The oldest is told first.
void add_listener(std::shared_ptr<BackwardListener> listener);
void remove_listener(const std::shared_ptr<BackwardListener>& listener);

}  // namespace warmfuse::runtime
