#include "runtime/gradient/gradient.h"

#include <array>
#include <utility>

#include "ir/layout.h"
#include "ir/row_set.h"
#include "runtime/gradient/leaf_node.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse::runtime {
namespace {

constexpr std::string_view grad_op = "grad";

bool is_filled(const TensorPtr& holder) {
  if (!holder) return false;
  const Tensor& marker = read_slot(holder);
  if (marker.defined() && !marker.impl()->storage->is_pending()) marker.impl()->storage->array.check_computed();
  return marker.defined();
}

Tensor part_of_flat(const TensorPtr& flat, std::int64_t offset, const Shape& shape) {
  if (recording().depth > 0) {
    return record(
        [&] { return tensor_of(reshape(slice(value_of(grad_op, Tensor(flat)), 0, offset, shape.numel()), shape)); });
  }
  Array part = flat->storage->array;
  part.shape = shape;
  part.strides = ir::dense_strides(shape);
  part.byte_offset += offset * size_of(part.dtype);
  return make_tensor(std::move(part));
}

}  // namespace

GradientParts& parts_of(const Tensor& leaf) {
  std::shared_ptr<GradientParts>& parts = leaf.impl()->parts;
  if (!parts) parts = std::make_shared<GradientParts>();
  return *parts;
}

void make_holder(const Tensor& leaf, TensorPtr& holder) {
  if (holder) return;
  holder = make_tensor(Array::allocate(DType::Bool, {})).impl();
  leaf.impl()->touch();  // Earlier captures would not look there.
}

void accept_rows(const Tensor& table) {
  if (portioned(table) != nullptr || gradient_group(table) != 0)
    fail("embedding: the table {} is sharded, so its gradient cannot be sparse", table.shape());
  make_holder(table, parts_of(table).rows);
}

bool accepts_rows(const Tensor& leaf) { return leaf.impl()->parts && leaf.impl()->parts->rows; }

void convert_gradient(const Tensor& leaf) {
  note_device(*leaf.impl());
  if (!is_floating(leaf.dtype())) return leaf.set_grad({});
  const GradMode off(false);
  const GradientParts* const parts = leaf.impl()->parts.get();
  if (parts != nullptr && is_filled(parts->in_flat)) own_gradient(leaf);
  if (parts != nullptr && is_filled(parts->portion))
    write_slot(parts->portion, read_slot(parts->portion).to(leaf.dtype()).to(leaf.device()));
  if (const Tensor dense = read_slot(leaf.impl()); dense.defined()) {
    const Tensor converted = dense.to(leaf.dtype()).to(leaf.device());
    dense.is_leaf() && is_writable(*dense.impl()) ? dense.set_data(converted) : write_slot(leaf.impl(), converted);
  } else if (parts != nullptr && is_filled(parts->rows)) {
    const Tensor rows = read_slot(parts->rows);
    const bool fits = leaf.dim() == 2 && rows.size(1) == 1 + leaf.size(1);
    write_slot(parts->rows, fits ? rows.to(ir::row_set_dtype(leaf.dtype(), leaf.size(0))).to(leaf.device()) : Tensor());
  }
}

TensorPtr slot_owner(std::string_view op, const Tensor& tensor) {
  const TensorImpl& impl = impl_of(op, tensor);
  if (!impl.stand_in) return tensor.impl();
  CaptureListener* const watcher = recording().watcher;
  if (watcher == nullptr) return tensor.impl();
  if (!impl.edge.is_leaf()) forbid_replay("it uses the gradient of an argument that requires none");
  watcher->note_differentiation();
  return impl.edge.node->leaf()->lock();
}

const Tensor& read_slot(const TensorPtr& owner) {
  if (owner->grad.defined() && owner->grad.impl()->storage->has_failed()) owner->grad = Tensor();
  if (CaptureListener* const watcher = recording().watcher) watcher->note_grad_read(owner);
  return owner->grad;
}

