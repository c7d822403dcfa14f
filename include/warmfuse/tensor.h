#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "warmfuse/detail/opaque.h"
#include "warmfuse/device.h"
#include "warmfuse/dtype.h"
#include "warmfuse/error.h"
#include "warmfuse/shape.h"

#pragma GCC visibility push(default)

namespace warmfuse {

class Operand;
class Tensor;
struct ValuesAndIndices;

/// Tensors in order.
using Tensors = std::vector<Tensor>;

/// As the end of a slice: up to the last element.
inline constexpr std::int64_t to_end = std::numeric_limits<std::int64_t>::max();

/// A handle to an n-dimensional array. Copies of a handle are the same tensor.
///
/// A view shares its elements with its base, as in PyTorch: each sees what is written to the other. A value that was
/// saved for a backward pass never changes.
class Tensor {
 public:
  /// An undefined tensor, such as an absent gradient.
  Tensor() noexcept : impl_(nullptr) {}
  /// Another handle to the same tensor. To copy the elements, use `clone`.
  Tensor(const Tensor& other) : impl_(other.impl_) {}
  Tensor(Tensor&& other) noexcept : impl_(std::move(other.impl_)) {}
  /// Points this handle at another tensor. To overwrite the elements, use `copy_`.
  Tensor& operator=(const Tensor& other) &;
  Tensor& operator=(Tensor&& other) & noexcept;
  ~Tensor() {
    if (watched_) end_watch();
  }

  /// Whether this handle names a tensor.
  bool defined() const { return impl_ != nullptr; }
  /// Whether both handles name one tensor.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }

  /// The type of the elements.
  DType dtype() const;
  /// Where they are.
  Device device() const;
  /// The size of each dimension.
  const Shape& shape() const;
  /// The number of dimensions.
  int dim() const { return shape().size(); }
  /// The number of elements.
  std::int64_t numel() const { return shape().numel(); }
  /// The size of one dimension; a negative one counts from the end.
  std::int64_t size(std::int64_t dim) const;
  /// Whether `contiguous` would return this tensor. As in PyTorch, that follows from the views that were taken.
  bool is_contiguous() const;
  /// The same values on `device`; this tensor if it is there already. Gradients flow back through it.
  [[nodiscard]] Tensor to(Device device) const;

  // Reading values. Inside a compiled function this runs what has been recorded so far.

