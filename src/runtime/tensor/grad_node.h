#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "warmfuse/tensor.h"

namespace warmfuse::runtime {

class GradNode;

/// How a gradient is held: whole, or as a row set (ir/row_set.h). A leaf's node has one output for each form, in this
/// order. So the edge that a gradient is sent along says what it is.
enum class GradientForm : std::uint8_t { Dense, Rows };

/// A tensor's history: the node that takes its gradient, and as which of its outputs. Empty if it has none.
struct Edge {
  std::shared_ptr<GradNode> node;
  int index = 0;

  explicit operator bool() const { return node != nullptr; }
  bool is_leaf() const;
  Device device() const;
  GradientForm form() const { return is_leaf() ? static_cast<GradientForm>(index) : GradientForm::Dense; }
  /// Of a leaf: its edge for gradients of that form.
  Edge in_form(GradientForm form) const { return {node, static_cast<int>(form)}; }
};

/// One backward pass's own copy of a node. The cores, the lease and the "has run" state stay with the node.
struct Visit {
  /// One per output; undefined where none has arrived.
  Tensors grads;
  /// Whether a gradient already includes what the node's other outputs pass to that one.
  std::vector<bool> whole;
  /// One per edge in `next`.
  std::vector<bool> wanted;
  bool retain_graph = false;
  bool create_graph = false;
  /// Whether the node is to add its work to the open recording, and not run it.
  bool recorded = false;
};

/// A node of the autograd graph.
class GradNode : public std::enable_shared_from_this<GradNode> {
 public:
  struct Hook {
    int output;
    std::function<Tensor(const Tensor&)> call;
  };

  /// A tensor that collects the gradient of an output, for as long as that is its history.
  struct Retained {
    int output;
    std::weak_ptr<detail::TensorImpl> tensor;
  };

  GradNode(int outputs, std::vector<Edge> next);
  GradNode(const GradNode&) = delete;
  GradNode& operator=(const GradNode&) = delete;
  /// Frees a chain of any length without recursion.
  virtual ~GradNode();

  /// Returns one gradient per edge in `next`: undefined where it is not wanted or does not exist.
  virtual Tensors apply(const Visit& visit) = 0;
  /// Adds to `visit.grads[output]` what the node's later outputs pass to that one.
  virtual void complete(Visit& /*visit*/, int /*output*/) {}

  /// Where the tensor that an output stands for is, and so where its gradient belongs.
  virtual Device device(int output) const = 0;

  int outputs() const { return outputs_; }
  const std::vector<Edge>& next() const { return next_; }
  /// Larger than that of every node that it leads to.
  std::uint64_t sequence() const { return sequence_; }

  /// The tensor that collects the gradient, for a leaf's node.
  virtual const std::weak_ptr<detail::TensorImpl>* leaf() const { return nullptr; }

  std::vector<std::shared_ptr<Hook>> hooks;
  std::vector<Retained> retained;

 private:
  int outputs_;
  std::vector<Edge> next_;
  std::uint64_t sequence_;
};

inline Device Edge::device() const { return node->device(index); }
inline bool Edge::is_leaf() const { return node && node->leaf() != nullptr; }

/// The history of a value whose graph, which led to `sources`, a backward pass has already used up.
Edge spent_edge(std::vector<Edge> sources, Device device);
[[noreturn]] void fail_spent();

}  // namespace warmfuse::runtime
