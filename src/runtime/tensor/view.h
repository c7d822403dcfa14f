#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ir/builder.h"

// A view is a chain of steps from all the elements of a storage to some of them.
namespace warmfuse::runtime {

/// Where elements lie, counted in elements from the first one of their storage.
struct Placement {
  Shape strides;
  std::int64_t offset = 0;

  bool operator==(const Placement&) const = default;
};

/// A Reshape, a Permute, a Broadcast that may add leading dimensions, or a Slice. One of step 0 drops its axis.
struct ViewOp {
  ir::Op op;
  Shape shape;
  ir::Attributes attrs = {};

  bool changes(const Shape& from) const;
  /// One op that does this and then `next`, if there is one.
  std::optional<ViewOp> then(const ViewOp& next) const;
  ir::Value operator()(ir::Value x) const;
  /// Empty for a reshape that strides cannot express.
  std::optional<Placement> operator()(const Shape& from, Placement placement) const;
};

struct ViewStep;
/// The last step of a chain; null for all the elements as they are.
using View = std::shared_ptr<const ViewStep>;

struct ViewStep : ViewOp {
  ViewStep(const ViewOp& view_op, View earlier, const std::optional<Placement>& result, std::uint64_t made_in);
  ViewStep(const ViewStep&) = delete;
  ViewStep& operator=(const ViewStep&) = delete;
  /// Frees a chain of any length without recursion.
  ~ViewStep();

  mutable View before;
  /// In the storage's nominal layout.
  std::optional<Placement> placement;
  /// The segment in which it was made, or 0.
  std::uint64_t segment;
  /// The steps so far.
  int length;

  /// Within that segment: its result, as of so many writes to the storage.
  mutable ir::Id value = ir::no_id;
  mutable std::uint32_t writes = 0;
};

inline int length_of(const View& view) { return view ? view->length : 0; }

using Steps = std::vector<const ViewStep*>;
/// In order, without the first `skipped`.
Steps steps_of(const View& view, int skipped = 0);

/// Whether it shows some element more than once.
bool repeats_elements(const View& view);

/// `whole`, with `part` in place of what `steps` show of it. They repeat no element.
ir::Value put_through(ir::Value whole, const Steps& steps, ir::Value part);

}  // namespace warmfuse::runtime
