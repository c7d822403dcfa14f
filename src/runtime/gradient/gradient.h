#pragma once

#include <cstdint>
#include <vector>

#include "ir/builder.h"
#include "runtime/record/portion.h"
#include "runtime/tensor/tensor_impl.h"

// Where a leaf's gradient is: in its `grad()` slot, in a flat buffer, in a row set (ir/row_set.h), or in portions.
namespace warmfuse::runtime {

/// What of a leaf a living DataParallel divides among its ranks.
enum class Divided : std::uint8_t { Nothing, Update, UpdateAndGradient };

struct GradientParts {
  // Tensors that exist for their own `grad()` slots. So captures guard and replay this state as they do any gradient,
  // and a failed run leaves it as it leaves any gradient. Each is null until needed.

  /// Filled while the gradient is this leaf's share of `flat`.
  TensorPtr in_flat;
  /// Filled while only its flag in `flat` knows whether any rank had a gradient. If none had, it is zeros.
  TensorPtr unsure;
  TensorPtr rows;
  /// Filled with the first entries of `rows` while those are the ones that all ranks have from an exchange.
  TensorPtr exchanged_rows;
  /// Filled with this rank's rows of what the ranks have averaged. The leaf's own slot has what has come since.
  TensorPtr portion;

  Divided divided = Divided::Nothing;
  /// How it does so. This also describes a `portion` that outlives it.
  Portioning portioning;

  TensorPtr flat;
  std::int64_t offset = 0;  ///< In elements, as is `flag`.
  std::int64_t flag = 0;
};

GradientParts& parts_of(const Tensor& leaf);
/// Gives `holder` a tensor, unless it has one.
void make_holder(const Tensor& leaf, TensorPtr& holder);
/// Lets a leaf that has required a gradient collect row sets.
void accept_rows(const Tensor& table);
bool accepts_rows(const Tensor& leaf);
/// After a leaf's dtype, shape or device has changed.
void convert_gradient(const Tensor& leaf);

/// The tensor whose `grad()` slot a handle means.
TensorPtr slot_owner(std::string_view op, const Tensor& tensor);
const Tensor& read_slot(const TensorPtr& owner);
void write_slot(const TensorPtr& owner, const Tensor& value);
/// Whether somebody may have a handle to the gradient in the slot, or a view of it, and so would miss it there.
bool may_be_kept(const TensorPtr& owner);
/// After an exchange: writes the leaf's share of its flat buffer to such a gradient, which stays in the slot.
void refill_from_flat(const Tensor& leaf, const Tensor& kept);
/// Empties every place but the leaf's own slot.
void clear_parts(const GradientParts& parts);

/// A gradient, as far as it is known without reading a value. At most one of the first two is defined.
struct HeldGradient {
  Tensor dense;
  Tensor rows;
  /// If defined, a 0-d bool that says whether there is one at all.
  Tensor used;
  /// Of a sharded gradient. Any `dense` comes on top.
  Tensor portion = {};

  bool defined() const { return dense.defined() || rows.defined() || portion.defined(); }
};
HeldGradient held_gradient(const Tensor& leaf);
/// The same after moving it out of any flat buffer, so that writing to `dense` changes it.
HeldGradient own_gradient(const Tensor& leaf);
/// How the ranks divide a leaf's next update, and with it its optimizer's state.
Portioning update_portioning(const Tensor& leaf);
/// The group over which a leaf's gradient is sharded, or 0.
int gradient_group(const Tensor& leaf);
/// This rank's rows of a gradient that is no row set.
Tensor gradient_portion(const HeldGradient& held, int group);
/// All of one that is no row set. If it has only a portion, the result is a portioned tensor that shares that.
Tensor whole_gradient(const HeldGradient& held, const Tensor& leaf);
/// Before a row set is written in another order.
void forget_exchanged_rows(const Tensor& leaf);
/// What `grad()` gives for a leaf that has parts.
Tensor visible_gradient(const Tensor& leaf);

/// Throws, naming `what`, unless `grad` has this dtype and shape.
void check_gradient(std::string_view what, const Tensor& grad, DType dtype, const Shape& shape);

/// The sum of two gradients of one form.
Tensor add_gradients(GradientForm form, const Tensor& first, const Tensor& second);
/// The dense gradient of `table`, plus `dense` if that is defined.
Tensor densify(const Tensor& rows, const Tensor& table, const Tensor& dense = {});
/// In an open recording: `rows` of the leaf `table`, whose gradient reaches it as a row set with these `ids`.
ir::Value table_rows(ir::Value rows, ir::Value ids, const Tensor& table);

}  // namespace warmfuse::runtime
