// Tensors that share their elements.

#include <unordered_map>

#include "binding.h"
#include "ir/layout.h"
#include "runtime/record/alias.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::python {
namespace {

/// Copies tensors so that the copies share elements as the originals do. A view follows a base that was copied before
/// it.
class Copier {
 public:
  Tensor copy(const Tensor& tensor) {
    const runtime::TensorPtr& impl = tensor.impl();
    if (const auto found = tensors_.find(impl); found != tensors_.end()) return found->second;
    if (!storages_.contains(impl->storage)) {
      const GradMode off(false);
      storages_.emplace(impl->storage, runtime::new_handle(runtime::whole_of(tensor)));
    }
    const Tensor result = runtime::view_like(tensor, storages_.at(impl->storage));
    if (const auto base = tensors_.find(impl->base); impl->has_base() && base != tensors_.end()) {
      runtime::follow(*result.impl(), base->second.impl());
    } else {
      result.requires_grad_(tensor.requires_grad());
    }
    return tensors_.emplace(impl, result).first->second;
  }

 private:
  std::unordered_map<runtime::StoragePtr, Tensor> storages_;
  std::unordered_map<runtime::TensorPtr, Tensor> tensors_;
};

/// Those that PyTorch would have.
Shape nominal_strides(const Tensor& tensor) {
  const std::optional<runtime::Placement> placement = tensor.impl()->storage->placement_of(tensor.impl()->view);
  if (!placement) fail("stride: this view has none, as PyTorch could not take it; use contiguous()");
  return tensor.is_contiguous() ? ir::dense_strides(tensor.shape()) : placement->strides;
}

}  // namespace

void bind_aliasing(nb::module_& core, TensorClass& tensor) {
  tensor
      .def(
          "__init__",
          [](Tensor* self, const Tensor& data) {
            const Tensor own = runtime::data_to_adopt(data);
            runtime::pin(own);
            new (self) Tensor(own);
          },
          "data"_a, waits, "The elements of `data` without its history, at an address that in-place ops keep.")
      .def(
          "__init__",
          [](Tensor* self, const nb::args& data) {
            const nb::object made = nb::module_::import_("warmfuse._typed").attr("FloatTensor")(*data);
            new (self) Tensor(nb::cast<const Tensor&>(made));
          },
          nb::sig("def __init__(self, *data: typing.Any) -> None"),
          "As `FloatTensor`: a copy of a list or an array in float32, or zeros of the given sizes.")
      .def("detach", &Tensor::detach)
      .def("detach_", &Tensor::detach_, records, nb::rv_policy::none)
      .def("_is_contiguous", &Tensor::is_contiguous)
      .def("_strides", &nominal_strides)
      .def("_is_writable", [](const Tensor& self) { return runtime::is_writable(*self.impl()); })
      .def("_has_base", [](const Tensor& self) { return self.impl()->has_base(); })
      .def_prop_rw("data", &Tensor::data, [](const Tensor& self, const Tensor& data) {
        const Unlocked unlocked;
        self.set_data(data);
      });
  nb::class_<Copier>(core, "Copier").def(nb::init<>()).def("copy", &Copier::copy, "tensor"_a, waits);
  core.def("pin", &runtime::pin, "tensor"_a, waits);
  core.def("snapshot_of", &runtime::snapshot_of, "tensor"_a, records);
  core.def(
      "rebind", [](Tensor& handle, const Tensor& tensor_to_name) { handle = tensor_to_name; }, "handle"_a, "tensor"_a);
  core.def("is_compiling", [] { return runtime::recording().account != nullptr; });
  core.def(
      "refuse_writes_to_lookup",
      [](const Tensor& found) {
        found.impl()->storage->unwritable = "what a 0-d tensor has indexed in a compiled function, which is a copy";
      },
      "tensor"_a);
}

}  // namespace warmfuse::python
