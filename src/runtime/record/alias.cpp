#include "runtime/record/alias.h"

#include <algorithm>
#include <iterator>

#include "ir/layout.h"
#include "runtime/record/binding.h"
#include "runtime/record/listed.h"
#include "runtime/record/portion.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse {

using namespace runtime;

namespace {

/// A tensor without a history in the storage of `x`.
TensorPtr alias_of(const TensorPtr& x, View view) {
  Recording& r = recording();
  TensorPtr alias = make_listed_impl(r, x->storage, std::move(view));
  if (r.depth > 0) {
    binding_of(r, x);
    adopt(r, alias);
  }
  return alias;
}

/// Like steps merge, so that a loop such as `x = x[1:]` keeps one. The first `kept` stay, and so do those from before
/// the segment, which it reads as one input.
View after_step(const TensorImpl& x, const ViewOp& step, int kept) {
  if (!step.changes(x.shape())) return x.view;
  const Recording& r = recording();
  const std::uint64_t segment = r.depth > 0 ? r.segment : 0;
  const bool may_merge = length_of(x.view) > kept && (segment == 0 || x.view->segment == segment);
  const std::optional<ViewOp> both = may_merge ? x.view->then(step) : std::nullopt;
  if (!both) return x.storage->extended(x.view, step, segment);
  const View& before = x.view->before;
  return both->changes(x.storage->shape_of(before)) ? x.storage->extended(before, *both, segment) : before;
}

Tensor following_view(const TensorPtr& x, const ViewOp& step) {
  const TensorPtr& base = base_or_itself(x);
  TensorPtr view = alias_of(x, after_step(*x, step, length_of(base->view)));
  set_base(*view, base);
  return Tensor(std::move(view));
}

}  // namespace

Tensor runtime::view_of(std::string_view op, const Tensor& x, const ViewOp& step) {
  if (!usable(op, x).requires_grad()) return following_view(x.impl(), step);
  if (!is_grad_enabled()) {
    if (Recording& r = recording(); r.transform != nullptr)
      r.transform->check_untracked_use(op, bound_value(r, x.impl()));
    return Tensor(alias_of(x.impl(), after_step(*x.impl(), step, 0)));
  }
  return record([&] {
    Recording& r = recording();
    readable(op, x);
    const ir::Value value = own_node(r, step(bound_value(r, x.impl())));
    Tensor view = following_view(x.impl(), step);
    set_history(r, view.impl(), value);
    return view;
  });
}

bool runtime::reshapes_in_place(const Tensor& x, const Shape& shape) {
  const TensorImpl& impl = *x.impl();
  if (!impl.view && !impl.storage->nominal_strides) return true;
  const std::optional<Placement> placement = impl.storage->placement_of(impl.view);
  return shape == impl.shape() || (placement && ir::restride(impl.shape(), placement->strides, shape));
}

bool runtime::is_same_view(const Tensor& a, const Tensor& b) {
  const View& first = a.impl()->view;
  const View& second = b.impl()->view;
  return first && second && base_or_itself(a.impl()) == base_or_itself(b.impl()) && first->shape == second->shape &&
         first->placement && first->placement == second->placement;
}

Tensor runtime::as_contiguous(Tensor fresh) {
  fresh.impl()->storage->nominal_strides = nullptr;
  return fresh;
}

Tensor runtime::whole_of(const Tensor& x) { return Tensor(alias_of(x.impl(), nullptr)); }

Tensor runtime::view_like(const Tensor& x, const Tensor& copy) {
  Storage& storage = *copy.impl()->storage;
  storage.nominal_strides = x.impl()->storage->nominal_strides;
  return Tensor(alias_of(copy.impl(), storage.joined(nullptr, x.impl()->view)));
}

void runtime::move_to(TensorImpl& tensor, StoragePtr storage, View view) {
  if (storage != tensor.storage) {
    const auto is_own = [&](const auto& listener) { return listener->belongs_to(tensor); };
    std::ranges::copy_if(tensor.storage->listeners, std::back_inserter(storage->listeners), is_own);
    std::erase_if(tensor.storage->listeners, is_own);
  }
  tensor.storage = std::move(storage);
  tensor.view = std::move(view);
  tensor.base = nullptr;
  ++tensor.moves;
  tensor.touch();
}

Tensor runtime::snapshot_of(const Tensor& x) {
  if (portioned(x) != nullptr && !x.impl()->view)
    return change_elements(x, [](const Tensor& rows) { return snapshot_of(rows); });
  const GradMode off(false);
  Tensor snapshot = new_handle(x);
  snapshot.impl()->storage->original = x.impl();
  std::atomic_ref(x.impl()->storage->has_snapshot).store(true, std::memory_order_relaxed);
  return snapshot;
}

Tensor runtime::data_to_adopt(const Tensor& x) {
  const GradMode off(false);
  Tensor data = x.detach();
  if (is_writable(*x.impl()) && own_elements(x).impl()->storage->original.expired()) return data;
  return change_elements(data, [](const Tensor& elements) { return as_contiguous(elements.clone()); });
}

bool Tensor::is_contiguous() const {
  const TensorImpl& impl = impl_of("is_contiguous", *this);
  const std::optional<Placement> placement = impl.storage->placement_of(impl.view);
  return placement && ir::is_dense(impl.shape(), placement->strides);
}

Tensor Tensor::detach() const { return Tensor(alias_of(impl_, usable("detach", *this).view)); }

Tensor Tensor::data() const { return detach(); }

}  // namespace warmfuse