void write_slot(const TensorPtr& owner, const Tensor& value) {
  Recording& r = recording();
  // Any run may be interrupted. A gradient that it reads lives through it anyway, and so costs nothing to keep.
  const TensorPtr& old = owner->grad.impl();
  const bool may_be_undone = r.may_fail() || (old && r.input_of.contains(old->storage.get()));
  if (may_be_undone) note_replaced(owner, r.replaced_grads);
  if (value.defined() && owner->storage->stepwise_call != r.stepwise_call) r.stepwise_call = 0;
  // A first gradient mostly fails with its segment. One that an earlier segment has computed must be taken away.
  if (!old && value.defined() && !value.impl()->storage->is_pending() && r.runs_users_code())
    r.replaced_grads.push_back({owner, nullptr});
  if (r.watcher != nullptr) r.watcher->note_grad_write(owner, may_be_undone);
  owner->grad = value;
}

bool may_be_kept(const TensorPtr& owner) {
  const TensorPtr& grad = read_slot(owner).impl();
  if (!grad || !is_writable(*grad)) return false;
  const Recording& r = recording();
  // A replay cannot tell who has the gradient that it finds.
  if (r.watcher != nullptr && grad->segment != r.segment) return true;
  return grad.use_count() > (r.bindings.contains(grad.get()) ? 2 : 1) || grad->storage.use_count() > 1;
}

void refill_from_flat(const Tensor& leaf, const Tensor& kept) {
  const GradientParts& parts = *leaf.impl()->parts;
  with_recording(
      [&] { assign(grad_op, kept, value_of(grad_op, part_of_flat(parts.flat, parts.offset, leaf.shape()))); });
  leaf.set_grad(kept);
}

void clear_parts(const GradientParts& parts) {
  for (const TensorPtr* holder : {&parts.in_flat, &parts.unsure, &parts.rows, &parts.exchanged_rows, &parts.portion}) {
    if (*holder) write_slot(*holder, {});
  }
}

HeldGradient held_gradient(const Tensor& leaf) {
  const TensorPtr owner = slot_owner(grad_op, leaf);
  if (owner->grad.defined() && owner->grad.shape() != owner->shape()) {
    fail("{}: this {}{} still has the gradient {} of its earlier data; clear that", grad_op, owner->dtype(),
         owner->shape(), owner->grad.shape());
  }
  const GradientParts* const parts = owner->parts.get();
  if (parts == nullptr) return {.dense = read_slot(owner), .rows = {}, .used = {}};
  return {
      .dense = is_filled(parts->in_flat) ? part_of_flat(parts->flat, parts->offset, leaf.shape()) : read_slot(owner),
      .rows = parts->rows ? read_slot(parts->rows) : Tensor(),
      .used = is_filled(parts->unsure) ? part_of_flat(parts->flat, parts->flag, {}).to(DType::Bool) : Tensor(),
      .portion = parts->portion ? read_slot(parts->portion) : Tensor()};
}

Portioning update_portioning(const Tensor& leaf) {
  if (const Portioned* const held = portioned(leaf); held != nullptr && !leaf.impl()->view) return held->how;
  const GradientParts* const parts = leaf.impl()->parts.get();
  return parts != nullptr && parts->divided != Divided::Nothing ? parts->portioning : Portioning();
}

int gradient_group(const Tensor& leaf) {
  const GradientParts* const parts = leaf.impl()->parts.get();
  if (parts == nullptr || !parts->portion) return 0;
  const bool is_sharded = parts->divided == Divided::UpdateAndGradient || read_slot(parts->portion).defined();
  return is_sharded ? parts->portioning.group : 0;
}

Tensor gradient_portion(const HeldGradient& held, int group) {
  if (!held.dense.defined()) return held.portion;
  return record([&] {
    const ir::Value own = rows_for_portion(value_of(grad_op, held.dense), group);
    return tensor_of(held.portion.defined() ? value_of(grad_op, held.portion) + own : own);
  });
}

