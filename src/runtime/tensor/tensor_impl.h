#pragma once

#include <atomic>
#include <memory>

#include "runtime/tensor/grad_node.h"
#include "runtime/tensor/storage.h"

namespace warmfuse::runtime {

struct GradientParts;

/// What ops read of a tensor within a segment. It holds while the storage and the history are the same.
struct Binding {
  ir::Id value = ir::no_id;
  /// The storage's writes so far; or, below 0, which copy of another library's memory it is.
  std::int64_t version = 0;
  /// The node of the history that `value` is a source for, if any.
  const GradNode* history = nullptr;
};

}  // namespace warmfuse::runtime

namespace warmfuse::detail {

/// What all handles to one tensor share: which elements of a storage it shows, and its history.
struct TensorImpl {
  runtime::StoragePtr storage;
  runtime::View view;

  runtime::Edge edge;
  /// Its history whenever it is a leaf that requires a gradient. Freezing keeps it, with its hooks.
  runtime::Edge own_leaf;
  Tensor grad;
  /// Null unless its gradient may be elsewhere than in `grad`.
  std::shared_ptr<runtime::GradientParts> parts;

  /// For a view that gradients pass: the tensor whose history its own follows from, and whose steps start its own.
  std::shared_ptr<TensorImpl> base;
  /// How often its history was replaced, and how often its storage.
  std::uint32_t histories = 0;
  std::uint32_t moves = 0;
  /// The same of the base, as this view knows them.
  std::uint32_t base_histories = 0;
  std::uint32_t base_moves = 0;

  /// The segment in which it was made, and its binding there. Other segments keep theirs, as threads share tensors.
  std::uint64_t segment = 0;
  runtime::Binding binding;
  /// Set while a recording holds its newest history: the tracked node `carrier`, or none.
  runtime::Recording* recording = nullptr;
  ir::Id carrier = ir::no_id;

  /// It stands for an argument while a `Capture::Once` body is recorded.
  bool stand_in = false;
  /// It is no leaf, and collects its gradient all the same.
  bool retains_grad = false;

  /// Changes when a capture that used this tensor may no longer mean it: a handle to it was pointed elsewhere,
  /// or it was given a hook, pinned or moved.
  std::atomic<std::uint32_t> epoch = 0;

  const Shape& shape() const { return storage->shape_of(view); }
  DType dtype() const { return storage->array.dtype; }
  Device device() const { return storage->array.device; }

  bool has_pending_history() const { return carrier != ir::no_id; }
  bool has_own_history() const { return edge || has_pending_history(); }
  bool has_base() const { return base && base_moves == base->moves; }
  /// Whether its history has yet to follow a change of its base's.
  bool is_outdated() const {
    return has_base() && base_histories != base->histories && (has_own_history() || base->has_own_history());
  }
  bool requires_grad() const { return (is_outdated() ? *base : *this).has_own_history(); }
  void touch() { epoch.fetch_add(1, std::memory_order_relaxed); }
};

}  // namespace warmfuse::detail

namespace warmfuse::runtime {

using detail::TensorImpl;
using TensorPtr = std::shared_ptr<TensorImpl>;

template <class Impl = TensorImpl>
std::shared_ptr<Impl> make_impl(StoragePtr storage, View view = {}) {
  auto impl = std::make_shared_for_overwrite<Impl>();  // Its members set themselves; zeroing all first is slow.
  impl->storage = std::move(storage);
  impl->view = std::move(view);
  return impl;
}

/// A tensor with a storage of its own.
inline TensorPtr make_impl() { return make_impl(std::make_shared_for_overwrite<Storage>()); }

inline Tensor make_tensor(Array array, Edge edge = {}) {
  TensorPtr impl = make_impl();
  impl->storage->array = std::move(array);
  impl->edge = std::move(edge);
  return Tensor(std::move(impl));
}

/// Points `handle` at `tensor`. An assignment would outdate every capture that uses the tensor that it named.
inline void repoint(Tensor& handle, const Tensor& tensor) {
  std::destroy_at(&handle);
  std::construct_at(&handle, tensor);
}

/// The tensor whose history a write to `tensor` replaces.
inline const TensorPtr& base_or_itself(const TensorPtr& tensor) { return tensor->has_base() ? tensor->base : tensor; }
const TensorPtr& base_or_itself(TensorPtr&& tensor) = delete;

/// Makes `view` follow the history of `base` from now on. Its own is taken to be up to date.
inline void set_base(TensorImpl& view, const TensorPtr& base) {
  view.base_histories = base->histories;
  view.base_moves = base->moves;
  view.base = base;
}

/// The same for a view that has yet to take its history from there.
inline void follow(TensorImpl& view, const TensorPtr& base) {
  set_base(view, base);
  --view.base_histories;
}

/// Throws, naming `op`, if the tensor is undefined.
TensorImpl& impl_of(std::string_view op, const Tensor& tensor);

}  // namespace warmfuse::runtime
