#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "onnx/graph.h"
#include "support/error.h"
#include "warmfuse/ops.h"

// What the operators in ops/ are written with. An operator's errors need not name it: the run adds the node.
namespace warmfuse::onnx {

/// The operator sets whose meaning is implemented.
inline constexpr int oldest_opset = 7;
inline constexpr int newest_opset = 29;

/// One call of a model.
struct Run {
  Values slots;
  bool training;
  /// Of all loops so far.
  std::int64_t turns = 0;

  /// The outputs of the model's graph, or of one inside it.
  Values operator()(const Graph& graph, const Values& inputs);
};

/// One node in one run. What is missing, or of another kind than the operator needs, is an error.
struct Call {
  const Node& node;
  Run& run;

  std::size_t size() const { return node.inputs.size(); }
  bool has(std::size_t input) const { return input < size() && node.inputs[input] != no_slot; }
  bool wants(std::size_t output) const { return output < node.outputs.size() && node.outputs[output] != no_slot; }

  const Value& value(std::size_t input) const;
  /// All from `first` on.
  Values values(std::size_t first = 0) const;
  Tensor operator[](std::size_t input) const;
  /// Undefined if it is left out.
  Tensor optional(std::size_t input) const;
  /// In float32 if it has 16 bits. For an operator of several steps, which could overflow on the way to its result.
  Tensor wide(std::size_t input) const;

  // Attributes.

  std::int64_t integer(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  bool flag(std::string_view name, bool otherwise = false) const { return integer(name, otherwise ? 1 : 0) != 0; }
  double real(std::string_view name, double otherwise) const;
  std::string_view text(std::string_view name, std::string_view otherwise = {}) const;
  Integers integers(std::string_view name, const Integers& otherwise = {}) const;
  DType dtype(std::string_view name, std::optional<DType> otherwise = {}) const;
  const Graph& graph(std::string_view name) const;
  /// The attribute "axis", counted from the front of `rank` axes.
  std::int64_t axis(std::int64_t rank, std::optional<std::int64_t> otherwise = {}) const;
  /// What is an attribute in early operator sets, and an input in later ones. Empty if it is neither.
  Integers list(std::string_view name, std::size_t input) const;
};

/// `axis`, counted from the front.
std::int64_t axis_among(std::int64_t axis, std::int64_t rank);
/// The same for several that must differ.
Shape axes_among(const Integers& axes, std::int64_t rank);
/// From `first` to the last of `rank` axes.
Dims axes_from(std::int64_t first, int rank);
/// Throws unless `x` has from `least` to `most` dimensions.
void require_rank(std::string_view what, const Shape& x, int least, int most);

/// The greatest value of `dtype`, or the least; infinite if it is floating.
Scalar extreme_of(DType dtype, bool greatest);

/// The elements of `list` along one of `rank` axes.
Tensor along_axis(const Tensor& list, std::int64_t axis, int rank);
/// A negative width crops.
Tensor padded_axis(const Tensor& x, std::int64_t axis, std::int64_t before, std::int64_t after, Scalar filling);

/// A node's results. It may give more than the node asks for.
struct Outputs {
  Outputs(const Tensor& one);
  Outputs(Value one);
  Outputs(std::initializer_list<Value> several);
  Outputs(Values several);
  ~Outputs();

  Values values;
};

struct Operator {
  std::string_view type;
  Outputs (*run)(const Call& call);
  /// Those that it knows, with spaces between. "mode=a|b" also lists the texts that it knows.
  std::string_view attributes = {};
  /// A bit for each input that is a setting, such as a bound, and so is never a weight.
  unsigned settings = 0;
};

constexpr unsigned inputs_from(int first) { return ~0U << first; }

// The tables of ops/.
std::span<const Operator> elementwise_operators();
std::span<const Operator> layout_operators();
std::span<const Operator> indexing_operators();
std::span<const Operator> reduction_operators();
std::span<const Operator> layer_operators();
std::span<const Operator> softmax_operators();
std::span<const Operator> attention_operators();
std::span<const Operator> window_operators();
std::span<const Operator> resize_operators();
std::span<const Operator> recurrent_operators();
std::span<const Operator> control_operators();

/// Null if there is none.
const Operator* operator_named(std::string_view type);
/// Sets the node's operator, or else adds to `lacking` what it would need, in a user's words.
void bind_operator(Node& node, std::set<std::string>& lacking);

/// Softmax, with zeros for a row of -inf. No file names it.
extern const Operator guarded_softmax;

}  // namespace warmfuse::onnx
