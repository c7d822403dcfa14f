#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ir/program.h"
#include "ir/scan.h"
#include "onnx/graph.h"

namespace warmfuse::onnx {

/// A value of a program in a graph. ONNX broadcasts by itself, so an axis along which it repeats may have size 1.
struct Held {
  Slot slot = no_slot;
  Shape shape = {};
};

/// Appends the ONNX nodes for a program's primitives to a graph.
class Translator {
 public:
  /// `contents` gives out the slots and takes the constants, also for a graph inside its own.
  Translator(Contents& contents, Graph& graph, std::span<const Bits> scalars)
      : contents_(contents), graph_(graph), scalars_(scalars) {}

  /// The whole values of `wanted`, from those of all the program's inputs.
  std::vector<Slot> translate(const ir::Program& program, std::span<const Slot> inputs, std::span<const ir::Id> wanted);
  /// Makes `value` an output of the graph.
  void add_output(Slot value, DType dtype, const Shape& shape, std::string name = {});

 private:
  Slot add(std::string type, std::vector<Slot> inputs, std::vector<Attribute> attributes = {});
  Slot constant(const Value& value);
  Slot list(const Shape& numbers);
  Slot whole(const Held& value, const Shape& shape);
  Slot reshape_to(Slot x, const Shape& shape);
  Slot transposed(Slot x, const Shape& order);
  Slot cast_to(Slot x, DType dtype);
  Slot part(Slot x, std::int64_t axis, std::int64_t start, std::int64_t count, std::int64_t step = 1);
  Slot positions(std::int64_t count);

  Held translate(const ir::Program& program, const ir::Node& node, const ir::PerNode<Held>& held);
  /// `operand` is the dtype of the last of `x`.
  Slot elementwise(const ir::Node& node, DType operand, const std::vector<Slot>& x);
  Slot convolution(const ir::Program& program, const ir::Node& node, Slot image, Slot weight);
  /// One value for each of the nodes that take from the scan.
  std::vector<Slot> scan(const ir::Program& program, const ir::ScanUse& use, const std::vector<Slot>& operands);

  Contents& contents_;
  Graph& graph_;
  std::span<const Bits> scalars_;
  /// By dtype, shape and elements.
  std::map<std::vector<Bits>, Slot> constants_;
};

}  // namespace warmfuse::onnx
