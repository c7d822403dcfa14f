#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/record/record.h"
#include "runtime/tensor/tensor_impl.h"

// What the recorder tells whoever is making more of a recording than one run.
namespace warmfuse::runtime {

/// Hears what a body depends on and does, beyond the ops that it records. The body must stay in one segment.
class CaptureListener {
 public:
  CaptureListener() = default;
  CaptureListener(const CaptureListener&) = delete;
  CaptureListener& operator=(const CaptureListener&) = delete;
  virtual ~CaptureListener() = default;

  virtual void note_made(const TensorPtr& tensor) = 0;
  virtual void note_read(const std::shared_ptr<Tracked::Cell>& cell) = 0;
  /// Of a stand-in's storage, or of one in shared memory, while `pending` storages are pending.
  virtual void note_storage_read(const Storage& storage, std::size_t pending) = 0;
  virtual void note_grad_read(const TensorPtr& owner) = 0;
  virtual void note_grad_write(const TensorPtr& owner, bool after_check) = 0;
  /// Before `requires_grad_` on a leaf from outside.
  virtual void note_toggle(const TensorPtr& leaf) = 0;
  /// The body's program then depends on which leaves its arguments are.
  virtual void note_differentiation() = 0;
  /// A handle is about to be pointed elsewhere, or is dying.
  virtual void note_assignment(Tensor& handle) = 0;
  virtual void forget(Tensor& handle) = 0;

  /// Whether the body's program is to be cut into jobs, and so never runs as a whole.
  virtual bool is_cut() const = 0;
  /// What to tell the user of a body that cannot be captured, for the given cause.
  virtual std::string refusal(std::string_view cause) const = 0;
};

/// Is asked before the recorder does what a transformed function may not. Each question goes on to the transforms
/// around it, and throws what any must refuse.
class TransformListener {
 public:
  TransformListener() = default;
  TransformListener(const TransformListener&) = delete;
  TransformListener& operator=(const TransformListener&) = delete;
  virtual ~TransformListener() = default;

  /// Before `target` takes `value`.
  virtual void check_write(std::string_view op, const TensorImpl& target, ir::Value value) = 0;
  /// Before `value` is used with gradients off.
  virtual void check_untracked_use(std::string_view op, ir::Value value) = 0;
  /// The elements of a pending tensor, computed aside so that the recording goes on.
  virtual Array peek(std::string_view op, const Tensor& tensor) = 0;

  virtual std::string_view name() const = 0;
  /// Larger than that of every transform around it or before it.
  virtual std::uint64_t number() const = 0;
  /// Whether the function made it.
  bool owns(const Storage& storage) const { return storage.transform >= number() && !storage.array.buffer; }
};

}  // namespace warmfuse::runtime
