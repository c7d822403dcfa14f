#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace warmfuse {

/// The most dimensions that a tensor can have.
inline constexpr int max_rank = 8;

/// A short list of integers, one per dimension: sizes, strides or axes. It never allocates.
class Shape {
 public:
  /// No values, which is the shape of a 0-d tensor; or the given ones.
  Shape() = default;
  Shape(std::initializer_list<std::int64_t> values) : Shape(std::span(values.begin(), values.size())) {}
  Shape(const std::vector<std::int64_t>& values) : Shape(std::span(values)) {}
  explicit Shape(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  /// `count` copies of `value`.
  static Shape filled(int count, std::int64_t value);

  // As in a standard container.
  int size() const { return size_; }                                  ///< The number of values.
  bool empty() const { return size_ == 0; }                           ///< Whether there are none.
  std::int64_t* begin() { return values_.data(); }                    ///< Where the values start.
  std::int64_t* end() { return values_.data() + size_; }              ///< Where they end.
  const std::int64_t* begin() const { return values_.data(); }        ///< Where the values start.
  const std::int64_t* end() const { return values_.data() + size_; }  ///< Where they end.
  std::int64_t back() const { return begin()[size_ - 1]; }            ///< The last value.
  /// A negative index counts from the end. The range is not checked, as it is by `Tensor::size`.
  std::int64_t& operator[](std::int64_t index) { return begin()[position(index)]; }
  std::int64_t operator[](std::int64_t index) const { return begin()[position(index)]; }

  /// Appends a value; throws past `max_rank`.
  void push_back(std::int64_t value) {
    if (size_ == max_rank) throw_too_long();
    begin()[size_++] = value;
  }

  /// A copy with the value at `index` replaced.
  Shape with(std::int64_t index, std::int64_t value) const;
  /// A copy with `value` inserted before `index`.
  Shape inserted(std::int64_t index, std::int64_t value) const;
  /// A copy without the value at `index`.
  Shape erased(std::int64_t index) const;

  /// The product of the values in [first, last), which count from the start.
  std::int64_t product(std::int64_t first, std::int64_t last) const {
    std::int64_t result = 1;
    for (std::int64_t i = first; i < last; ++i) result *= begin()[i];
    return result;
  }
  /// The product of all values.
  std::int64_t numel() const { return product(0, size_); }

  friend bool operator==(const Shape& a, const Shape& b) {
    int same = 0;  // A loop, as std::equal would call memcmp for a few words.
    while (same < a.size_ && a[same] == b[same]) ++same;
    return same == a.size_ && same == b.size_;
  }

 private:
  std::int64_t position(std::int64_t index) const { return index < 0 ? index + size_ : index; }
  [[noreturn]] static void throw_too_long();

  std::array<std::int64_t, max_rank> values_{};
  int size_ = 0;
};

/// Formats as "[2, 3]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

/// The dimensions that a reduction runs over: one, several, or (when empty) all. Negative ones count from the end.
struct Dims : Shape {
  Dims() = default;
  Dims(std::int64_t dim) : Shape{dim} {}
  Dims(std::initializer_list<std::int64_t> dims) : Shape(dims) {}
  Dims(const Shape& dims) : Shape(dims) {}
};

}  // namespace warmfuse

#pragma GCC visibility pop
