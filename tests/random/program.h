#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "warmfuse/tensor.h"

namespace warmfuse::test {

/// A made-up training step over the public ops: a forward pass, perhaps its derivatives, perhaps an update.
struct RandomProgram {
  using Id = std::size_t;

  /// How an input lies in memory.
  enum class Layout : std::uint8_t { Dense, ColumnMajor, Offset, Stepped };

  /// An input, or an op on earlier values.
  struct Value {
    std::string text;
    /// The input's elements, or what the oracle made of the op.
    Tensor result;
    bool is_parameter = false;
    Layout layout = Layout::Dense;
    /// Empty for an input.
    std::function<Tensor(const Tensors&)> apply = {};
    std::vector<Id> operands = {};
    /// Whether `apply` reads a tensor's value, which ends a segment.
    bool reads = false;
    /// In an exact program: whether this value need only be close.
    bool rounds = false;
    /// In a smooth program: whether the op would jump at other operands.
    bool jumps = false;
    /// Whether the oracle runs other ops in its place.
    bool has_stand_in = false;
  };

  /// Where the ops run. The plain forms are what the others stand for, and have no sub-program or transform.
  enum class Nesting : std::uint8_t { None, PlainCall, Call, PlainLoop, Scan, PlainMap, Map, Examples };

  std::uint64_t seed = 0;
  Nesting nesting = Nesting::None;
  /// Whether results must have the oracle's bits. If not, all reals have `dtype`.
  bool exact = false;
  DType dtype = DType::Float32;
  std::vector<Value> values;
  std::vector<Id> outputs;
  /// How many times a loss of the outputs is differentiated by the parameters.
  int order = 0;
  /// Whether the parameters are then changed in place.
  bool updates = false;

  /// The values that the outputs need, in order.
  std::vector<Id> live_values() const;
  /// The inputs among those, on the default device. With `precise`, reals are float64.
  Tensors make_inputs(bool precise = false) const;
  /// The outputs of the ops, run once.
  Tensors run_ops(const Tensors& inputs) const;
  /// Those of the ops in their nesting.
  Tensors forward(const Tensors& inputs) const;
  /// The same program in its plain form.
  RandomProgram flattened() const;
  /// Differentiates and updates. Returns `results`, the gradients, and views of the parameters from before the update.
  Tensors finish(const Tensors& inputs, Tensors results) const;
  /// Whether a live value has that mark.
  bool any(bool Value::* mark) const;
  bool draws_numbers() const;
  std::string to_string() const;
};

/// The same program for the same arguments, everywhere. No op's result has more than `most_elements`.
RandomProgram generate_program(std::uint64_t seed, std::int64_t most_elements = 100000);

}  // namespace warmfuse::test
