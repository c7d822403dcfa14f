#pragma once

#include <optional>
#include <span>
#include <vector>

#include "passes/batch/ways.h"

namespace warmfuse::passes::batch {

/// The roots of gradients that reach a node, one bit each. A root is a Backward marker or a tracked output.
///
/// Only nodes with one reach share a batch. Otherwise a backward pass would go through rows that it has nothing to do
/// with: their infinities would spoil its sums, and it would find gradients that eagerly do not exist.
using Reach = std::uint64_t;

/// What batching needs to know of a recorded node, in a third of its memory.
struct Item {
  Reach reach = 0;
  std::int64_t elements = 0;
  /// It shows the elements of `base` from `offset` on, and starts again after `period`. Only a Window has another base
  /// than itself.
  std::int64_t offset = 0;
  std::int64_t period = 0;
  ir::Id base = ir::no_id;
  /// The operand that all members of its batch must share, such as a layer's weight.
  ir::Id weight = ir::no_id;
  /// Equal for nodes that one batch could compute.
  int kind = 0;
  /// Equal for those of them that differ only as their way says.
  int close_kind = 0;
  int first_operand = 0;
  int operands = 0;
  /// Equal for the same op, whatever the shapes; and seldom for others.
  std::uint16_t act = 0;
  Way way = Way::Alone;
  Obstacle obstacle = Obstacle::None;
  bool is_live = false;
  /// Autograd knows it by its identity, or it exchanges values. Such nodes keep their order, and have no batch.
  bool is_fixed = false;
  /// Whether it comes from a Matmul or a Gather, as activations do and weights mostly do not.
  bool is_activation = false;
};

/// A recorded program as batching sees it. Equal views of weights have been merged, and long sums flattened.
struct Survey {
  std::vector<Item> items;
  std::vector<ir::Id> all_operands;
  std::vector<ir::Id> outputs;
  std::vector<ir::Update> updates;

  const Item& operator[](ir::Id id) const { return items[id]; }
  std::span<const ir::Id> operands(ir::Id id) const {
    return {all_operands.data() + items[id].first_operand, static_cast<std::size_t>(items[id].operands)};
  }
  /// Whether a node is a member of some batch, if only of its own.
  bool is_work(ir::Id id) const {
    return items[id].is_live && items[id].way != Way::Source && items[id].way != Way::Window;
  }
};

/// Empty if the program has more roots of gradients than a `Reach` has bits.
std::optional<Survey> survey(const ir::Program& program);

}  // namespace warmfuse::passes::batch
