#include "onnx/value.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "warmfuse/ops/creation.h"

namespace warmfuse::onnx {

void require_few(std::int64_t count, std::string_view what) {
  constexpr std::int64_t most = 100'000;
  if (count > most) fail("it needs {} {}, and the most is {}", count, what, most);
}

bool Known::can_hold(const Shape& shape) {
  return std::ranges::all_of(shape, [](std::int64_t size) { return size >= 0 && size <= most_elements; }) &&
         shape.numel() <= most_elements;
}

Value::Value(Known known) : known_(std::make_shared<const Known>(std::move(known))) {}

Value Value::of(Scalar number, DType dtype) {
  return Known{.dtype = dtype, .shape = {}, .elements = {encode(number, dtype)}};
}

Value Value::list(const Integers& numbers) {
  return Known{.dtype = DType::Int64, .shape = {std::ssize(numbers)}, .elements = {numbers.begin(), numbers.end()}};
}

Value Value::constant(const Tensor& tensor) {
  if (!Known::can_hold(tensor.shape())) return tensor;
  Known known{.dtype = tensor.dtype(), .shape = tensor.shape(), .elements = std::vector<Bits>(tensor.numel())};
  const std::int64_t width = size_of(known.dtype);
  std::vector<std::byte> bytes(tensor.numel() * width);
  tensor.read(known.dtype, bytes);
  for (std::size_t i = 0; i < known.elements.size(); ++i) std::memcpy(&known.elements[i], &bytes[i * width], width);
  return known;
}

Value Value::sequence(Values items) {
  if (std::ranges::any_of(items, &Value::is_sequence)) fail("a sequence cannot hold sequences");
  Value value;
  value.items_ = std::make_shared<const Values>(std::move(items));
  return value;
}

std::optional<Scalar> Value::number() const {
  return known_ && known_->elements.size() == 1 ? std::optional(known_->at(0)) : std::nullopt;
}

const Values& Value::items() const {
  if (!items_) fail("needs a sequence, and got a tensor");
  return *items_;
}

DType Value::dtype() const { return known_ ? known_->dtype : tensor().dtype(); }

Shape Value::shape() const { return known_ ? known_->shape : tensor().shape(); }

Tensor Value::tensor() const {
  if (tensor_) return Tensor(tensor_);
  if (!known_) fail("needs a tensor, and got {}", items_ ? "a sequence" : "nothing");
  const auto& [dtype, shape, elements] = *known_;
  // A number needs no memory, and kernels read it once.
  if (!elements.empty() && std::ranges::count(elements, elements[0]) == std::ssize(elements))
    return full(shape, known_->at(0), dtype);
  const std::int64_t width = size_of(dtype);
  std::vector<std::byte> bytes(elements.size() * width);
  for (std::size_t i = 0; i < elements.size(); ++i) std::memcpy(&bytes[i * width], &elements[i], width);
  return from_bytes(bytes, shape, dtype);
}

Integers Value::integers() const {
  require_few(shape().numel(), "sizes or settings");
  if (!known_) return tensor().to_vector<std::int64_t>();
  Integers numbers(known_->elements.size());
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = static_cast<std::int64_t>(encode(known_->at(i), DType::Int64));
  return numbers;
}

std::vector<double> Value::reals() const {
  require_few(shape().numel(), "sizes or settings");
  if (!known_) return tensor().to_vector<double>();
  std::vector<double> numbers(known_->elements.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = known_->at(i).real();
  return numbers;
}

Scalar Value::item() const {
  if (shape().numel() != 1) fail("needs a single number, and got {}{}", dtype(), shape());
  return is_floating(dtype()) ? Scalar(reals()[0]) : Scalar(integers()[0]);
}

}  // namespace warmfuse::onnx
