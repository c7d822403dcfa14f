// What a tensor is and holds, and its in-place ops.

#include <utility>

#include "binding.h"
#include "runtime/ops/common.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::python {
namespace {

template <Element T>
nb::object read_as(const Tensor& tensor, bool as_item) {
  std::vector<T> values;
  {
    const Unlocked unlocked;
    values = as_item ? std::vector<T>{tensor.item<T>()} : tensor.to_vector<T>();
  }
  return as_item ? nb::cast(T{values[0]}) : nb::cast(values);
}

/// The only element, or a flat list of all, as Python's bool, int or float.
nb::object read_values(const Tensor& tensor, bool as_item) {
  if (is_floating(tensor.dtype())) return read_as<double>(tensor, as_item);
  return tensor.dtype() == DType::Bool ? read_as<bool>(tensor, as_item) : read_as<std::int64_t>(tensor, as_item);
}

Shape reversed_dims(const Tensor& tensor) {
  Shape order;
  for (int dim = tensor.dim() - 1; dim >= 0; --dim) order.push_back(dim);
  return order;
}

void bind_description(TensorClass& tensor) {
  tensor.def_prop_ro("shape", &size_object)
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("ndim", &Tensor::dim)
      .def_prop_ro("T",
                   [](const Tensor& self) {
                     const UnlockedToRun unlocked;
                     return self.dim() <= 2 ? self.t() : self.permute(reversed_dims(self));
                   })
      .def_prop_ro("mT",
                   [](const Tensor& self) {
                     const UnlockedToRun unlocked;
                     return self.transpose(-2, -1);
                   })
      .def("dim", &Tensor::dim)
      .def("numel", &Tensor::numel)
      .def("size", &size_object)
      .def("size", &Tensor::size, "dim"_a)
      .def("element_size", [](const Tensor& self) { return size_of(self.dtype()); })
      .def("is_floating_point", [](const Tensor& self) { return is_floating(self.dtype()); })
      .def("__len__",
           [](const Tensor& self) {
             if (self.dim() == 0) throw nb::type_error("len() of a 0-d tensor");
             return self.size(0);
           })
      .def("__hash__", [](nb::handle_t<Tensor> self) { return reinterpret_cast<std::intptr_t>(self.ptr()) / 16; });
}

void bind_reading(TensorClass& tensor) {
  tensor
      .def(
          "item", [](const Tensor& self) { return read_values(self, true); }, nb::sig("def item(self) -> typing.Any"))
      .def(
          "_values", [](const Tensor& self) { return read_values(self, false); },
          nb::sig("def _values(self) -> list[typing.Any]"))
      .def("_bytes",
           [](const Tensor& self) {
             std::string bytes(static_cast<std::size_t>(self.numel() * size_of(self.dtype())), 0);
             {
               const Unlocked unlocked;
               self.read(self.dtype(), std::as_writable_bytes(std::span(bytes)));
             }
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("__bool__", &Tensor::item<bool>, waits)
      .def("__float__", &Tensor::item<double>, waits)
      .def("__int__", [](const Tensor& self) { return nb::int_(read_values(self, true)); })
      .def(
          "__index__",
          [](const Tensor& self) {
            if (is_floating(self.dtype()) || self.numel() != 1)
              throw nb::type_error("only a tensor of a single integer can be an index");
            return self.item<std::int64_t>();
          },
          waits);
}

const Tensor& update_with(const Tensor& self, const std::string& op, const nb::typed<nb::callable, Tensor()>& body) {
  const UnlockedToRun unlocked;
  return ops::update(op, self, [&] {
    const Locked locked;
    return Tensor(nb::cast<const Tensor&>(call_python(body, nb::tuple())));
  });
}

void bind_in_place(TensorClass& tensor) {
  constexpr auto itself = nb::rv_policy::none;
  tensor
      .def(
          "copy_", [](const Tensor& self, const Tensor& source, bool /*non_blocking*/) { return &self.copy_(source); },
          "src"_a, "non_blocking"_a = false, records, itself)
      .def("fill_", &Tensor::fill_, "value"_a, records, itself)
      .def("fill_", &Tensor::copy_, "value"_a, records, itself)
      .def("zero_", &Tensor::zero_, records, itself)
      .def("mul_", &Tensor::mul_, "other"_a, records, itself)
      .def("_update", &update_with, "op"_a, "body"_a, itself)
      .def("assign_slice_", &Tensor::assign_slice_, "dim"_a, "start"_a, "end"_a, "value"_a, records, itself);
}

void bind_conversion(TensorClass& tensor) {
  tensor.def("_to_device", nb::overload_cast<Device>(&Tensor::to, nb::const_), records)
      .def("_to_dtype", nb::overload_cast<DType>(&Tensor::to, nb::const_), records);
}

}  // namespace

void bind_tensor(TensorClass& tensor) {
  bind_description(tensor);
  bind_reading(tensor);
  bind_in_place(tensor);
  bind_conversion(tensor);
}

}  // namespace warmfuse::python
