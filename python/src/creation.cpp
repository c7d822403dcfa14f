// New tensors, on the default device. warmfuse/_creation.py gives these PyTorch's keywords.

#include "binding.h"
#include "runtime/record/record.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/random.h"

namespace warmfuse::python {
namespace {

void bind_init(nb::module_& init) {
  namespace native = nn::init;
  // Each returns the tensor that it was given.
  const auto def = [&]<class... Args>(const char* name, void (*function)(const Tensor&, Args...),
                                      const auto&... names) {
    init.def(
        name,
        [=](const Tensor& tensor, Args... args) {
          function(tensor, args...);
          return &tensor;
        },
        "tensor"_a, names..., records, nb::rv_policy::none);
  };
  def("constant_", &native::constant_, "val"_a);
  def("zeros_", &native::zeros_);
  def("ones_", &native::ones_);
  def("uniform_", &native::uniform_, "a"_a = 0.0, "b"_a = 1.0);
  def("normal_", &native::normal_, "mean"_a = 0.0, "std"_a = 1.0);
  def("xavier_uniform_", &native::xavier_uniform_, "gain"_a = 1.0);
  def("xavier_normal_", &native::xavier_normal_, "gain"_a = 1.0);
  def("kaiming_uniform_", &native::kaiming_uniform_, "a"_a = 0.0);
  def("kaiming_normal_", &native::kaiming_normal_, "a"_a = 0.0);
}

}  // namespace

void bind_creation(nb::module_& core) {
  using std::int64_t;
  core.attr("max_rank") = max_rank;
  core.def("zeros", &zeros, "size"_a, "dtype"_a, records);
  core.def("ones", &ones, "size"_a, "dtype"_a, records);
  core.def("full", &full, "size"_a, "fill_value"_a, "dtype"_a, records);
  core.def("arange", nb::overload_cast<Scalar, Scalar, Scalar, MaybeDType>(&arange), "start"_a, "end"_a, "step"_a,
           "dtype"_a, records);
  core.def("linspace", &linspace, "start"_a, "end"_a, "steps"_a, "dtype"_a, records);
  core.def("eye", nb::overload_cast<int64_t, int64_t, DType>(&eye), "n"_a, "m"_a, "dtype"_a, records);
  core.def("rand", &warmfuse::rand, "size"_a, "dtype"_a, records);
  core.def("randn", &randn, "size"_a, "dtype"_a, records);
  core.def("randint", nb::overload_cast<int64_t, int64_t, const Shape&, DType>(&randint), "low"_a, "high"_a, "size"_a,
           "dtype"_a, records);
  core.def("randperm", &randperm, "n"_a, records);
  core.def("bernoulli", &bernoulli, "input"_a, records);
  core.def("multinomial", &multinomial, "input"_a, "num_samples"_a, "replacement"_a = false, records);
  core.def(
      "from_bytes",
      [](const nb::bytes& data, const Shape& size, DType dtype) {
        const std::span bytes(static_cast<const std::byte*>(data.data()), data.size());
        const Unlocked unlocked;
        return from_bytes(bytes, size, dtype);
      },
      "data"_a, "size"_a, "dtype"_a);
  nb::module_ init = core.def_submodule("init");
  bind_init(init);
}

}  // namespace warmfuse::python
