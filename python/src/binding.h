#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "foreign.h"
#include "gil.h"
#include "warmfuse/nn/module.h"
#include "warmfuse/ops.h"

/// It also takes other libraries' arrays. It must come before the first use of the class.
template <>
struct nanobind::detail::type_caster<warmfuse::Tensor> : type_caster_base<warmfuse::Tensor> {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it calls that one.
  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    if (type_caster_base::from_python(source, flags, cleanup)) return true;
    if (cleanup == nullptr || (flags & cast_flags::convert) == 0) return false;
    PyObject* const tensor = warmfuse::python::try_to_adopt(source);
    if (tensor == nullptr) return false;
    cleanup->append(tensor);
    return type_caster_base::from_python(tensor, flags, cleanup);
  }
};

namespace warmfuse::python {

using namespace nb::literals;

using TensorClass = nb::class_<Tensor>;
using MaybeTensor = std::optional<Tensor>;
using MaybeDType = std::optional<DType>;

/// For an op that runs a core unless it is recorded, and for one that may run or wait in any case.
inline constexpr nb::call_guard<UnlockedToRun> records;
inline constexpr nb::call_guard<Unlocked> waits;

inline Tensor or_undefined(const MaybeTensor& tensor) { return tensor ? *tensor : Tensor(); }
inline MaybeTensor or_none(const Tensor& tensor) { return tensor.defined() ? MaybeTensor(tensor) : std::nullopt; }
inline Tensor as(const Tensor& tensor, MaybeDType dtype) { return dtype ? tensor.to(*dtype) : tensor; }

/// Calls `define(extra...)`, and again for each way in which NumPy's `axis` and `keepdims` can stand for arguments
/// named `dim` and `keepdim`, as they can in PyTorch.
template <class Define, class... Extra>
void in_each_spelling(const Define& define, const Extra&... extra) {
  for (int wanted = 0; wanted < 4; ++wanted) {
    int renamed = 0;
    [[maybe_unused]] const auto respelt = [&](auto one) {
      if constexpr (requires { one.name_; }) {
        const int bit = wanted & (std::string_view(one.name_) == "dim"       ? 1
                                  : std::string_view(one.name_) == "keepdim" ? 2
                                                                             : 0);
        if (bit != 0) one.name_ = bit == 1 ? "axis" : "keepdims";
        renamed |= bit;
      }
      return one;
    };
    [&](const auto&... spelt) {
      if (renamed == wanted) define(spelt...);
    }(respelt(extra)...);
  }
}

/// Makes each op a function, and a method of the tensor that is its first argument.
struct Ops {
  nb::module_ module;
  TensorClass tensor;

  template <class F, class... Extra>
  void def(const char* name, const F& function, const Extra&... extra) {
    def_function(name, function, "input"_a, extra...);
    in_each_spelling([&](const auto&... spelt) { tensor.def(name, function, spelt...); }, extra...);
  }

  /// For one that is no method.
  template <class F, class... Extra>
  void def_function(const char* name, const F& function, const Extra&... extra) {
    in_each_spelling([&](const auto&... spelt) { module.def(name, function, spelt...); }, extra...);
  }
};

/// Holds a scope of the C++ API open until `close`. Only that ends it, since a collection may run on any thread.
template <class T>
struct OpenScope {
  template <class... Args>
  explicit OpenScope(const Args&... args) : scope(new T(args...)) {}
  void close() { delete std::exchange(scope, nullptr); }

  T* scope;
};

/// A bool, an int or a float, of Python's or NumPy's.
std::optional<Scalar> scalar_from(nb::handle object) noexcept;
/// A tuple or list of integers.
bool shape_from(nb::handle object, Shape& shape) noexcept;
/// Whether it is a `warmfuse.Size`.
bool is_size(nb::handle object);
/// A tensor's shape, as one of those.
nb::typed<nb::tuple, int, nb::ellipsis> size_object(const Tensor& tensor);
/// For a method that takes its sizes one by one.
Shape shape_from_arguments(const char* op, const nb::args& sizes);

void bind_interrupts();
void bind_source_lines();
void bind_values(nb::module_& core);
void bind_tensor(TensorClass& tensor);
void bind_aliasing(nb::module_& core, TensorClass& tensor);
void bind_elementwise(Ops& ops);
void bind_layout(Ops& ops);
void bind_reductions(Ops& ops);
void bind_indexing(Ops& ops);
void bind_products(Ops& ops);
void bind_statistics(Ops& ops);
void bind_random(nb::module_& core, Ops& ops);
void bind_creation(nb::module_& core);
void bind_init(nb::module_& core);
void bind_functional(nb::module_& functional, Ops& ops);
void bind_images(nb::module_& functional, nb::module_& layers);
void bind_collectives(nb::module_& collective);
void bind_dlpack(nb::module_& core, TensorClass& tensor);
void bind_autograd(nb::module_& core, TensorClass& tensor);
void bind_jit(nb::module_& core);
void bind_func(nb::module_& core);
void bind_modules(nb::module_& core);
void bind_layers(nb::module_& layers);
void bind_losses(nb::module_& functional);
void bind_sequences(nb::module_& layers);
void bind_schedules(nb::module_& core);
void bind_optimizers(nb::module_& core);
void bind_files(nb::module_& core);
void bind_onnx(nb::module_& core);
void bind_process(nb::module_& core);
void bind_torch_bridge(nb::module_& core);

}  // namespace warmfuse::python

