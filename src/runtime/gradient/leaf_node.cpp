#include "runtime/gradient/leaf_node.h"

#include <utility>

#include "runtime/gradient/gradient.h"
#include "runtime/record/recorder.h"

namespace warmfuse::runtime {
namespace {

class LeafNode final : public GradNode {
 public:
  explicit LeafNode(const std::shared_ptr<detail::TensorImpl>& tensor)
      : GradNode(2, {}), tensor_(tensor), device_(tensor->device()) {}

  void set_device(Device device) { device_ = device; }

  Device device(int /*output*/) const override { return device_; }
  const std::weak_ptr<detail::TensorImpl>* leaf() const override { return &tensor_; }

  /// Whoever is to see the gradient sees a dense one.
  void complete(Visit& visit, int /*output*/) override {
    if (const Tensor table(tensor_.lock()); table.defined() && visit.grads[by_rows].defined())
      visit.grads[0] = densify(std::exchange(visit.grads[by_rows], {}), table, visit.grads[0]);
  }

  Tensors apply(const Visit& visit) override {
    const Tensor tensor(tensor_.lock());
    if (!tensor.defined() || tensor.impl()->edge.node.get() != this) return {};  // Gone, or frozen since.
    const HeldGradient held = own_gradient(tensor);
    const Tensor& dense = visit.grads[0];
    const Tensor& rows = visit.grads[by_rows];
    // A row set stays one only if it is the whole gradient, and has no history.
    if (rows.defined() && !dense.defined() && !held.dense.defined() && !visit.create_graph) {
      write_slot(tensor.impl()->parts->rows,
                 held.rows.defined() ? add_gradients(GradientForm::Rows, held.rows, rows) : new_handle(rows));
      return {};
    }
    const Tensor earlier = held.rows.defined() ? densify(held.rows, tensor) : held.dense;
    const Tensor grad = (rows.defined() ? densify(rows, tensor, dense) : dense).to(tensor.dtype());
    check_gradient("backward", grad, tensor.dtype(), tensor.shape());  // Its data may have been replaced.
    const auto set_dense = [&](const Tensor& value) {
      tensor.set_grad(value);
      if (held.portion.defined()) write_slot(tensor.impl()->parts->portion, held.portion);
    };
    if (held.rows.defined() || held.used.defined()) set_dense(earlier);  // It is dense and certain from now on.
    if (!earlier.defined()) {
      set_dense(new_handle(grad));
      return {};
    }
    with_recording([&] {
      const ir::Value sum = value_of("backward", earlier) + value_of("backward", grad);
      if (visit.create_graph || earlier.requires_grad() || !is_writable(*earlier.impl())) {
        set_dense(tensor_of(sum));
      } else {
        assign("backward", earlier, sum);
      }
    });
    return {};
  }

 private:
  static constexpr auto by_rows = static_cast<std::size_t>(GradientForm::Rows);

  std::weak_ptr<detail::TensorImpl> tensor_;
  Device device_;
};

}  // namespace

void set_collects_gradient(const std::shared_ptr<detail::TensorImpl>& leaf, bool collects) {
  if (collects && !leaf->own_leaf) leaf->own_leaf = {std::make_shared<LeafNode>(leaf), 0};
  leaf->edge = collects ? leaf->own_leaf : Edge();
  leaf->base = nullptr;
  ++leaf->histories;
}

void note_device(const detail::TensorImpl& leaf) {
  if (leaf.own_leaf) static_cast<LeafNode&>(*leaf.own_leaf.node).set_device(leaf.device());
}

}  // namespace warmfuse::runtime
