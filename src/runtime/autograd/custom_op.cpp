#include <algorithm>

#include "runtime/gradient/gradient.h"
#include "runtime/ops/common.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse {
namespace {

using namespace runtime;

/// As in PyTorch, a gradient is summed over the dimensions that its input would be broadcast along, and converted.
Tensor fitted(std::string_view op, const Tensor& grad, const Array& input) {
  if (!is_floating(grad.dtype()) || !ops::broadcasts_to(input.shape, grad.shape()))
    check_gradient(op, grad, input.dtype, input.shape);
  if (grad.dtype() == input.dtype && grad.shape() == input.shape) return new_handle(grad);
  return ops::compute([&] {
    const int added = grad.dim() - input.shape.size();
    Shape axes;
    for (int axis = 0; axis < grad.dim(); ++axis) {
      if (axis < added || input.shape[axis - added] != grad.size(axis)) axes.push_back(axis);
    }
    return cast(reshape(ops::reduce_over(ir::Op::Sum, value_of(op, grad), axes), input.shape), input.dtype);
  });
}

std::vector<Array> saved_values(std::string_view op, const Tensors& tensors) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    Array& array = arrays.emplace_back(array_of(op, tensor));
    if (array.buffer->is_shared()) array = array.copy_to(array.device);
  }
  return arrays;
}

class CustomNode final : public GradNode {
 public:
  CustomNode(CustomOp op, std::vector<Edge> next, const Tensors& inputs, const Tensors& outputs)
      : GradNode(static_cast<int>(outputs.size()), std::move(next)),
        op_(std::move(op)),
        inputs_(saved_values(op_.name, inputs)),
        outputs_(saved_values(op_.name, outputs)) {
    for (const Tensor& input : inputs) originals_.push_back(input.detach());
    for (const Array& output : outputs_) devices_.push_back(output.device);
  }

  /// Made anew each time: tensors that the node kept would keep the node.
  Tensors make_outputs() {
    Tensors results;
    for (int i = 0; i < outputs(); ++i) {
      results.push_back(
          make_tensor(outputs_[i], is_floating(outputs_[i].dtype) ? Edge{shared_from_this(), i} : Edge()));
    }
    return results;
  }

  Device device(int output) const override { return devices_[output]; }

  Tensors apply(const Visit& visit) override {
    forbid_replay(fmt::format("its backward pass calls the custom op {}", op_.name));
    if (inputs_.empty()) fail_spent();
    Tensors inputs;
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      inputs.emplace_back(make_tensor(inputs_[i], next()[i])).impl()->storage->original = originals_[i].impl();
    Tensors seeds;
    for (int i = 0; i < outputs(); ++i) {
      seeds.push_back(visit.grads[i].defined() ? new_handle(visit.grads[i]) : record([&] {
        return tensor_of(builder().constant(0, outputs_[i].dtype, outputs_[i].shape), devices_[i]);
      }));
    }

    Tensors grads = op_.backward(inputs, make_outputs(), seeds);
    if (grads.size() != inputs.size())
      fail("{}: backward returned {} gradients for {} inputs", op_.name, grads.size(), inputs.size());
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined() && visit.wanted[i]) grads[i] = fitted(op_.name, grads[i], inputs_[i]);
    }
    if (!visit.retain_graph) {
      inputs_.clear();
      originals_.clear();
      outputs_.clear();
    }
    return grads;
  }

 private:
  CustomOp op_;
  std::vector<Array> inputs_;
  std::vector<Array> outputs_;
  /// Where a write to an input in the backward goes on to.
  Tensors originals_;
  std::vector<Device> devices_;
};

}  // namespace

Tensors CustomOp::operator()(const Tensors& inputs) const {
  if (!forward || !backward) fail("{}: a custom op needs both a forward and a backward function", name);
  const bool tracked = is_grad_enabled() && std::ranges::any_of(inputs, &Tensor::requires_grad);
  const GradMode off(false);
  if (!tracked) {
    Tensors outputs = forward(inputs);
    for (Tensor& output : outputs) output = new_handle(output);
    return outputs;
  }

  // The op is a node between segments, so that both its functions can do whatever eager code can.
  for (const Tensor& input : inputs) update_history(input);
  end_segment(fmt::format("it calls the custom op {}", name));
  std::vector<Edge> next;
  next.reserve(inputs.size());
  for (const Tensor& input : inputs) next.push_back(impl_of(name, input).edge);
  const Tensors outputs = forward(inputs);
  return std::make_shared<CustomNode>(*this, std::move(next), inputs, outputs)->make_outputs();
}

}  // namespace warmfuse