// Assigning to a Tensor outdates captures, so these only ever construct one.
namespace nanobind::detail {

/// The caster of an argument that has no default constructor.
template <class T>
struct InPlaceCaster {
  using Value = T;
  template <class>
  using Cast = const T&;
  template <class>
  static constexpr bool can_cast() {
    return true;
  }
  explicit operator const T&() { return *value; }

  std::optional<T> value;
};

template <>
struct type_caster<warmfuse::Scalar> : InPlaceCaster<warmfuse::Scalar> {
  static constexpr auto Name = const_name("float");  // NOLINT(readability-identifier-naming)

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = warmfuse::python::scalar_from(source);
    return value.has_value();
  }
};

/// Unlike nanobind's own, this takes no tensor, whose gradient would be lost.
template <>
struct type_caster<double> {
  NB_TYPE_CASTER(double, const_name("float"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const std::optional<warmfuse::Scalar> scalar = warmfuse::python::scalar_from(source);
    value = scalar.value_or(0).real();
    return scalar.has_value();
  }
  static handle from_cpp(double number, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return PyFloat_FromDouble(number);
  }
};

template <>
struct type_caster<warmfuse::Operand> : InPlaceCaster<warmfuse::Operand> {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static constexpr auto Name = make_caster<warmfuse::Tensor>::Name + const_name(" | float");

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    if (make_caster<warmfuse::Tensor> tensor;
        !source.is_none() && tensor.from_python(source, flags & cast_flags::convert, cleanup)) {
      value.emplace(*static_cast<warmfuse::Tensor*>(tensor));
    } else if (const std::optional<warmfuse::Scalar> scalar = warmfuse::python::scalar_from(source)) {
      value.emplace(*scalar);
    }
    return value.has_value();
  }
};

template <>
struct type_caster<warmfuse::Shape> {
  NB_TYPE_CASTER(warmfuse::Shape, io_name("collections.abc.Sequence[int]", "tuple[int, ...]"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return warmfuse::python::shape_from(source, value);
  }
  static handle from_cpp(const warmfuse::Shape& shape, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    PyObject* const sizes = PyTuple_New(shape.size());
    for (int i = 0; sizes != nullptr && i < shape.size(); ++i) PyTuple_SetItem(sizes, i, PyLong_FromLongLong(shape[i]));
    return sizes;
  }
};

template <>
struct type_caster<warmfuse::Dims> {
  NB_TYPE_CASTER(warmfuse::Dims, const_name("int | collections.abc.Sequence[int]"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (source.is_none() || warmfuse::python::shape_from(source, value)) return true;
    const std::optional<warmfuse::Scalar> one = warmfuse::python::scalar_from(source);
    if (!one || one->kind() != warmfuse::DType::Int64) return false;
    value = one->integer();
    return true;
  }
  static handle from_cpp(const warmfuse::Dims& dims, rv_policy policy, cleanup_list* cleanup) noexcept {
    return make_caster<warmfuse::Shape>::from_cpp(dims, policy, cleanup);
  }
};

template <>
struct type_caster<warmfuse::ValuesAndIndices> {
  NB_TYPE_CASTER(warmfuse::ValuesAndIndices, const_name("warmfuse._results.ValuesAndIndices"))

  static handle from_cpp(const warmfuse::ValuesAndIndices& both, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept;
};

/// An ordered dict.
template <>
struct type_caster<warmfuse::NamedTensors> {
  NB_TYPE_CASTER(warmfuse::NamedTensors,
                 const_name("dict[str, ") + make_caster<warmfuse::Tensor>::Name + const_name("]"))

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept;
  static handle from_cpp(const warmfuse::NamedTensors& tensors, rv_policy policy, cleanup_list* cleanup) noexcept;
};

}  // namespace nanobind::detail
