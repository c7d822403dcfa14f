#include "warmfuse/autograd.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "runtime/autograd/backward.h"
#include "runtime/gradient/gradient.h"
#include "runtime/record/recorder.h"
#include "support/error.h"

namespace warmfuse {

using namespace runtime;

namespace {

Tensor seed_for(std::string_view op, const Tensor& output, const Tensor& given) {
  forbid_transform(op == "grad" ? "it calls autograd's grad; use func's grad or vjp"
                                : "it calls backward; use func's grad or vjp");
  const DType dtype = impl_of(op, output).dtype();
  const Shape shape = output.shape();
  if (!output.requires_grad())
    fail("{}: this {}{} does not depend on any tensor that requires a gradient", op, dtype, shape);
  update_history(output);
  if (given.defined()) {
    if (given.shape() != shape) check_gradient(op, given, dtype, shape);
    return given.to(dtype).to(output.device());
  }
  if (shape.numel() != 1)
    fail("{}: a tensor of shape {} is not a single element, so it needs a gradient to start from", op, shape);
  return record([&] { return tensor_of(builder().constant(1, dtype, shape), output.device()); });
}

/// `given` is empty, or has an entry for each output.
Tensors seeds_for(std::string_view op, const Tensors& outputs, const Tensors& given) {
  Tensors seeds;
  for (std::size_t i = 0; i < outputs.size(); ++i)
    seeds.push_back(seed_for(op, outputs[i], given.empty() ? Tensor() : given[i]));
  return seeds;
}

}  // namespace

void Tensor::retain_grad() const {
  if (!requires_grad()) fail("retain_grad: the tensor does not require a gradient");
  if (is_leaf() || impl_->retains_grad) return;
  forbid_transform("it calls retain_grad");
  if (impl_->segment != recording().segment) forbid_replay("it calls retain_grad on a tensor from before the call");
  update_history(*this);
  impl_->retains_grad = true;
  if (impl_->has_pending_history()) recording().has_retainers = true;
  impl_->touch();
  if (const Edge& edge = impl_->edge) edge.node->retained.push_back({edge.index, impl_});
}

bool Tensor::retains_grad() const { return impl_of("retains_grad", *this).retains_grad; }

void Tensor::backward(const Tensor& gradient, bool retain_graph, bool create_graph) const {
  run_backward({*this}, {seed_for("backward", *this, gradient)}, nullptr,
               {.op = "backward", .retain_graph = retain_graph || create_graph, .create_graph = create_graph});
}

void runtime::backward_from(const Tensors& outputs, const Tensors& gradients, const Tensors* inputs, bool retain_graph,
                            bool create_graph) {
  if (outputs.empty()) fail("backward: needs at least one tensor");
  if (!gradients.empty() && gradients.size() != outputs.size())
    fail("backward: {} tensors cannot have {} gradients", outputs.size(), gradients.size());
  if (inputs != nullptr && inputs->empty()) fail("backward: inputs is empty");
  Tensors targets;
  std::unordered_set<const void*> seen;
  for (std::size_t i = 0; inputs != nullptr && i < inputs->size(); ++i) {
    const Tensor& input = (*inputs)[i];
    if (!input.requires_grad()) fail("backward: input {} does not require a gradient", i);
    update_history(input);
    if (seen.insert(input.impl().get()).second) targets.push_back(input);
  }
  const Tensors grads =
      run_backward(outputs, seeds_for("backward", outputs, gradients), inputs != nullptr ? &targets : nullptr,
                   {.op = "backward",
                    .retain_graph = retain_graph || create_graph,
                    .create_graph = create_graph,
                    .leaves_collect = inputs != nullptr});
  const GradMode mode(create_graph);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (!grads[i].defined() || targets[i].retains_grad()) continue;  // The pass has added to such a one.
    const Tensor earlier = targets[i].grad();
    targets[i].set_grad(earlier.defined() ? add_gradients(GradientForm::Dense, earlier, grads[i]) : grads[i]);
  }
}

std::function<void()> Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  if (!requires_grad()) fail("register_hook: the tensor does not require a gradient");
  if (!hook) fail("register_hook: the hook is empty");
  forbid_transform("it registers a hook");
  forbid_replay("it registers a hook");
  update_history(*this);
  if (impl_->has_pending_history()) end_segment("");  // A hook needs a node to sit on.
  impl_->touch();
  const Edge& edge = impl_->edge;
  const std::weak_ptr entry =
      edge.node->hooks.emplace_back(std::make_shared<GradNode::Hook>(GradNode::Hook{edge.index, std::move(hook)}));
  return [weak_node = std::weak_ptr(edge.node), entry] {
    if (const std::shared_ptr<GradNode> node = weak_node.lock()) std::erase(node->hooks, entry.lock());
  };
}

Tensors grad(const Tensors& outputs, const Tensors& inputs, const GradOptions& options) {
  if (outputs.empty() || inputs.empty()) fail("grad: needs at least one output and one input");
  if (!options.grad_outputs.empty() && options.grad_outputs.size() != outputs.size()) {
    fail("grad: {} outputs cannot have {} grad_outputs", outputs.size(), options.grad_outputs.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad()) fail("grad: input {} does not require a gradient", i);
    update_history(inputs[i]);
  }
  Tensors grads = run_backward(outputs, seeds_for("grad", outputs, options.grad_outputs), &inputs,
                               {.op = "grad",
                                .retain_graph = options.retain_graph.value_or(options.create_graph),
                                .create_graph = options.create_graph});
  const auto absent = std::ranges::find(grads, false, &Tensor::defined);
  if (absent != grads.end() && !options.allow_unused) {
    fail("grad: the outputs do not depend on input {}; set allow_unused to get an undefined gradient",
         absent - grads.begin());
  }
  return grads;
}

Tensor grad(const Tensor& output, const Tensor& input, const GradOptions& options) {
  return grad(Tensors{output}, Tensors{input}, options)[0];
}

Tensors checkpoint(const std::function<Tensors()>& block) {
  return record([&] {
    Tensors results;
    {
      const OriginScope recompute(ir::Saving::Recompute);
      run_users_code([&] { results = block(); });
    }
    const OriginScope keep(ir::Saving::Keep);  // Or the next block would be recomputed from this one's start.
    for (Tensor& result : results) result = tensor_of(ir::apply(ir::Op::Copy, {value_of("checkpoint", result)}));
    return results;
  });
}

Tensor checkpoint(const std::function<Tensor()>& block) {
  return checkpoint(std::function<Tensors()>([&] { return Tensors{block()}; }))[0];
}

}  // namespace warmfuse
