#include <algorithm>
#include <ostream>

#include "support/error.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/tensor.h"

namespace warmfuse {
namespace {

constexpr std::int64_t max_printed = 32;

/// The smallest corner of `tensor` that holds its first elements, so that a huge view is not copied to print a few.
Tensor leading_corner(Tensor tensor) {
  const GradMode guard = no_grad();
  const Shape shape = tensor.shape();
  for (int axis = 0; axis < shape.size() && tensor.numel() > max_printed; ++axis) {
    tensor = tensor.slice(axis, 0, (max_printed - 1) / shape.product(axis + 1, shape.size()) + 1);
  }
  return tensor;
}

template <Element T>
std::string first_values(const Tensor& tensor) {
  std::string text;
  const std::vector<T> values = leading_corner(tensor).to_vector<T>();
  for (std::int64_t i = 0; i < std::min(std::ssize(values), max_printed); ++i) {
    text += fmt::format("{}{}", i == 0 ? "" : ", ", T{values[static_cast<std::size_t>(i)]});
  }
  return tensor.numel() > max_printed ? text + ", ..." : text;
}

std::string values_of(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::Bool: return first_values<bool>(tensor);
    case DType::UInt8:
    case DType::Int32:
    case DType::Int64: return first_values<std::int64_t>(tensor);
    case DType::Float16:
    case DType::BFloat16:
    case DType::Float32: return first_values<float>(tensor);
    case DType::Float64: return first_values<double>(tensor);
  }
  internal_error("unknown dtype");
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return fmt::format("{}{} {{{}}}", tensor.dtype(), tensor.shape(), values_of(tensor));
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return stream << to_string(tensor); }

}  // namespace warmfuse
