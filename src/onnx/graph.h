#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/value.h"
#include "support/function_ref.h"

// An ONNX graph as plain data. Only file/ knows of protobuf.
namespace warmfuse::onnx {

/// A value's place in a run's table. All the graphs of a model share one.
using Slot = int;
inline constexpr Slot no_slot = -1;

struct Graph;
struct Operator;

struct Attribute {
  enum class Kind : std::uint8_t { Integer, IntegerList, Reals, Texts, Tensor, Graph };

  std::string name;
  Kind kind = Kind::Integer;
  Integers integers = {};
  std::vector<double> reals = {};
  std::vector<std::string> texts = {};
  Value tensor = {};
  std::shared_ptr<Graph> graph = {};
};

struct Node {
  std::string type;
  /// An input or an output that is left out is `no_slot`.
  std::vector<Slot> inputs = {};
  std::vector<Slot> outputs = {};
  std::vector<Attribute> attributes = {};
  std::string name = {};
  const Operator* op = nullptr;
  int opset = 0;
  /// The results of its graph's nodes that nothing needs after it.
  std::vector<Slot> last_reads = {};
  /// The buffers that follow a batch norm's mean and variance, or `no_slot`. Empty for any other node.
  std::vector<Slot> buffers = {};

  /// Null if it has none of that name.
  const Attribute* attribute(std::string_view wanted) const;
  /// The graphs among its attributes.
  void for_each_body(FunctionRef<void(Graph&)> visit) const;
};

/// An input or an output of a graph, with what the file declares of it.
struct Port {
  Slot slot;
  std::string name = {};
  std::optional<DType> dtype = {};
  /// -1 for a size that is left open.
  std::optional<Shape> shape = {};
};

struct Graph {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Node> nodes;
};

/// A tensor that is in the file.
struct Stored {
  /// What the exporter has noted of it.
  enum class Note : std::uint8_t { None, Weight, Constant };

  Slot slot;
  Value value;
  /// Empty unless it is an initializer.
  std::string name = {};
  Note note = Note::None;
};

struct Contents {
  Graph graph;
  Slot slots = 0;
  std::vector<Stored> stored;
};

/// Whether the last part of a dotted name has "weight" or "bias" in it.
bool names_a_weight(std::string_view name);

/// The dtype with this number in ONNX, if there is one; and back.
std::optional<DType> dtype_of_code(std::int64_t code);
std::int64_t code_of(DType dtype);
/// Such as "int8".
std::string name_of_code(std::int64_t code);

}  // namespace warmfuse::onnx
