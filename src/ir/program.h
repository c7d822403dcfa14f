#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cache/key.h"
#include "ir/attributes.h"
#include "ir/id_list.h"
#include "ir/label.h"
#include "ir/op.h"
#include "warmfuse/dtype.h"
#include "warmfuse/shape.h"

namespace warmfuse::ir {

enum class Role : std::uint8_t { Forward, Backward, Optimizer };

/// How the backward pass gets a forward value.
enum class Saving : std::uint8_t { Auto, Recompute, Keep };

/// Where a node came from. Builders stamp it on, so passes never handle it.
struct Origin {
  Role role = Role::Forward;
  Saving saving = Saving::Auto;
  std::int16_t chunk = 0;
  Label module = 0;  ///< For messages only: not part of the program id.
};

struct Body;

struct Node {
  Op op = Op::Constant;
  DType dtype = DType::Float32;
  Shape shape = {};
  IdList inputs = {};
  Attributes attrs = {};
  /// Whether gradients flow into this value.
  bool tracked = false;
  /// Whether it may run in a matmul's epilogue.
  bool epilogue = false;
  Origin origin = {};
  /// Of a Scan.
  std::shared_ptr<const Body> body = {};
};

/// An in-place write: after the run, the memory of the dense Input node `target` holds `value`.
struct Update {
  Id target;
  Id value;
};

/// Nodes in dependency order. Passes take a program by value and return the next.
struct Program {
  std::vector<Node> nodes;
  std::vector<Id> outputs;
  std::vector<Update> updates;
  /// It is a part of what the passes have left, and needs none of them again.
  bool optimised = false;

  const Node& operator[](Id id) const { return nodes[static_cast<std::size_t>(id)]; }
  Id size() const { return static_cast<Id>(nodes.size()); }
};

/// One `T` per node.
template <class T>
class PerNode {
 public:
  PerNode() = default;
  explicit PerNode(Id size, const T& value = T()) : items_(static_cast<std::size_t>(size), Item{value}) {}

  T& operator[](Id id) { return items_[static_cast<std::size_t>(id)].value; }
  const T& operator[](Id id) const { return items_[static_cast<std::size_t>(id)].value; }
  void reserve(Id size) { items_.reserve(static_cast<std::size_t>(size)); }
  void push_back(const T& value) { items_.push_back(Item{value}); }

 private:
  struct Item {  // Keeps std::vector<bool> and its proxies out.
    T value;
  };
  std::vector<Item> items_;
};

/// Whether `node` is the constant `value`. It compares bits, so 0.0 is not -0.0.
bool is_constant(const Node& node, Scalar value);
/// Which of its operand's values a node stands for.
inline Id number_of(const Node& node) { return static_cast<Id>(node.attrs.as<attr::Number>().number); }
/// The Input nodes, in order.
std::vector<Id> inputs_of(const Program& program);
/// The nodes that `roots` are computed from, and `roots`.
PerNode<bool> ancestors(const Program& program, std::span<const Id> roots);
/// The nodes that an output, an update, a check or a collective needs.
PerNode<bool> live_nodes(const Program& program);

/// The program id. It covers structure, shapes, strides and constants, and not the values of scalars.
cache::Key hash(const Program& program);
void hash_into(cache::Hasher& hasher, const Program& program);
/// Throws an InternalError that quotes the first malformed node.
void verify(const Program& program);
/// One line, such as "%3 = add f32[2, 3] (%1, %2)".
std::string to_string(const Program& program, Id id);
std::string to_string(const Program& program);

}  // namespace warmfuse::ir
