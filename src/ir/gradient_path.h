#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/program.h"

namespace warmfuse::ir {

/// The tracked nodes that a gradient reaches from some roots. It costs what they number, however long the program is,
/// as one recording may hold thousands of backward passes.
class GradientPath {
 public:
  /// Goes no further back than the node `first`.
  GradientPath(const Program& program, std::span<const Id> roots, Id first = 0);

  /// Keeps the nodes from which the gradient flows on to one of `wanted`.
  void narrow_to(const Program& program, std::span<const Id> wanted);
  /// The nodes whose saved values a pass to `wanted` frees, unless it retains the graph.
  std::vector<Id> used_up(const Program& program, std::span<const Id> wanted) const;

  /// In the program's order.
  const std::vector<Id>& nodes() const { return nodes_; }
  /// Where a node stands in `nodes`.
  std::optional<std::size_t> find(Id id) const { return find(id, 0, nodes_.size()); }
  /// The same, quickly, for an operand of the node that stands at `reader`.
  std::optional<std::size_t> find_operand(Id operand, std::size_t reader) const;
  bool contains(Id id) const { return find(id).has_value(); }

 private:
  struct Flow {
    bool is_wanted = false;
    /// One of its operands is wanted, or passes the gradient on in turn.
    bool passes_on = false;
    /// It needs a saved value for that.
    bool uses_saved = false;
  };

  std::optional<std::size_t> find(Id id, std::size_t from, std::size_t to) const;
  std::vector<Flow> flows(const Program& program, std::span<const Id> wanted) const;

  std::vector<Id> nodes_;
};

/// The tracked nodes that are `marked`, and those whose gradient would have to pass one.
PerNode<bool> behind(const Program& program, PerNode<bool> marked);
PerNode<bool> behind(const Program& program, std::span<const Id> marked);

}  // namespace warmfuse::ir
