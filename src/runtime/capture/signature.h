#pragma once

#include <string>
#include <utility>
#include <vector>

#include "runtime/tensor/tensor_impl.h"

namespace warmfuse::runtime {

/// What a traced function takes and changes. The names are empty until `give_names`.
struct Signature {
  enum class Kind : std::uint8_t {
    Argument,
    State,  ///< A tensor from before the call that the function reaches by itself, or the gradient of one.
    Data,   ///< Numbers from the host, of which the function made a tensor.
  };
  struct Input {
    Kind kind = Kind::Data;
    /// An argument's position.
    int argument = -1;
    /// The state, or the argument's stand-in.
    TensorPtr tensor = {};
    /// Whether it is just what `tensor` shows of its storage. Otherwise it is the whole storage.
    bool of_view = false;
    std::string name = {};
  };
  /// Of the whole storage of `tensor`, or else of its `grad()` slot.
  struct Write {
    TensorPtr tensor;
    bool of_gradient = false;
    /// A storage's place among those that became pending.
    std::size_t order = 0;
    /// From `trace_function`: which of the program's outputs is written. A slot that is emptied has none.
    int output = -1;
    std::string name = {};
  };
  /// A node at which gradients leave the program, for the history of `tensor`.
  struct Source {
    ir::Id value;
    Edge edge;
    TensorPtr tensor;
  };

  /// One for each Input node, in order. An argument that nothing reads has none.
  std::vector<Input> inputs;
  /// All that the function has read, written or viewed, other than its arguments.
  std::vector<TensorPtr> state;
  std::vector<Write> writes;
  std::vector<Source> sources;
  /// One name for each tensor that the function returns.
  std::vector<std::string> outputs;
};

struct Names {
  std::vector<std::string> arguments = {};
  /// Such as a module's `named_parameters()`.
  std::vector<std::pair<std::string, Tensor>> state = {};
  std::vector<std::string> outputs = {};
};
/// A gradient is named after its owner, as in "weight.grad", and what `names` leaves out gets a number, as in
/// "state_2". A write has the name of the input that it replaces. Throws if `names` has one twice.
void give_names(Signature& signature, const Names& names);

}  // namespace warmfuse::runtime
