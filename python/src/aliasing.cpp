// Tensors that share their elements.

#include <unordered_map>

#include "binding.h"
#include "runtime/alias.h"
#include "runtime/recorder.h"
#include "warmfuse/autograd.h"

namespace warmfuse::python {
namespace {

/// Copies tensors so that the copies share elements and histories with each other as the originals do.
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
    if (impl->has_base()) {
      runtime::set_base(*result.impl(), copy(Tensor(impl->base)).impl());
      --result.impl()->base_histories;  // It has yet to take its history from there.
    } else {
      result.requires_grad_(tensor.requires_grad());
    }
    return tensors_.emplace(impl, result).first->second;
  }

 private:
  std::unordered_map<runtime::StoragePtr, Tensor> storages_;
  std::unordered_map<runtime::TensorPtr, Tensor> tensors_;
};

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
      .def("detach", &Tensor::detach)
      .def("detach_", &Tensor::detach_, records, nb::rv_policy::none)
      .def("is_contiguous", &Tensor::is_contiguous)
      .def_prop_rw("data", &Tensor::data, [](const Tensor& self, const Tensor& data) {
        const Unlocked unlocked;
        self.set_data(data);
      });
  nb::class_<Copier>(core, "Copier").def(nb::init<>()).def("copy", &Copier::copy, "tensor"_a, waits);
  core.def("pin", &runtime::pin, "tensor"_a, waits);
  core.def("snapshot_of", &runtime::snapshot_of, "tensor"_a, records);
  core.def("present_value", [](const Tensor& x) { return runtime::new_handle(x.detach()); }, "tensor"_a, records);
  core.def(
      "rebind", [](Tensor& handle, const Tensor& tensor_to_name) { handle = tensor_to_name; }, "handle"_a, "tensor"_a);
  core.def("is_recording", [] { return runtime::recording().depth > 0; });
  core.def(
      "refuse_writes_to_lookup",
      [](const Tensor& found) {
        found.impl()->storage->unwritable = "what a 0-d tensor has indexed in a compiled function, which is a copy";
      },
      "tensor"_a);
}

}  // namespace warmfuse::python
