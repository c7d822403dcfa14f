#include "warmfuse/shape.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ostream>

#include "support/error.h"

namespace warmfuse {

Shape Shape::filled(int count, std::int64_t value) {
  Shape result;
  for (int i = 0; i < count; ++i) result.push_back(value);
  return result;
}

Shape Shape::with(std::int64_t index, std::int64_t value) const {
  Shape result = *this;
  result[index] = value;
  return result;
}

Shape Shape::inserted(std::int64_t index, std::int64_t value) const {
  Shape result = *this;
  result.push_back(value);
  std::rotate(result.begin() + position(index), result.end() - 1, result.end());
  return result;
}

Shape Shape::erased(std::int64_t index) const {
  Shape result;
  for (int i = 0; i < size_; ++i) {
    if (i != position(index)) result.push_back((*this)[i]);
  }
  return result;
}

void Shape::throw_too_long() { fail("shape: a tensor has at most {} dimensions", max_rank); }

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape.begin(), shape.end(), ", ")); }

std::ostream& operator<<(std::ostream& stream, const Shape& shape) { return stream << to_string(shape); }

}  // namespace warmfuse
