#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <span>

#include "random/program.h"
#include "support/error.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {

/// An op with its source text, in which the operands are v[0], v[1], ...
struct Form {
  const char* text;
  Tensor (*apply)(const Tensors& v);
};
#define FORM(...)                                                        \
  Form {                                                                 \
    #__VA_ARGS__, [](const Tensors& v) -> Tensor { return __VA_ARGS__; } \
  }

/// Grows a RandomProgram one op at a time. The oracle runs each new op, so that one which is unfit can be dropped.
class Generator {
 public:
  Generator(std::uint64_t seed, std::int64_t most_elements);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  virtual ~Generator() = default;

 protected:
  using Id = RandomProgram::Id;
  using Apply = std::function<Tensor(const Tensors&)>;

  /// A new input of the kind that the program computes with.
  virtual Id input(const Shape& shape, bool is_parameter) = 0;
  /// Whether an op with that result may stay.
  virtual bool suits(const Tensor& result) = 0;

  // Draws. The standard's distributions differ between libraries, so these use the engine alone.

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <class Items>
  typename Items::value_type pick(const Items& items) {
    return items[static_cast<std::size_t>(between(0, std::ssize(items) - 1))];
  }
  std::int64_t random_size() { return pick(sizes_); }
  Shape random_shape(std::int64_t rank);
  /// The last axis half of the time, as in real models.
  std::int64_t random_axis(Id x) { return chance(40) ? rank(x) - 1 : between(0, rank(x) - 1); }
  Shape random_axes(Id x);
  /// Mostly a recent value, so that chains form.
  Id random_value() { return chance(65) ? latest() : pick(usable_); }

  // Values.

  /// What the oracle made of a value.
  const Tensor& result(Id id) const { return program_.values[id].result; }
  Shape shape(Id id) const { return result(id).shape(); }
  int rank(Id id) const { return result(id).dim(); }
  Id latest() const { return usable_.back(); }
  bool fits(std::int64_t elements) const { return elements <= most_elements_; }

  /// `draw` gives the elements for a shape. Inputs that are not parameters may be strided.
  Id add_input(const Shape& wanted, bool is_parameter, const std::function<Tensor(const Shape&)>& draw);
  Id index_input(const Shape& wanted, std::int64_t bound);
  /// An earlier value of that shape, or else a new input.
  Id partner(const Shape& wanted);
  /// A value that broadcasts against `x`.
  Id broadcast_partner(Id x);
  /// Returns whether the op was kept. Ops are tried on any dtype and shape, and one that does not apply must say so by
  /// an Error.
  bool add(std::string text, const std::vector<Id>& operands, const Apply& apply);
  bool add(const Form& form, const std::vector<Id>& operands) { return add(form.text, operands, form.apply); }
  /// An op for which the oracle runs `stand_in`.
  void add_with_stand_in(std::string text, const std::vector<Id>& operands, const Apply& apply, const Apply& stand_in);
  /// No later op will read the latest value.
  void seal() { usable_.pop_back(); }
  /// Whatever nothing uses becomes an output, and so do a few values that are also used.
  RandomProgram finish();

  /// An op that only moves elements: a view, a join, a gather or an assignment. `x` must have a dimension.
  void rearrange(Id x);

  // For smooth programs. These too need a dimension.

  void convolve(Id x);
  void multiply_groups(Id x);
  void recur(Id x);
  void classify(Id x);

  RandomProgram program_;

 private:
  struct View {
    std::string text;
    std::vector<std::function<Tensor(const Tensor&)>> steps;

    Tensor of(const Tensor& base) const;
  };

  View random_view(const Shape& base);
  Shape shuffled(Shape items);
  Shape random_order(int rank);
  Id keep(RandomProgram::Value value, bool usable);
  Id partner(const std::function<bool(const Shape&)>& matches, const Shape& fresh);

  void regroup(Id x);
  void reorder(Id x);
  void stretch(Id x);
  void cut(Id x);
  void join(Id x);
  void look_up(Id x);
  void overwrite(Id x);
  void move_elements(Id x);
  void write_through_views(Id x);

  std::mt19937_64 engine_;
  std::array<std::int64_t, 4> sizes_{};
  std::int64_t most_elements_ = 0;
  /// How many ops read each value.
  std::vector<int> uses_;
  std::vector<Id> usable_;
};

/// Training steps in one floating dtype, with derivatives. Values stay moderate and away from the jumps of the ops, so
/// that rounding cannot change a result by much.
RandomProgram smooth_program(std::uint64_t seed, std::int64_t most_elements);
/// Programs that mix all dtypes and special values. Only their last ops may round, so the rest must match bit for bit.
RandomProgram exact_program(std::uint64_t seed, std::int64_t most_elements);

}  // namespace warmfuse::test
