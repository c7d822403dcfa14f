#pragma once

#include <optional>
#include <string_view>

#include "ir/builder.h"
#include "runtime/tensor/tensor_impl.h"
#include "support/function_ref.h"

// A portioned tensor has its whole shape, but each rank of a group holds only some of its rows (ir/portions.h).
// Reading it gathers them, so all those ranks must. Writing it keeps this rank's rows, and exchanges nothing.
namespace warmfuse::runtime {

/// Over which group a tensor is divided, or 0; and its name in exchanges, which tells it from others of its shape.
struct Portioning {
  int group = 0;
  ir::Label label = 0;

  /// For a tensor that goes with this one, such as "the gradient".
  Portioning derived(std::string_view what) const;
};

/// What a storage has in place of its elements.
struct Portioned {
  /// An ordinary tensor, with any zeros that fill it up.
  Tensor rows;
  Portioning how;
};

/// Null for an ordinary tensor.
inline const Portioned* portioned(const Tensor& tensor) { return tensor.impl()->storage->portioned.get(); }
/// What holds this rank's elements: the rows of a portioned tensor, or else the tensor itself.
inline Tensor own_elements(const Tensor& tensor) {
  return portioned(tensor) != nullptr ? portioned(tensor)->rows : tensor;
}

/// The rows of a tensor that this rank has.
struct Portion {
  /// A view, which may be empty.
  Tensor rows;
  int group = 0;
  std::int64_t start = 0;
};
/// Empty for an ordinary tensor. Throws for a view of a portioned one.
std::optional<Portion> portion_of(const Tensor& tensor);

/// A new tensor of that shape, which shares the rows.
Tensor portioned_tensor(Portioned portioned, const Shape& shape);
/// `change(tensor)`; but of a portioned one only the rows are changed. `change` may return its argument.
Tensor change_elements(const Tensor& tensor, FunctionRef<Tensor(const Tensor&)> change);

// These run at once, on all ranks of the group. A tensor ends up pinned, and its views follow.

/// Comes before a group's first gather.
void prepare_gathers(int group);
/// Keeps only this rank's rows of an ordinary tensor.
void divide_rows(const Tensor& tensor, Portioning how);
/// Makes a portioned tensor an ordinary one.
void join_rows(const Tensor& tensor);

/// What `pin` does with a portioned tensor. Its listeners then hear of its rows too.
void pin_portion(const Tensor& tensor);

/// Frees this rank's elements, unless another tensor shows them. They are zeros until they are written or pinned.
void release_elements(const Tensor& tensor);
bool has_released_elements(const Tensor& tensor);

// These need an open recording.

/// This rank's rows of `whole`, with any zeros.
ir::Value rows_for_portion(ir::Value whole, int group);
/// The whole value, from the rows of all ranks.
ir::Value join_portions(ir::Value rows, const Shape& whole, Portioning how);

}  // namespace warmfuse::runtime
