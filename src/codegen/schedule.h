#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ir/layout.h"
#include "ir/program.h"

namespace warmfuse::codegen {

/// How a reduction maps onto a kernel's rows.
struct ReductionForm {
  enum class Kind : std::uint8_t {
    Row,     ///< Each row gives one value, which the same kernel can go on to use.
    Column,  ///< Rows are folded into each other.
    Total,   ///< Everything is folded into one value.
  };
  Kind kind = Kind::Total;
  std::int64_t row = 0;   ///< The row length that it needs; 0 for any.
  std::int64_t span = 0;  ///< For Column: the elements that fold into one row.
};
ReductionForm reduction_form(const ir::Node& node, const Shape& operand);

/// A bias gradient that a matmul gives besides its product: one operand, summed along the inner dimension.
struct OperandSum {
  ir::Id result;  ///< Dense, in the product's dtype.
  /// 0 for A, with one sum per row of the product; 1 for B, with one per column. Its other dimension has stride 1.
  int operand;
};

/// What each node of a program reads and writes. Needs the copies of `insert_copies`.
class Placement {
 public:
  explicit Placement(const ir::Program& program);

  /// Where users of a value find it.
  const ir::Layout& layout(ir::Id id) const { return layouts_[id]; }
  /// The shape that a node's loop runs over.
  const Shape& domain(ir::Id id) const;
  /// The values that a node reads. A Copy looks through the permutes and reshapes before it and writes in their
  /// order instead, so that it can share the kernel that computes their operand.
  std::span<const ir::Id> operands(ir::Id id) const;
  /// The layout of an operand over the node's domain. The indexed axis of a Gather has stride 0.
  ir::Layout read_layout(ir::Id id, std::size_t operand) const;
  /// Where a node writes, over its domain; for a reduction, over its own shape. Likewise for a ScatterAdd's axis.
  const ir::Layout& write_layout(ir::Id id) const { return writes_[id]; }
  /// Whether a node fills a buffer of its own in the order of its domain.
  bool writes_plainly(ir::Id id) const;
  /// The further results that a region, a matmul or a scan writes.
  const std::vector<ir::Id>& results(ir::Id id) const { return results_[id]; }
  std::optional<OperandSum> operand_sum(ir::Id matmul) const;

 private:
  void place_parts(ir::Id id);
  void hoist_copy(ir::Id id);

  const ir::Program* program_;
  ir::PerNode<ir::Layout> layouts_;
  ir::PerNode<ir::Layout> writes_;
  ir::PerNode<ir::Id> copy_sources_;
  ir::PerNode<std::vector<ir::Id>> results_;
};

/// The nodes of one instruction. All loop over `numel` elements in row-major order, except the row nodes, which
/// have one element per `row`.
struct Group {
  std::vector<ir::Id> nodes;
  /// The node that makes this more than a loop: a Matmul, or the lone ScatterAdd, Cumsum, Argsort or Check.
  /// A Matmul's group also computes its `Placement::operand_sum`.
  ir::Id anchor = ir::no_id;
  std::int64_t numel = 0;
  /// The length of the innermost loop, where a reduction or a matmul fixes it; else 0.
  std::int64_t row = 0;
  /// The span of its column reductions, if it has any.
  std::int64_t span = 0;
  /// Ascending element counts at which some operand's stride changes. Each divides the next.
  std::vector<std::int64_t> cuts;
};

/// A program as groups, in the order in which they run.
struct Schedule {
  Placement placement;
  std::vector<Group> groups;
  /// Whether a node has one element per row of its group.
  ir::PerNode<bool> per_row;
  /// Whether a node's value is needed outside its group.
  ir::PerNode<bool> stored;
};

}  // namespace warmfuse::codegen
