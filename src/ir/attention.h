#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "ir/builder.h"

// The attention region: weights = after(softmax(before(q·kᵀ))), result = weights·v, where `before` and `after`
// are short lists of elementwise steps. A step's other operands are the region's sides: values of the scores'
// shape, usually views of something smaller, that need no gradient.
//
// Key and value may have fewer heads than the query: each then serves as many neighbouring heads of it. The gradients
// that the region gives them are still one for each head of the query.
//
// Query, key, value and gradient may be bfloat16. The scores, the real sides, the statistics and all results are then
// float32, and a back end may round the weights and their gradient to bfloat16 where it multiplies by them.
namespace warmfuse::ir {

enum class AttentionStep : std::uint8_t {
  Multiply = 1,  ///< By one side.
  Divide,
  Add,
  Keep,     ///< Sides: a condition, and the value where it is false.
  Fill,     ///< Sides: a condition, and the value where it is true.
  Causal,   ///< -inf where the key comes after the query. Only as the last step before the softmax.
  Dropout,  ///< Sides: the rate, the random numbers, and the scale of what is kept.
  Mask,     ///< Adds -inf where its side is false. Unlike `Keep`, that leaves a NaN.
};

/// What the steps are written in: nodes of a program, or steps of a kernel. Values are indices of either.
class Algebra {
 public:
  Algebra() = default;
  Algebra(const Algebra&) = delete;
  Algebra& operator=(const Algebra&) = delete;
  virtual ~Algebra() = default;

  virtual int apply(Op op, std::initializer_list<int> operands) = 0;
  virtual int constant(double value) = 0;
  virtual int side(int index) = 0;
  /// Whether the key is not after the query.
  virtual int is_past() = 0;
};

/// The attributes of an Attention or AttentionGradient node.
struct AttentionForm {
  static constexpr std::size_t max_steps = 8;
  std::vector<AttentionStep> before;
  std::vector<AttentionStep> after;
  /// Whether a row whose scores are all -inf gives zeros, and not NaN.
  bool zero_empty_rows = false;

  static AttentionForm of(const Node& node);
  Attributes attrs() const;

  bool is_causal() const { return !before.empty() && before.back() == AttentionStep::Causal; }
  int side_count() const;

  int scores(Algebra& algebra, int product) const;
  int weights(Algebra& algebra, int probabilities) const;
  /// From the gradient of the weights to that of the product. `delta` is the row's sum of result times gradient.
  int product_gradient(Algebra& algebra, int probabilities, int weights_gradient, int delta) const;
};

/// The operands of the two nodes come in this order. The sides follow.
struct AttentionOperand {
  static constexpr std::size_t query = 0;
  static constexpr std::size_t key = 1;
  static constexpr std::size_t value = 2;
  static constexpr std::size_t gradient = 3;  ///< From here on, of AttentionGradient only.
  static constexpr std::size_t statistics = 4;
  static constexpr std::size_t delta = 5;
};
std::span<const Id> sides_of(const Node& node);
/// How many heads of the query share one of the key.
std::int64_t heads_per_key(const Program& program, const Node& node);
/// Each head of `x`, so many times in a row.
Value repeat_heads(Value x, std::int64_t times);

/// The order in which the regions lay out their results: positions outside heads, as the layers around them
/// want it. It is its own inverse.
Shape heads_inside(int rank);

/// Adds an Attention node and, straight after it, its statistics. Returns the result in the order of the query.
Value attention(const AttentionForm& form, Value query, Value key, Value value, std::span<const Id> sides);
/// The derivative rule. It uses AttentionGradient, or the composition if the gradient is to have a history.
Value attention_derivative(Value result, std::size_t operand, Value grad);
/// The results of either node, computed from primitives. Its operands are nodes of `builder`.
std::vector<Value> attention_composition(Builder& builder, const Node& node);

}  // namespace warmfuse::ir
