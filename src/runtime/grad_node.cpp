#include "runtime/grad_node.h"

#include <atomic>

#include "runtime/gradient.h"
#include "runtime/recorder.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

constinit std::atomic<std::uint64_t> last_sequence = 0;

class LeafNode final : public GradNode {
 public:
  explicit LeafNode(const std::shared_ptr<detail::TensorImpl>& tensor)
      : GradNode(1, {}), tensor_(tensor), device_(tensor->array.device) {}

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
    const Tensor grad = visit.rows.defined() ? densify(visit.rows, tensor) : visit.grads[0];
    if (held.rows.defined() || held.used.defined()) tensor.set_grad(earlier);  // It is dense and certain from now on.
    if (!earlier.defined()) {
      tensor.set_grad(new_handle(grad));
      return {};
    }
    with_recording([&] {
      const ir::Value sum = value_of("backward", earlier) + value_of("backward", grad);
      if (visit.create_graph || earlier.requires_grad() || earlier.impl()->is_view) {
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

class SpentNode final : public GradNode {
 public:
  SpentNode(std::vector<Edge> sources, Device device) : GradNode(1, std::move(sources)), device_(device) {}
  Tensors apply(const Visit& /*visit*/) override { fail_spent(); }
  Device device(int /*output*/) const override { return device_; }

 private:
  Device device_;
};

}  // namespace

// Leaves come last, so a pass that fails on the way has changed no `grad()`.
GradNode::GradNode(int outputs, std::vector<Edge> next)
    : outputs_(outputs), next_(std::move(next)), sequence_(next_.empty() ? 0 : ++last_sequence) {}

GradNode::~GradNode() {
  thread_local std::vector<Edge>* orphans = nullptr;
  if (orphans != nullptr) {
    std::ranges::move(next_, std::back_inserter(*orphans));
    return;
  }
  orphans = &next_;
  while (!next_.empty()) {
    const Edge last = std::move(next_.back());
    next_.pop_back();
  }
  orphans = nullptr;
}

void set_collects_gradient(const std::shared_ptr<detail::TensorImpl>& leaf, bool collects) {
  if (collects && !leaf->own_leaf) leaf->own_leaf = {std::make_shared<LeafNode>(leaf), 0};
  leaf->edge = collects ? leaf->own_leaf : Edge();
}

Edge spent_edge(std::vector<Edge> sources, Device device) {
  return {std::make_shared<SpentNode>(std::move(sources), device), 0};
}

void fail_spent() {
  fail("backward: an earlier backward pass has freed this graph's saved values; pass retain_graph = true to that one");
}

}  // namespace warmfuse::runtime
