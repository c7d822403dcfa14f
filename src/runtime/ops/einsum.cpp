// Einstein's notation. Each dimension has a label, and two operands at a time are laid out as matrices and multiplied.

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <string>
#include <vector>

#include "runtime/ops/common.h"
#include "runtime/ops/lines.h"
#include "runtime/ops/matmul.h"
#include "support/text.h"
#include "warmfuse/ops/arrangement.h"
#include "warmfuse/ops/layout.h"
#include "warmfuse/ops/products.h"

namespace warmfuse {

using namespace ops;

namespace {

// The dimensions of an ellipsis have the first labels, with its last one at max_rank - 1. The letters follow.
constexpr int label_count = max_rank + 2 * 26;
/// A bit for each label.
using LabelSet = std::uint64_t;

LabelSet label_bit(std::int64_t label) { return LabelSet{1} << label; }

LabelSet label_set(const Shape& labels) {
  LabelSet set = 0;
  for (const std::int64_t label : labels) set |= label_bit(label);
  return set;
}

Shape labels_in(const Shape& labels, LabelSet set) {
  Shape kept;
  for (const std::int64_t label : labels) {
    if ((set & label_bit(label)) != 0) kept.push_back(label);
  }
  return kept;
}

Shape followed_by(Shape first, const Shape& second) {
  for (const std::int64_t value : second) first.push_back(value);
  return first;
}

/// Where each of `wanted` is in `labels`.
Shape places_of(const Shape& wanted, const Shape& labels) {
  Shape places;
  for (const std::int64_t label : wanted) places.push_back(std::ranges::find(labels, label) - labels.begin());
  return places;
}

/// The sum of the products of labelled values.
class Contraction {
 public:
  Contraction(std::string_view op, const Shape& output) : op_(op), output_(output) { sizes_.fill(1); }

  /// No label comes twice in one factor.
  void add(const Tensor& factor, const Shape& labels) {
    const Value value = value_of(op_, factor);
    for (int axis = 0; axis < labels.size(); ++axis) {
      const std::int64_t own = value.shape()[axis];
      std::int64_t& size = sizes_.at(labels[axis]);
      if (own != size && own != 1 && size != 1)
        fail("{}: dimension {} of operand {}, which is {}, must have the size {}", op_, axis, terms_.size(),
             value.shape(), size);
      if (own != 1) size = own;
    }
    terms_.push_back({.value = value, .labels = labels});
  }

  /// Unless it `keeps_dtype`, integers that are summed within one factor give int64: a mask is counted, and bytes do
  /// not wrap. In PyTorch, tensordot keeps it and einsum does not.
  Value result(bool keeps_dtype) {
    for (Term& term : terms_) drop_broadcasts(term);
    for (std::size_t i = 0; i < terms_.size(); ++i) sum_out(terms_[i], needed_beside(i, i), keeps_dtype);
    while (terms_.size() > 1) {
      const auto [first, second] = best_pair();
      terms_[first] = product(terms_[first], terms_[second], needed_beside(first, second));
      terms_.erase(terms_.begin() + static_cast<std::ptrdiff_t>(second));
    }
    return arranged(terms_[0], output_);
  }

 private:
  struct Term {
    Value value;
    Shape labels;
  };

  Shape sizes_of(Shape labels) const {
    for (std::int64_t& label : labels) label = sizes_.at(label);
    return labels;
  }

  double elements_of(LabelSet set) const {
    double count = 1;
    for (int label = 0; label < label_count; ++label) count *= (set & label_bit(label)) != 0 ? sizes_.at(label) : 1;
    return count;
  }

  /// With a dimension for each of `labels`, which include the term's own, and size 1 for the others.
  static Value arranged(const Term& term, const Shape& labels) {
    const Shape shape = term.value.shape();
    Shape sizes = places_of(labels, term.labels);
    for (std::int64_t& place : sizes) place = place < shape.size() ? shape[place] : 1;
    return reshape(permute(term.value, places_of(labels_in(labels, label_set(term.labels)), term.labels)), sizes);
  }

  void drop_broadcasts(Term& term) const {
    for (int axis = term.labels.size() - 1; axis >= 0; --axis) {
      if (term.value.shape()[axis] != sizes_.at(term.labels[axis]))
        term = {.value = reshape(term.value, term.value.shape().erased(axis)), .labels = term.labels.erased(axis)};
    }
  }

  LabelSet needed_beside(std::size_t first, std::size_t second) const {
    LabelSet needed = label_set(output_);
    for (std::size_t i = 0; i < terms_.size(); ++i)
      needed |= i == first || i == second ? 0 : label_set(terms_[i].labels);
    return needed;
  }

  static void sum_out(Term& term, LabelSet needed, bool keeps_dtype) {
    const Shape axes = places_of(labels_in(term.labels, ~needed), term.labels);
    if (axes.empty()) return;
    const Value x = keeps_dtype || is_floating(term.value.dtype()) ? term.value : cast(term.value, DType::Int64);
    term = {.value = reshape(reduce(Op::Sum, x, axes), reduced_shape(x.shape(), axes, false)),
            .labels = labels_in(term.labels, needed)};
  }

