#include "warmfuse/autograd.h"

#include "binding.h"
#include "runtime/autograd/backward.h"
#include "runtime/record/record.h"
#include "support/error.h"

namespace warmfuse::python {
namespace {

using MaybeTensors = std::vector<MaybeTensor>;

Tensors all_or_undefined(const MaybeTensors& tensors) {
  Tensors result;
  for (const MaybeTensor& tensor : tensors) result.push_back(or_undefined(tensor));
  return result;
}

/// Calls a function of warmfuse/autograd.py, which returns a list of tensors and Nones.
template <class... Args>
Tensors call_back(const Kept& function, const Args&... args) {
  const Locked locked;
  return all_or_undefined(nb::cast<MaybeTensors>(call_python(function.get(), nb::make_tuple(Args(args)...))));
}

class RemovableHandle {
 public:
  explicit RemovableHandle(std::function<void()> remove) : remove_(std::move(remove)) {}
  void remove() const { remove_(); }

 private:
  std::function<void()> remove_;
};

RemovableHandle register_hook(const Tensor& tensor, const nb::typed<nb::callable, MaybeTensor(Tensor)>& hook) {
  const auto call = [kept = Kept(hook)](const Tensor& grad) {
    const Locked locked;
    const nb::object result = call_python(kept.get(), nb::make_tuple(Tensor(grad)));
    if (result.is_none()) return Tensor();
    if (!nb::isinstance<Tensor>(result))
      throw nb::type_error(
          fmt::format("a hook must return a tensor or None, not {}", nb::inst_name(result).c_str()).c_str());
    return Tensor(nb::cast<const Tensor&>(result));
  };
  const Unlocked unlocked;
  return RemovableHandle(tensor.register_hook(call));
}

void backward_of_all(const Tensors& outputs, const MaybeTensors& gradients, std::optional<bool> retain_graph,
                     bool create_graph, nb::handle inputs) {
  Tensors listed;
  if (nb::isinstance<Tensor>(inputs)) {
    listed.push_back(nb::cast<const Tensor&>(inputs));
  } else if (!inputs.is_none() && !nb::try_cast(nb::list(inputs), listed, false)) {
    throw nb::type_error("backward: inputs must be a tensor, or a collection of tensors");
  }
  const Unlocked unlocked;
  runtime::backward_from(outputs, all_or_undefined(gradients), inputs.is_none() ? nullptr : &listed,
                         retain_graph.value_or(create_graph), create_graph);
}

void backward_of(const Tensor& self, const MaybeTensor& gradient, std::optional<bool> retain_graph, bool create_graph,
                 nb::handle inputs) {
  backward_of_all({self}, {gradient}, retain_graph, create_graph, inputs);
}

MaybeTensors differentiate(const Tensors& outputs, const Tensors& inputs, const MaybeTensors& grad_outputs,
                           std::optional<bool> retain_graph, bool create_graph, bool allow_unused) {
  MaybeTensors result;
  const GradOptions options = {.grad_outputs = all_or_undefined(grad_outputs),
                               .retain_graph = retain_graph,
                               .create_graph = create_graph,
                               .allow_unused = allow_unused};
  for (const Tensor& gradient : grad(outputs, inputs, options)) result.push_back(or_none(gradient));
  return result;
}

Tensors call_custom(std::string name, const nb::callable& forward, const nb::callable& backward,
                    const Tensors& inputs) {
  // The backward node keeps the op, but has no use for the forward, nor for the arguments that it holds.
  const Kept first(forward);
  const CustomOp op = {
      .name = std::move(name),
      .forward = [&first](const Tensors& /*inputs*/) { return call_back(first); },
      .backward = [second = Kept(backward)](const Tensors& saved, const Tensors& outputs,
                                            const Tensors& grads) { return call_back(second, saved, outputs, grads); }};
  const Unlocked unlocked;
  return op(inputs);
}

}  // namespace

void bind_autograd(nb::module_& core, TensorClass& tensor) {
  nb::class_<RemovableHandle>(core, "RemovableHandle").def("remove", &RemovableHandle::remove);
  tensor
      .def_prop_rw("requires_grad", &Tensor::requires_grad,
                   [](const Tensor& self, bool wanted) { self.requires_grad_(wanted); })
      .def("requires_grad_", &Tensor::requires_grad_, "requires_grad"_a = true, nb::rv_policy::none)
      .def_prop_ro("is_leaf", &Tensor::is_leaf)
      .def_prop_rw(
          "grad",
          [](const Tensor& self) {
            const UnlockedToRun unlocked;  // A sparse gradient is made dense.
            return or_none(self.grad());
          },
          [](const Tensor& self, const MaybeTensor& grad) { self.set_grad(or_undefined(grad)); },
          nb::for_setter("grad"_a.none()))
      .def("retain_grad", &Tensor::retain_grad, records)
      .def_prop_ro("retains_grad", &Tensor::retains_grad)
      .def("backward", &backward_of, "gradient"_a = nb::none(), "retain_graph"_a = nb::none(), "create_graph"_a = false,
           "inputs"_a = nb::none())
      .def("register_hook", &register_hook, "hook"_a);

  core.def("is_grad_enabled", &is_grad_enabled);
  core.def("set_grad_enabled", [](bool mode) { runtime::builder().tracking = mode; }, "mode"_a);
  core.def("backward", &backward_of_all, "tensors"_a, "grad_tensors"_a, "retain_graph"_a, "create_graph"_a,
           "inputs"_a.none());
  core.def("grad", &differentiate, "outputs"_a, "inputs"_a, "grad_outputs"_a, "retain_graph"_a, "create_graph"_a,
           "allow_unused"_a, waits);
  core.def(
      "call_custom", &call_custom, "name"_a, "forward"_a, "backward"_a, "inputs"_a,
      nb::sig("def call_custom(name: str, forward: object, backward: object, inputs: list[Tensor]) -> list[Tensor]"));
  core.def(
      "checkpoint",
      [](const nb::typed<nb::callable, Tensors()>& block) {
        const Kept kept(block);
        const UnlockedToRun unlocked;
        return checkpoint(std::function<Tensors()>([&] { return call_back(kept); }));
      },
      "block"_a);
}

}  // namespace warmfuse::python