  /// The only element, converted to `T`.
  template <Element T>
  T item() const {
    T value{};
    read_item(dtype_of<T>, &value);
    return value;
  }
  /// All elements in row-major order, converted to `T`.
  template <Element T>
  std::vector<T> to_vector() const {
    std::vector<std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>> values(static_cast<std::size_t>(numel()));
    read(dtype_of<T>, std::as_writable_bytes(std::span(values)));
    if constexpr (std::same_as<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }
  /// Writes all elements in row-major order, converted to `dtype`, to `destination`, which must be exactly as large.
  void read(DType dtype, std::span<std::byte> destination) const;

  // Autograd.

  /// Whether a backward pass reaches this tensor.
  bool requires_grad() const;
  /// Makes a leaf tensor collect a gradient, or freezes it.
  const Tensor& requires_grad_(bool wanted = true) const;
  /// Whether this tensor was not computed from tensors that require a gradient.
  bool is_leaf() const;
  /// Makes a tensor that is no leaf collect its gradient in `grad()` too.
  void retain_grad() const;
  /// Whether it does.
  bool retains_grad() const;
  /// The accumulated gradient; undefined when there is none.
  Tensor grad() const;
  /// Replaces the gradient; an undefined tensor clears it.
  void set_grad(const Tensor& grad) const;
  /// A view of all the elements, without history. A write through it leaves this tensor's history as it is.
  Tensor detach() const;
  /// Drops this tensor's own history.
  const Tensor& detach_() const;
  /// `detach` by another name.
  Tensor data() const;
  /// Makes this tensor show the elements of `data`, and keeps its history, gradient and hooks. A leaf may change its
  /// dtype, shape and device so. Views that were taken before keep the old elements.
  void set_data(const Tensor& data) const;
  /// Adds this tensor's derivative to the `grad()` of each leaf. A tensor of several elements needs `gradient`.
  void backward(const Tensor& gradient = {}, bool retain_graph = false, bool create_graph = false) const;
  /// Calls `hook` with each gradient of this tensor. A defined result replaces the gradient.
  /// Returns a function that removes the hook.
  std::function<void()> register_hook(std::function<Tensor(const Tensor&)> hook) const;

  // In-place updates. While gradients are on, each is refused on a leaf that requires one, and on its views.

  /// Overwrites every element. `source` is broadcast and converted.
  const Tensor& copy_(const Tensor& source) const;
  /// Sets every element to `value`.
  const Tensor& fill_(Scalar value) const;
  /// Sets every element to 0.
  const Tensor& zero_() const;
  /// Adds `other`, keeping the dtype and shape of this tensor.
  const Tensor& add_(const Operand& other) const;
  /// Subtracts it, likewise.
  const Tensor& sub_(const Operand& other) const;
  /// Multiplies by it, likewise.
  const Tensor& mul_(const Operand& other) const;
  /// Divides by it, likewise.
  const Tensor& div_(const Operand& other) const;
  /// Overwrites [start, end) of `dim` with `value`, broadcast.
  const Tensor& assign_slice_(std::int64_t dim, std::int64_t start, std::int64_t end, const Operand& value) const;

  /// Overwrites every element with a uniform draw from [low, high).
  const Tensor& uniform_(double low = 0, double high = 1) const;
  /// Or with a normal one.
  const Tensor& normal_(double mean = 0, double stddev = 1) const;
  /// Or with an exponential one, whose mean is 1 / `rate`.
  const Tensor& exponential_(double rate = 1) const;
  /// Or with 1 at the probability `p`, and else 0.
  const Tensor& bernoulli_(const Operand& p) const;

  /// The in-place forms of the functions of these names in ops.h.
  /// @{
  const Tensor& abs_() const;
  const Tensor& neg_() const;
  const Tensor& square_() const;
  const Tensor& sign_() const;
  const Tensor& floor_() const;
  const Tensor& ceil_() const;
  const Tensor& round_() const;
  const Tensor& trunc_() const;
  const Tensor& reciprocal_() const;
  const Tensor& sqrt_() const;
  const Tensor& rsqrt_() const;
  const Tensor& exp_() const;
  const Tensor& expm1_() const;
  const Tensor& log_() const;
  const Tensor& log1p_() const;
  const Tensor& sin_() const;
  const Tensor& cos_() const;
  const Tensor& tanh_() const;
  const Tensor& sigmoid_() const;
  const Tensor& erf_() const;
  const Tensor& relu_() const;
  const Tensor& pow_(const Operand& other) const;
  const Tensor& remainder_(const Operand& other) const;
  const Tensor& clamp_(const std::optional<Operand>& min, const std::optional<Operand>& max) const;
  const Tensor& clamp_min_(const Operand& min) const;
  const Tensor& clamp_max_(const Operand& max) const;
  const Tensor& lerp_(const Tensor& end, const Operand& weight) const;
  const Tensor& masked_fill_(const Tensor& mask, const Operand& value) const;
  const Tensor& addcmul_(const Tensor& a, const Tensor& b, Scalar value = 1) const;
  const Tensor& addcdiv_(const Tensor& a, const Tensor& b, Scalar value = 1) const;
  const Tensor& scatter_add_(std::int64_t dim, const Tensor& index, const Tensor& source) const;
  const Tensor& index_add_(std::int64_t dim, const Tensor& index, const Tensor& source) const;
  const Tensor& scatter_(std::int64_t dim, const Tensor& index, const Operand& source) const;
  const Tensor& index_copy_(std::int64_t dim, const Tensor& index, const Tensor& source) const;
  const Tensor& index_fill_(std::int64_t dim, const Tensor& index, const Operand& value) const;
  const Tensor& index_put_(const Tensors& indices, const Tensor& values, bool accumulate = false) const;
  const Tensor& masked_scatter_(const Tensor& mask, const Tensor& source) const;
  /// @}

  /// `select(0, index)`.
  Tensor operator[](std::int64_t index) const;
  /// A copy of Python's `x[i, j]` for tensors of positions, which broadcast together. A negative position counts from
  /// the end, a bool mask stands for its `nonzero` positions, and an undefined tensor for a whole dimension.
  Tensor index(const Tensors& indices) const;
  /// Windows of `length` elements along `dim`, `step` apart, as a new last dimension. If they overlap, it is a copy
  /// that takes no writes, and otherwise a view.
  Tensor unfold(std::int64_t dim, std::int64_t length, std::int64_t step) const;

  /// New tensors with this one's dtype and device.
  /// @{
  Tensor new_zeros(const Shape& shape) const;
  Tensor new_ones(const Shape& shape) const;
  Tensor new_full(const Shape& shape, Scalar value) const;
  /// @}

  /// `view`, `reshape` and `expand` to the shape of `other`, and `to` its dtype and device.
  /// @{
  Tensor view_as(const Tensor& other) const;
  Tensor reshape_as(const Tensor& other) const;
  Tensor expand_as(const Tensor& other) const;
  Tensor type_as(const Tensor& other) const;
  /// @}

  /// Shorthands for the functions of the same names in ops.h.
  /// @{
  [[nodiscard]] Tensor to(DType dtype) const;
  Tensor clone() const;
  Tensor contiguous() const;
  Tensor reshape(const Shape& shape) const;
  Tensor view(const Shape& shape) const;
  Tensor flatten(std::int64_t start_dim = 0, std::int64_t end_dim = -1) const;
  Tensor squeeze(const Dims& dims = {}) const;
  Tensor unsqueeze(std::int64_t dim) const;
  Tensor permute(const Shape& dims) const;
  Tensor transpose(std::int64_t dim0, std::int64_t dim1) const;
  Tensor t() const;
  Tensor expand(const Shape& shape) const;
  Tensor slice(std::int64_t dim, std::int64_t start, std::int64_t end = to_end, std::int64_t step = 1) const;
  Tensor select(std::int64_t dim, std::int64_t index) const;
  Tensors split(std::int64_t size, std::int64_t dim = 0) const;
  Tensors chunk(std::int64_t chunks, std::int64_t dim = 0) const;
  Tensors unbind(std::int64_t dim = 0) const;
  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;
  Tensor square() const;
  Tensor narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  Tensor unflatten(std::int64_t dim, const Shape& sizes) const;
  Tensor movedim(const Dims& source, const Dims& destination) const;
  Tensor diagonal(std::int64_t offset = 0, std::int64_t dim1 = 0, std::int64_t dim2 = 1) const;
  Tensor repeat(const Shape& repeats) const;
  Tensor repeat_interleave(std::int64_t repeats, std::int64_t dim) const;
  Tensor flip(const Dims& dims) const;
  Tensor roll(std::int64_t shift, std::int64_t dim) const;
  Tensor tril(std::int64_t offset = 0) const;
  Tensor triu(std::int64_t offset = 0) const;
  Tensor abs() const;
  Tensor neg() const;
  Tensor sign() const;
  Tensor floor() const;
  Tensor ceil() const;
  Tensor round() const;
  Tensor reciprocal() const;
  Tensor sqrt() const;
  Tensor rsqrt() const;
  Tensor exp() const;
  Tensor log() const;
  Tensor log1p() const;
  Tensor sin() const;
  Tensor cos() const;
  Tensor tanh() const;
  Tensor sigmoid() const;
  Tensor erf() const;
  Tensor relu() const;
  Tensor isnan() const;
  Tensor isfinite() const;
  Tensor logical_not() const;
  Tensor nonzero() const;
  Tensor max() const;
  Tensor min() const;
  Tensor add(const Operand& other) const;
  Tensor sub(const Operand& other) const;
  Tensor mul(const Operand& other) const;
  Tensor div(const Operand& other) const;
  Tensor pow(const Operand& other) const;
  Tensor maximum(const Operand& other) const;
  Tensor minimum(const Operand& other) const;
  Tensor eq(const Operand& other) const;
  Tensor ne(const Operand& other) const;
  Tensor lt(const Operand& other) const;
  Tensor le(const Operand& other) const;
  Tensor gt(const Operand& other) const;
  Tensor ge(const Operand& other) const;
  Tensor clamp(const std::optional<Operand>& min, const std::optional<Operand>& max) const;
  Tensor clamp_min(const Operand& min) const;
  Tensor clamp_max(const Operand& max) const;
  Tensor masked_fill(const Tensor& mask, const Operand& value) const;
  Tensor masked_select(const Tensor& mask) const;
  Tensor matmul(const Tensor& other) const;
  Tensor mm(const Tensor& other) const;
  Tensor bmm(const Tensor& other) const;
  Tensor dot(const Tensor& other) const;
  Tensor softmax(std::int64_t dim) const;
  Tensor log_softmax(std::int64_t dim) const;
  Tensor cumsum(std::int64_t dim) const;
  Tensor cumprod(std::int64_t dim) const;
  Tensor prod(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amax(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amin(const Dims& dims = {}, bool keepdim = false) const;
  Tensor logsumexp(const Dims& dims = {}, bool keepdim = false) const;
  Tensor any(const Dims& dims = {}, bool keepdim = false) const;
  Tensor all(const Dims& dims = {}, bool keepdim = false) const;
  Tensor var(const Dims& dims = {}, double correction = 1, bool keepdim = false) const;
  Tensor std(const Dims& dims = {}, double correction = 1, bool keepdim = false) const;
  Tensor norm(double p = 2, const Dims& dims = {}, bool keepdim = false) const;
  Tensor argmax(std::optional<std::int64_t> dim = {}, bool keepdim = false) const;
  Tensor argmin(std::optional<std::int64_t> dim = {}, bool keepdim = false) const;
  ValuesAndIndices max(std::int64_t dim, bool keepdim = false) const;
  ValuesAndIndices min(std::int64_t dim, bool keepdim = false) const;
  ValuesAndIndices sort(std::int64_t dim = -1, bool descending = false) const;
  Tensor argsort(std::int64_t dim = -1, bool descending = false) const;
  ValuesAndIndices topk(std::int64_t k, std::int64_t dim = -1, bool largest = true) const;
  Tensor gather(std::int64_t dim, const Tensor& index) const;
  Tensor index_select(std::int64_t dim, const Tensor& index) const;
  Tensor scatter(std::int64_t dim, const Tensor& index, const Operand& source) const;
  Tensor scatter_add(std::int64_t dim, const Tensor& index, const Tensor& source) const;
  Tensor index_add(std::int64_t dim, const Tensor& index, const Tensor& source) const;
  /// @}

  /// For warmfuse's own use.
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  /// For warmfuse's own use.
  const std::shared_ptr<detail::TensorImpl>& impl() const { return impl_; }

 private:
  friend class runtime::Watcher;

  void read_item(DType dtype, void* destination) const;
  void note_reassigned();
  void end_watch();

  std::shared_ptr<detail::TensorImpl> impl_;
  /// Set while a `Capture::Once` body that has assigned to this handle runs: it must not outlive the body.
  bool watched_ = false;
};

/// An argument that may be a tensor or a number. A number is a run-time value: changing it compiles nothing.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)), is_tensor_(true) {}
  Operand(Scalar scalar) : scalar_(scalar) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T value) : scalar_(value) {}

  /// Whether it is a tensor.
  bool is_tensor() const { return is_tensor_; }
  /// The tensor; undefined for a number.
  const Tensor& tensor() const { return tensor_; }
  /// The number; 0 for a tensor.
  Scalar scalar() const { return scalar_; }

 private:
  Tensor tensor_;
  Scalar scalar_ = 0;
  bool is_tensor_ = false;
};

/// Copies row-major elements of `dtype` into a new tensor. `bytes` must hold exactly `shape.numel()` of them.
Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype);

/// Copies `values` into a new tensor of `shape`.
template <Element T>
Tensor tensor(const std::vector<T>& values, const Shape& shape) {
  if constexpr (std::same_as<T, bool>) {
    const std::vector<std::uint8_t> bytes(values.begin(), values.end());
    return from_bytes(std::as_bytes(std::span(bytes)), shape, DType::Bool);
  } else {
    return from_bytes(std::as_bytes(std::span(values)), shape, dtype_of<T>);
  }
}
template <Element T>
Tensor tensor(std::initializer_list<T> values, const Shape& shape) {
  return tensor(std::vector<T>(values), shape);
}

/// Copies `values` into a new tensor of one dimension. The dtype is that of `T`: `tensor({1.0F, 2.0F})` is float32.
template <Element T>
Tensor tensor(const std::vector<T>& values) {
  return tensor(values, {static_cast<std::int64_t>(values.size())});
}
template <Element T>
Tensor tensor(std::initializer_list<T> values) {
  return tensor(std::vector<T>(values));
}

/// The dtype, the shape and the first values, as text.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace warmfuse

#pragma GCC visibility pop