  /// Of the pairs that share a label, the one whose product frees the most elements.
  std::pair<std::size_t, std::size_t> best_pair() const {
    constexpr std::size_t most_searched = 16;
    std::pair<std::size_t, std::size_t> best = {0, 1};
    double least_growth = infinity;
    for (std::size_t second = 1; terms_.size() > 2 && second < std::min(terms_.size(), most_searched); ++second) {
      for (std::size_t first = 0; first < second; ++first) {
        const LabelSet a = label_set(terms_[first].labels);
        const LabelSet b = label_set(terms_[second].labels);
        const double growth = elements_of((a | b) & needed_beside(first, second)) - elements_of(a) - elements_of(b);
        if ((a & b) == 0 || growth >= least_growth) continue;
        least_growth = growth;
        best = {first, second};
      }
    }
    return best;
  }

  Term elementwise(const Term& a, const Term& b, DType dtype) const {
    const Shape labels = followed_by(a.labels, labels_in(b.labels, ~label_set(a.labels)));
    const Shape sizes = sizes_of(labels);
    check_shape(op_, sizes);
    const Value x = broadcast(cast(arranged(a, labels), widened(dtype)), sizes);
    const Value y = broadcast(cast(arranged(b, labels), widened(dtype)), sizes);
    return {.value = call(dtype == DType::Bool ? Op::And : Op::Mul, x, y), .labels = labels};
  }

  Term product(const Term& a, const Term& b, LabelSet needed) const {
    const LabelSet shared = label_set(a.labels) & label_set(b.labels);
    const Shape summed = labels_in(a.labels, shared & ~needed);
    const Shape rows = labels_in(a.labels, ~shared);
    const Shape columns = labels_in(b.labels, ~shared);
    if (!summed.empty()) check_factors(op_, a.value, b.value);
    const DType dtype = promote_types(a.value.dtype(), b.value.dtype());
    const bool is_loop = summed.empty() || (rows.empty() && columns.empty());
    const int rank = std::popcount(label_set(a.labels) | label_set(b.labels)) - (is_loop ? 0 : summed.size());
    if (rank > max_rank) fail("{}: a product on the way has {} dimensions, and the most is {}", op_, rank, max_rank);
    if (is_loop) {  // It fuses with its neighbours.
      Term terms = elementwise(a, b, dtype);
      sum_out(terms, needed, true);
      return {.value = cast(terms.value, dtype), .labels = terms.labels};
    }
    // The order that needs no transpose of the result.
    if (!rows.empty() && !columns.empty() && places_of({columns[0]}, output_)[0] < places_of({rows[0]}, output_)[0])
      return product(b, a, needed);

    const Shape batch = labels_in(a.labels, shared & needed);
    const Shape stack = batch.size() + 2 <= max_rank ? sizes_of(batch) : Shape{sizes_of(batch).numel()};
    const auto as_matrices = [&](const Term& term, const Shape& down, const Shape& across) {
      const Value laid_out = arranged(term, followed_by(followed_by(batch, down), across));
      return reshape(laid_out, followed_by(stack, {sizes_of(down).numel(), sizes_of(across).numel()}));
    };
    const Value left = as_matrices(a, rows, summed);
    const bool is_transposed = !columns.empty() && b.labels.back() != columns.back();
    const Value right = is_transposed ? transpose(as_matrices(b, columns, summed)) : as_matrices(b, summed, columns);
    const Shape labels = followed_by(followed_by(batch, rows), columns);
    return {.value = reshape(cast(multiply(op_, left, right), dtype), sizes_of(labels)), .labels = labels};
  }

