// The methods of a tensor that make it a leaf, or that reach a leaf's gradient.

#include "runtime/gradient/gradient.h"
#include "runtime/gradient/leaf_node.h"
#include "runtime/record/alias.h"
#include "runtime/record/binding.h"
#include "support/error.h"

namespace warmfuse {

using namespace runtime;

namespace {

/// A sharded gradient is a new tensor each time that it is asked for, so new data must be passed on to its leaf.
class ShardedGradient final : public StorageListener {
 public:
  ShardedGradient(const Tensor& grad, const TensorPtr& leaf) : StorageListener(grad), leaf_(leaf) {}

  void before_read(std::string_view /*op*/, const TensorImpl& /*reader*/) const override {}
  void before_set_data(std::string_view /*op*/, const Tensor& grad, const Tensor& data) const override {
    const TensorPtr leaf = leaf_.lock();
    if (!leaf) return;
    const Tensor present = read_slot(portioned(grad) != nullptr ? leaf->parts->portion : leaf);
    if (present.defined() && present.impl()->storage == own_elements(grad).impl()->storage)
      Tensor(leaf).set_grad(data.detach());
  }
  void after_write() override {}
  int split() const override { return 0; }

 private:
  std::weak_ptr<TensorImpl> leaf_;
};

}  // namespace

const Tensor& Tensor::requires_grad_(bool wanted) const {
  const Recording& r = recording();
  if (r.watcher != nullptr && is_leaf() && impl_->segment != r.segment && !impl_->stand_in)
    r.watcher->note_toggle(impl_);
  if (requires_grad() == wanted) return *this;
  forbid_transform("it calls requires_grad_; use func's grad or vjp");
  if (!is_leaf()) fail("requires_grad_: only a leaf can be frozen; use detach()");
  if (!is_floating(dtype())) fail("requires_grad_: a tensor of {} cannot have a gradient", dtype());
  if (impl_->stand_in) forbid_replay("it calls requires_grad_ on an argument, and not on its detach()");
  update_history(*this);
  set_collects_gradient(impl_, wanted);
  return *this;
}

Tensor Tensor::grad() const {
  const TensorPtr owner = slot_owner("grad", *this);
  Tensor grad = owner->parts ? visible_gradient(Tensor(owner)) : read_slot(owner);
  if (grad.defined() && portioned(grad) != nullptr)
    grad.impl()->storage->listeners.push_back(std::make_shared<ShardedGradient>(grad, owner));
  return grad;
}

void Tensor::set_grad(const Tensor& grad) const {
  const TensorPtr owner = slot_owner("set_grad", *this);
  if (grad.defined()) forbid_transform("it sets a tensor's gradient");
  if (grad.defined()) check_gradient("set_grad", grad, dtype(), shape());
  if (grad.defined() && grad.device() != device())
    fail("set_grad: the tensor is on {} and the gradient on {}", device(), grad.device());
  if (grad.impl() == owner) fail("set_grad: a tensor cannot be its own gradient");
  // The slot itself is for what this rank alone has added up.
  const Portioned* const held = grad.defined() ? portioned(grad) : nullptr;
  const Tensor portion =
      held != nullptr && !grad.impl()->view && held->how.group == gradient_group(Tensor(owner)) ? held->rows : Tensor();
  write_slot(owner, held == nullptr ? grad : portion.defined() ? Tensor() : new_handle(grad));
  if (owner->parts) clear_parts(*owner->parts);
  if (portion.defined()) write_slot(owner->parts->portion, portion);
}

const Tensor& Tensor::detach_() const {
  if (is_leaf()) return requires_grad_(false);
  if (impl_->has_base() && impl_->base.use_count() > 1) fail("detach_: a view has its base's history; use detach()");
  if (impl_->stand_in) forbid_replay("it changes an argument in place (detach_)");
  with_recording([&] { set_history(recording(), impl_, ir::detach(value_of("detach_", *this))); });
  impl_->base = nullptr;
  impl_->retains_grad = false;
  return *this;
}

void Tensor::set_data(const Tensor& data) const {
  constexpr std::string_view op = "set_data";
  TensorImpl& impl = usable(op, *this);
  usable(op, data);
  if (impl.storage == data.impl()->storage && impl.view == data.impl()->view)
    return;  // As Python's `t.data += 1` ends.
  if (const Storage& old = *impl.storage; old.unwritable != nullptr && !old.pinned)
    fail("{}: cannot write to {}; clone() it", op, old.unwritable);
  Recording& r = recording();
  if (impl.segment != r.segment) forbid_replay("it replaces a tensor's data, and does not write there with copy_");
  if (r.transform != nullptr && !r.transform->owns(*impl.storage))
    forbid_transform("it replaces the data of a tensor from outside");
  const bool converts = data.dtype() != dtype() || data.shape() != shape() || data.device() != device();
  if (converts && (!is_leaf() || (requires_grad() && !is_floating(data.dtype())))) {
    fail("{}: this {}{} on {} requires a gradient, so it cannot become {}{} on {}", op, dtype(), shape(), device(),
         data.dtype(), data.shape(), data.device());
  }
  for (const auto& listener : impl.storage->listeners) {
    if (listener->belongs_to(impl)) listener->before_set_data(op, *this, data);
  }
  const Tensor source = data_to_adopt(data);
  if (converts && impl.segment != r.segment) end_segment("");  // A failure could not take the conversion back.
  update_history(*this);

  if (r.depth > 0) {
    binding_of(r, impl_) = {};
    if (impl.storage->array.buffer) r.moved.push_back({.tensor = impl_, .storage = impl.storage, .view = impl.view});
  }
  const bool stays_pinned = (impl.storage->pinned || impl.own_leaf) && r.watcher == nullptr;
  move_to(impl, source.impl()->storage, source.impl()->view);
  if (stays_pinned && !impl.storage->is_pending()) pin(*this);
  if (converts) convert_gradient(*this);
}

}  // namespace warmfuse
