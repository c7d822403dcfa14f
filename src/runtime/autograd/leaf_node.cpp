// The node that ends a backward pass at a leaf, by adding to its gradient.

#include "runtime/autograd/backward.h"
#include "runtime/autograd/gradient.h"
#include "runtime/record/recorder.h"
#include "runtime/tensor/grad_node.h"

namespace warmfuse::runtime {
namespace {

class LeafNode final : public GradNode {
 public:
  explicit LeafNode(const std::shared_ptr<detail::TensorImpl>& tensor)
      : GradNode(1, {}), tensor_(tensor), device_(tensor->device()) {}

  void set_device(Device device) { device_ = device; }

  Device device(int /*output*/) const override { return device_; }
  const std::weak_ptr<detail::TensorImpl>* leaf() const override { return &tensor_; }

  Tensors apply(const Visit& visit) override {
    const Tensor tensor(tensor_.lock());
    if (!tensor.defined() || tensor.impl()->edge.node.get() != this) return {};  // Gone, or frozen since.
    const HeldGradient held = own_gradient(tensor);
    if (visit.rows.defined() && !held.dense.defined()) {
      write_slot(tensor.impl()->parts->rows, join_rows(held.rows, visit.rows));
      return {};
    }
    const Tensor earlier = held.rows.defined() ? densify(held.rows, tensor) : held.dense;
    const Tensor grad = visit.rows.defined() ? densify(visit.rows, tensor) : visit.grads[0].to(tensor.dtype());
    check_gradient("backward", grad, tensor.dtype(), tensor.shape());          // Its data may have been replaced.
    if (held.rows.defined() || held.used.defined()) tensor.set_grad(earlier);  // It is dense and certain from now on.
    if (!earlier.defined()) {
      tensor.set_grad(new_handle(grad));
      return {};
    }
    with_recording([&] {
      const ir::Value sum = value_of("backward", earlier) + value_of("backward", grad);
      if (visit.create_graph || earlier.requires_grad() || !is_writable(*earlier.impl())) {
        tensor.set_grad(tensor_of(sum));
      } else {
        assign("backward", earlier, sum);
      }
    });
    return {};
  }

 private:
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