  std::string_view op_;
  Shape output_;
  std::array<std::int64_t, label_count> sizes_{};
  std::vector<Term> terms_;
};

/// How many dimensions the letters of `subscripts` name.
int count_letters(std::string_view subscripts) {
  return static_cast<int>(std::ssize(subscripts) - std::ranges::count(subscripts, '.'));
}

void add_label(Shape& labels, int label) {
  if (labels.size() == max_rank) fail("einsum: an operand or the result has more than {} dimensions", max_rank);
  labels.push_back(label);
}

/// The labels of one operand, or of the result. An ellipsis stands for `hidden` dimensions.
Shape parse_subscripts(std::string_view subscripts, int hidden) {
  const std::size_t ellipsis = subscripts.find("...");
  Shape labels;
  for (std::size_t i = 0; i < subscripts.size(); ++i) {
    const char letter = subscripts[i];
    if (i == ellipsis) {
      for (int label = max_rank - hidden; label < max_rank; ++label) add_label(labels, label);
      i += 2;
    } else if (letter >= 'A' && letter <= 'Z') {
      add_label(labels, max_rank + letter - 'A');
    } else if (letter >= 'a' && letter <= 'z') {
      add_label(labels, max_rank + 26 + letter - 'a');
    } else {
      fail(R"(einsum: "{}" may hold only the letters a to z and A to Z, and one "...")", excerpt(subscripts));
    }
  }
  return labels;
}

struct Equation {
  Equation(std::string_view written, const Tensors& operands) {
    std::string text(written);
    std::erase(text, ' ');
    const std::size_t arrow = text.find("->");
    std::string_view rest = std::string_view(text).substr(0, arrow);
    if (std::ranges::count(rest, ',') + 1 != std::ssize(operands))
      fail(R"(einsum: "{}" is for {} operands, and there are {})", excerpt(written), std::ranges::count(rest, ',') + 1,
           operands.size());
    int most_hidden = 0;
    for (const Tensor& operand : operands) {
      const std::string_view own = rest.substr(0, rest.find(','));
      rest.remove_prefix(std::min(own.size() + 1, rest.size()));
      const int hidden = std::max(shape_of("einsum", operand).size() - count_letters(own), 0);
      if (inputs.emplace_back(parse_subscripts(own, hidden)).size() != operand.dim())
        fail(R"(einsum: "{}" does not fit operand {}, which is {})", excerpt(own), inputs.size() - 1, operand.shape());
      most_hidden = std::max(most_hidden, hidden);
    }
    std::array<int, label_count> uses{};
    for (const Shape& labels : inputs) {
      for (const std::int64_t label : labels) ++uses.at(label);
    }
    output = parse_subscripts(arrow == std::string::npos ? "..." : text.substr(arrow + 2), most_hidden);
    for (int label = max_rank; arrow == std::string::npos && label < label_count; ++label) {
      if (uses.at(label) == 1) add_label(output, label);
    }
    for (const std::int64_t label : output) {
      if (uses.at(label) == 0 || std::ranges::count(output, label) > 1)
        fail(R"(einsum: each letter of the result of "{}" must come once, and be in an operand)", excerpt(written));
    }
  }

  std::vector<Shape> inputs;
  Shape output;
};

/// The view of `x` in which dimensions with one label have become their diagonal. It updates `labels`.
Tensor without_repeats(const Tensor& x, Shape& labels) {
  for (int second = 1; second < labels.size(); ++second) {
    const std::int64_t first = places_of({labels[second]}, labels)[0];
    if (first == second) continue;
    if (x.size(first) != x.size(second))
      fail("einsum: one letter names dimensions of the sizes {} and {}", x.size(first), x.size(second));
    labels = followed_by(labels.erased(second).erased(first), {labels[second]});
    return without_repeats(diagonal(x, 0, first, second), labels);
  }
  return x;
}

}  // namespace

Tensor einsum(std::string_view equation, const Tensors& operands) {
  Equation parsed(equation, operands);
  return record([&] {
    Tensors factors;
    LabelSet seen = 0;
    bool multiplies_matrices = false;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      factors.push_back(without_repeats(operands[i], parsed.inputs[i]));
      multiplies_matrices |= (seen & label_set(parsed.inputs[i]) & ~label_set(parsed.output)) != 0;
      seen |= label_set(parsed.inputs[i]);
    }
    if (factors.size() == 1 && seen == label_set(parsed.output))
      return permute(factors[0], places_of(parsed.output, parsed.inputs[0]));  // A view, as in PyTorch.
    Contraction contraction("einsum", parsed.output);
    for (std::size_t i = 0; i < factors.size(); ++i)
      contraction.add(multiplies_matrices ? autocast_down(factors[i]) : factors[i], parsed.inputs[i]);
    return tensor_of(contraction.result(false));
  });
}

Tensor tensordot(const Tensor& a, const Tensor& b, const Shape& dims_a, const Shape& dims_b) {
  constexpr std::string_view op = "tensordot";
  if (dims_a.size() != dims_b.size()) fail("{}: cannot pair the dimensions {} with {}", op, dims_a, dims_b);
  const Shape left = axes_of(op, shape_of(op, a), {});
  Shape right = shape_of(op, b);
  std::iota(right.begin(), right.end(), max_rank);
  axes_of(op, a.shape(), dims_a);  // These refuse repeats.
  axes_of(op, b.shape(), dims_b);
  for (int i = 0; i < dims_a.size(); ++i) right[axis_of(op, b.shape(), dims_b[i])] = axis_of(op, a.shape(), dims_a[i]);
  return compute([&] {
    Contraction contraction(op, followed_by(labels_in(left, ~label_set(right)), labels_in(right, ~label_set(left))));
    contraction.add(autocast_down(a), left);
    contraction.add(autocast_down(b), right);
    return contraction.result(true);
  });
}

Tensor tensordot(const Tensor& a, const Tensor& b, std::int64_t dims) {
  if (dims < 0 || dims > std::min(shape_of("tensordot", a).size(), shape_of("tensordot", b).size()))
    fail("tensordot: cannot sum over {} dimensions of {} and {}", dims, a.shape(), b.shape());
  Shape last = Shape::filled(static_cast<int>(dims), 0);
  Shape first = last;
  std::iota(last.begin(), last.end(), -dims);
  std::iota(first.begin(), first.end(), 0);
  return tensordot(a, b, last, first);
}

}  // namespace warmfuse