Tensor whole_gradient(const HeldGradient& held, const Tensor& leaf) {
  if (!held.portion.defined()) return held.dense;
  const Portioning how = leaf.impl()->parts->portioning.derived("the gradient");
  Tensor averaged = portioned_tensor({held.portion, how}, leaf.shape());
  if (!held.dense.defined()) return averaged;
  Tensor sum = add_gradients(GradientForm::Dense, averaged, held.dense);
  sum.impl()->storage->unwritable = "a sharded gradient that has been added to since its exchange";
  return sum;
}

HeldGradient own_gradient(const Tensor& leaf) {
  HeldGradient held = held_gradient(leaf);
  const TensorPtr owner = slot_owner(grad_op, leaf);
  if (owner->parts && is_filled(owner->parts->in_flat)) {
    write_slot(owner, held.dense);
    write_slot(owner->parts->in_flat, {});
  }
  return held;
}

void forget_exchanged_rows(const Tensor& leaf) {
  const TensorPtr owner = slot_owner(grad_op, leaf);
  if (owner->parts && owner->parts->exchanged_rows) write_slot(owner->parts->exchanged_rows, {});
}

Tensor visible_gradient(const Tensor& leaf) {
  const GradientParts& parts = *leaf.impl()->parts;
  if (is_filled(parts.unsure)) {
    end_segment("it asks for a gradient that only another rank can have made");
    const bool is_unused = part_of_flat(parts.flat, parts.flag, {}).item<double>() == 0;
    // An update of sharded state is an exchange, so a rank that knows must still go through it with those that do not.
    if (is_unused && (update_portioning(leaf).group != 0 || gradient_group(leaf) != 0)) return {};
    if (is_unused) leaf.set_grad({});
    write_slot(parts.unsure, {});
  }
  const HeldGradient held = own_gradient(leaf);
  if (!held.rows.defined()) return whole_gradient(held, leaf);
  Tensor dense = densify(held.rows, leaf);
  dense.impl()->storage->unwritable = "the dense form of a sparse gradient";
  return dense;
}

void check_gradient(std::string_view what, const Tensor& grad, DType dtype, const Shape& shape) {
  if (grad.dtype() != dtype || grad.shape() != shape) {
    fail("{}: the gradient of {}{} cannot be {}{}", what, dtype, shape, grad.dtype(), grad.shape());
  }
}

Tensor add_gradients(GradientForm form, const Tensor& first, const Tensor& second) {
  return record([&] {
    const std::array both{value_of("backward", first), value_of("backward", second)};
    return tensor_of(form == GradientForm::Rows ? concat(both, 0) : both[0] + both[1], first.device());
  });
}

Tensor densify(const Tensor& rows, const Tensor& table, const Tensor& dense) {
  return record([&] {
    const ir::Value spread = cast(spread_rows(entries_of(value_of(grad_op, rows)), table.size(0)), table.dtype());
    return tensor_of(dense.defined() ? value_of(grad_op, dense) + spread : spread);
  });
}

ir::Value table_rows(ir::Value rows, ir::Value ids, const Tensor& table) {
  Recording& r = recording();
  const Edge& edge = table.impl()->edge;
  if (const Tensor leaf(edge.node->leaf()->lock()); leaf.defined()) accept_rows(leaf);
  // A replay would not do that for another argument.
  if (table.impl()->stand_in && r.watcher != nullptr) r.watcher->note_differentiation();
  const Shape shape = rows.shape();
  const ir::Value carrier =
      r.builder.constant(0, ir::row_set_dtype(table.dtype(), table.size(0)), ir::row_set_shape(shape[0], shape[1]));
  r.builder.program.nodes.back().tracked = true;
  r.add_source({.value = carrier.id, .edge = edge.in_form(GradientForm::Rows), .tensor = table.impl()});
  return r.builder.add(ir::Op::TableRows, rows.dtype(), shape, {rows.id, carrier.id, ids.id});
}

}  // namespace warmfuse::runtime
