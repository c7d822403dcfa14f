#pragma once

#include <atomic>
#include <memory>

#include "ir/program.h"
#include "runtime/array.h"
#include "runtime/grad_node.h"

namespace warmfuse::runtime {

struct GradientParts;
struct Recording;

/// A tensor's value within a recording.
struct Binding {
  ir::Id value = ir::no_id;
  /// The node of the history that `value` is a source for, if any.
  const GradNode* history = nullptr;
};

}  // namespace warmfuse::runtime

namespace warmfuse::detail {

/// What all handles to one tensor share.
///
/// A tensor is pending while a recording holds its newest value; `array` then has its old value, or no buffer if
/// it is new. A new tensor whose recording failed is left with neither.
struct TensorImpl {
  runtime::Array array;
  runtime::Edge edge;
  /// Its history whenever it is a leaf that requires a gradient. Freezing keeps it, with its hooks.
  runtime::Edge own_leaf;
  Tensor grad;
  /// Null unless its gradient may be elsewhere than in `grad`, or it is spread over ranks.
  std::shared_ptr<runtime::GradientParts> parts;

  runtime::Recording* recording = nullptr;
  runtime::Binding binding;

  bool is_view = false;
  bool pinned = false;
  /// It is in another library's memory, which must not be written.
  bool read_only = false;
  /// It stands for an argument while a `Capture::Once` body is recorded.
  bool stand_in = false;

  /// Changes when a capture that used this tensor may no longer mean it: a handle to it was pointed elsewhere,
  /// or it was given a hook or pinned.
  std::atomic<std::uint32_t> epoch = 0;

  bool is_pending() const { return recording != nullptr; }
  bool has_failed() const { return !is_pending() && !array.buffer; }
  /// Whether another library sees its elements, and so must see its in-place ops.
  bool shares_memory() const { return pinned && array.buffer->is_shared(); }
  void touch() { epoch.fetch_add(1, std::memory_order_relaxed); }
};

}  // namespace warmfuse::detail

namespace warmfuse::runtime {

using detail::TensorImpl;
using TensorPtr = std::shared_ptr<TensorImpl>;

inline Tensor make_tensor(Array array, Edge edge = {}) {
  auto impl = std::make_shared<TensorImpl>();
  impl->array = std::move(array);
  impl->edge = std::move(edge);
  return Tensor(std::move(impl));
}

/// Throws, naming `op`, if the tensor is undefined.
TensorImpl& impl_of(std::string_view op, const Tensor& tensor);

}  // namespace warmfuse::runtime
