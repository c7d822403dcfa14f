#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "ir/op.h"
#include "support/element.h"
#include "warmfuse/tensor.h"

// What flows along a graph's edges. Graphs compute shapes with the same operators as data. So a few numbers that depend
// on no data are kept on the host, where they can be a size without anything being run.
namespace warmfuse::onnx {

using Integers = std::vector<std::int64_t>;

/// Throws if there are too many of `what`, each of which takes memory or an op on the host. A few bytes of a file can
/// ask for any number.
void require_few(std::int64_t count, std::string_view what);

/// Elements on the host, in row-major order.
struct Known {
  /// Enough for any list of sizes, pads or bounds.
  static constexpr std::int64_t most_elements = 64;
  static bool can_hold(const Shape& shape);

  DType dtype;
  Shape shape;
  std::vector<Bits> elements;

  Scalar at(std::size_t position) const { return decode(elements[position], dtype); }
};

class Value;
using Values = std::vector<Value>;

/// A tensor, known elements, or a sequence of values; or nothing, for an input that is left out.
class Value {
 public:
  Value() = default;
  Value(const Tensor& tensor) : tensor_(tensor.impl()) {}
  Value(Known known);
  static Value of(Scalar number, DType dtype);
  static Value list(const Integers& numbers);
  /// Known if it is small. `tensor` is on the CPU, and nobody changes it.
  static Value constant(const Tensor& tensor);
  static Value sequence(Values items);

  bool defined() const { return tensor_ || known_ || items_; }
  /// Null unless it is.
  const Known* known() const { return known_.get(); }
  /// The element, if it is known to have just one.
  std::optional<Scalar> number() const;
  bool is_sequence() const { return items_ != nullptr; }
  const Values& items() const;

  // These throw for a sequence.

  DType dtype() const;
  Shape shape() const;
  int dim() const { return shape().size(); }
  Tensor tensor() const;
  /// Unless the elements are known, these run what has been recorded.
  Integers integers() const;
  std::vector<double> reals() const;
  /// The only element.
  Scalar item() const;

 private:
  /// Not a handle, as assigning to one tells the captures that have used its tensor.
  std::shared_ptr<detail::TensorImpl> tensor_;
  std::shared_ptr<const Known> known_;
  std::shared_ptr<const Values> items_;
};

// Each of these works on the host if its operands are known and its result is small, and otherwise records an op.
// Axes count from the front, and have been checked.

/// One of Neg, Abs, Floor and Sqrt.
Value apply(ir::Op op, const Value& x);
/// Arithmetic, logic or a comparison. The operands broadcast.
Value apply(ir::Op op, const Value& a, const Value& b);
Value converted(const Value& x, DType dtype);
Value chosen(const Value& condition, const Value& a, const Value& b);

Value reshaped(const Value& x, const Shape& shape);
Value permuted(const Value& x, const Shape& order);
Value expanded(const Value& x, const Shape& shape);
/// `count` elements, all of which exist. The step may be negative.
Value sliced(const Value& x, std::int64_t axis, std::int64_t start, std::int64_t count, std::int64_t step = 1);
/// The same for one position, whose axis is dropped.
Value selected(const Value& x, std::int64_t axis, std::int64_t position);
Value joined(const Values& parts, std::int64_t axis);
/// Along a new axis.
Value stacked(const Values& parts, std::int64_t axis);
/// The positions of `axis` that `indices` name. A negative one counts from the end.
Value taken(const Value& x, std::int64_t axis, const Value& indices);

/// `indices` as i64, with `size` added to the negative ones.
Tensor from_the_front(const Tensor& indices, std::int64_t size);

}  // namespace warmfuse::onnx
