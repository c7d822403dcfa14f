#include "runtime/record/portion.h"

#include <algorithm>

#include "ir/collective.h"
#include "ir/portions.h"
#include "jit/ranks/group.h"
#include "runtime/record/alias.h"
#include "runtime/record/binding.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse::runtime {
namespace {

constexpr std::string_view sharding_op = "sharding";

/// Tells the listeners of a portioned storage what happens to its rows.
class RowsListener final : public StorageListener {
 public:
  RowsListener(const Tensor& rows, const StoragePtr& whole) : StorageListener(rows), whole_(whole) {}

  void before_read(std::string_view op, const TensorImpl& reader) const override {
    for (const auto& listener : listeners()) listener->before_read(op, reader);
  }
  void before_set_data(std::string_view /*op*/, const Tensor& /*tensor*/, const Tensor& /*data*/) const override {}
  void after_write() override {
    for (const auto& listener : listeners()) listener->after_write();
  }
  int split() const override {
    int split = 0;
    for (const auto& listener : listeners()) split = std::max(split, listener->split());
    return split;
  }

 private:
  std::vector<std::shared_ptr<StorageListener>> listeners() const {
    const StoragePtr whole = whole_.lock();
    return whole ? whole->listeners : std::vector<std::shared_ptr<StorageListener>>();
  }

  std::weak_ptr<Storage> whole_;
};

/// Zeros that take the memory of one.
Array hollow_array(DType dtype, const Shape& shape, Device device) {
  Array array = Array::allocate(dtype, {}, device);
  array.buffer->zero();
  array.shape = shape;
  array.strides = Shape::filled(shape.size(), 0);
  return array;
}

/// Frees a storage's elements. The pool would keep them for a next step, but none will ask for them.
void hollow_out(Storage& storage) {
  storage.array = hollow_array(storage.array.dtype, storage.array.shape, storage.array.device);
  storage.pinned = false;  // So a write gives it new memory.
  exec::release_idle_memory();
}

/// A group of the same ranks that nothing else uses, so that gathers need keep no order with other exchanges. The
/// first twin is the reducer's.
const exec::ranks::Group& gathering_group(int group) {
  return exec::ranks::twin(exec::ranks::twin(exec::ranks::group(group)));
}

/// Computes it now, whatever this thread is recording.
Tensor compute_pinned(const Tensor& from, FunctionRef<ir::Value(ir::Value)> compute) {
  if (own_elements(from).impl()->storage->is_pending()) end_segment("it shards a tensor that it has changed");
  const RecordingAside aside;
  Tensor result = record([&] {
    // Not `value_of`: like pinning, this only moves the elements.
    return tensor_of(compute(bound_value(recording(), from.impl())), from.device());
  });
  pin(result);
  return result;
}

}  // namespace

Portioning Portioning::derived(std::string_view what) const {
  return {.group = group, .label = ir::intern(fmt::format("{} of {}", what, ir::text_of(label)))};
}

std::optional<Portion> portion_of(const Tensor& tensor) {
  const Portioned* const held = impl_of(sharding_op, tensor).storage->portioned.get();
  if (held == nullptr) return std::nullopt;
  if (tensor.impl()->view) fail("{}: this {} is only a view of a sharded tensor", sharding_op, tensor.shape());
  const std::int64_t each = held->rows.size(0);
  const std::int64_t start = std::min(each * exec::ranks::group(held->how.group).rank, tensor.size(0));
  return Portion{
      .rows = held->rows.slice(0, 0, std::min(each, tensor.size(0) - start)), .group = held->how.group, .start = start};
}

Tensor portioned_tensor(Portioned portioned, const Shape& shape) {
  Tensor whole = make_tensor(hollow_array(portioned.rows.dtype(), shape, portioned.rows.device()));
  whole.impl()->storage->portioned = std::make_shared<const Portioned>(std::move(portioned));
  if (Recording& r = recording(); r.depth > 0) adopt(r, whole.impl());
  return whole;
}

Tensor change_elements(const Tensor& tensor, FunctionRef<Tensor(const Tensor&)> change) {
  const Portioned* const held = portioned(tensor);
  if (held == nullptr || tensor.impl()->view) return change(tensor);
  Tensor rows = change(held->rows);
  return rows.is_same(held->rows) ? tensor : portioned_tensor({std::move(rows), held->how}, tensor.shape());
}

void prepare_gathers(int group) { gathering_group(group); }

void divide_rows(const Tensor& tensor, Portioning how) {
  prepare_gathers(how.group);
  Tensor rows = compute_pinned(tensor, [&](ir::Value whole) { return rows_for_portion(whole, how.group); });
  Storage& storage = *tensor.impl()->storage;
  hollow_out(storage);
  storage.portioned = std::make_shared<const Portioned>(Portioned{std::move(rows), how});
  const RecordingAside aside;
  pin_portion(tensor);
}

void join_rows(const Tensor& tensor) {
  const Tensor whole = compute_pinned(tensor, [](ir::Value value) { return value; });
  Storage& storage = *tensor.impl()->storage;
  storage.array = whole.impl()->storage->array;
  storage.portioned = nullptr;
  storage.pinned = true;
  tensor.impl()->touch();
}

void pin_portion(const Tensor& tensor) {
  const StoragePtr& storage = tensor.impl()->storage;
  const Tensor& rows = storage->portioned->rows;
  pin(rows);
  if (!std::exchange(storage->pinned, true))
    rows.impl()->storage->listeners.push_back(std::make_shared<RowsListener>(rows, storage));
  tensor.impl()->touch();
}

void release_elements(const Tensor& tensor) {
  const TensorPtr own = own_elements(tensor).impl();
  Storage& storage = *own->storage;
  const bool is_shown = tensor.impl()->storage.use_count() > 1 || own->storage.use_count() > 1 || own->view;
  if (!storage.pinned || is_shown || storage.is_pending() || storage.shares_memory() || own->shape().numel() < 2)
    return;
  hollow_out(storage);
  own->touch();
}

bool has_released_elements(const Tensor& tensor) {
  const Storage& storage = *own_elements(tensor).impl()->storage;
  return !storage.pinned && storage.array.buffer && storage.array.shape.numel() > 1 &&
         std::ranges::all_of(storage.array.strides, [](std::int64_t stride) { return stride == 0; });
}

ir::Value rows_for_portion(ir::Value whole, int group) {
  const exec::ranks::Group& ranks = exec::ranks::group(group);
  return ir::portion_of(whole, ranks.rank, ranks.size());
}

ir::Value join_portions(ir::Value rows, const Shape& whole, Portioning how) {
  const exec::ranks::Group& ranks = gathering_group(how.group);
  const ir::attr::Ranks attrs{
      .group = ranks.id, .size = ranks.size(), .rank = ranks.rank, .label = how.label, .early = true};
  return slice(collective(ir::Op::AllGather, rows, attrs), 0, 0, whole[0]);
}

}  // namespace warmfuse::runtime
