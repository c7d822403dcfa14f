#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/tensor/array.h"
#include "runtime/tensor/view.h"
#include "warmfuse/tensor.h"

namespace warmfuse::runtime {

struct Portioned;
struct Recording;

/// Hears what happens to a tensor's storage, through whichever view. It goes with that tensor to another storage.
class StorageListener {
 public:
  explicit StorageListener(const Tensor& tensor) : tensor_(tensor.impl().get()), alive_(tensor.impl()) {}
  StorageListener(const StorageListener&) = delete;
  StorageListener& operator=(const StorageListener&) = delete;
  virtual ~StorageListener() = default;

  bool belongs_to(const detail::TensorImpl& tensor) const { return tensor_ == &tensor && !alive_.expired(); }

  /// These two may refuse, by throwing. The second is told only of its own tensor.
  virtual void before_read(std::string_view op, const detail::TensorImpl& reader) const = 0;
  virtual void before_set_data(std::string_view op, const Tensor& tensor, const Tensor& data) const = 0;
  /// Only in a job of several ranks.
  virtual void after_write() = 0;
  /// What a program is to take as the `Array::split` of the storage, or 0.
  virtual int split() const = 0;

 private:
  const detail::TensorImpl* tensor_;
  std::weak_ptr<detail::TensorImpl> alive_;
};

/// The elements that a tensor shares with its views.
///
/// It is pending while a recording holds its newest value; `array` then has its old value, or no buffer if it is
/// new. A new one whose recording failed is left with neither.
struct Storage {
  Array array;
  /// The strides of its nominal layout, which is the one that PyTorch would have; null if that is dense. It decides
  /// when `reshape` and `contiguous` copy, so that the layout which the compiler chose does not.
  std::shared_ptr<const Shape> nominal_strides = {};
  /// For an entry of a `state_dict()`: the tensor that its writes go on to.
  std::weak_ptr<detail::TensorImpl> original = {};
  std::vector<std::shared_ptr<StorageListener>> listeners = {};
  /// Set if this rank has only some rows (record/portion.h). `array` then gives only the type, and is never pending.
  std::shared_ptr<const Portioned> portioned = {};
  /// What it is, if that forbids writes.
  const char* unwritable = nullptr;

  Recording* recording = nullptr;
  /// While it is pending: all of it, or `no_id` for its old value. The recording may have patches to add.
  ir::Id value = ir::no_id;
  /// Counts the writes that were recorded.
  std::uint32_t writes = 0;
  bool is_patched = false;

  /// The number of the innermost transform that it was made in, or 0; and whether it had examples of a `vmap` that is
  /// over.
  std::uint64_t transform = 0;
  bool was_mapped = false;
  /// The number of the call that made it, if that ran op by op.
  std::uint64_t stepwise_call = 0;

  bool pinned = false;
  /// Whether a snapshot may have its buffer, which another thread may then be reading.
  bool has_snapshot = false;
  /// It stands for an argument's while a `Capture::Once` body is recorded.
  bool stand_in = false;

  bool is_pending() const { return recording != nullptr; }
  bool has_failed() const { return !is_pending() && !array.buffer; }
  /// Whether another library sees its elements, and so must see its in-place ops.
  bool shares_memory() const { return pinned && array.buffer->is_shared(); }

  const Shape& shape_of(const View& view) const { return view ? view->shape : array.shape; }
  /// In the nominal layout.
  std::optional<Placement> placement_of(const View& view) const;
  void set_nominal_strides(const Shape& strides);
  /// The part of `array` that a view shows, unless strides cannot express it.
  std::optional<Array> window(const View& view) const { return window(view.get()); }
  std::optional<Array> window(const ViewStep* last) const;

  /// `view` and one more step, which is made in `segment`.
  View extended(const View& view, const ViewOp& op, std::uint64_t segment = 0) const;
  /// `view` and the steps of a view of a storage in its shape.
  View joined(View view, const View& further) const;

  /// Before it is overwritten, parts it from whoever else holds its buffer. If its address matters, they get the copy.
  void unshare();
};
using StoragePtr = std::shared_ptr<Storage>;

}  // namespace warmfuse::runtime
