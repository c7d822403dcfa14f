#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "runtime/tensor/tensor_impl.h"

namespace warmfuse::runtime {

/// What an op's operands so far say of its result: its device, and its nominal layout.
class Operands {
 public:
  Operands() = default;
  explicit Operands(ir::Id first_node) : first_node_(first_node) {}

  /// Throws, naming `op`, if it is on another device than an earlier one. A 0-d tensor on the CPU goes with any other,
  /// as in PyTorch.
  void add(std::string_view op, const TensorImpl& tensor);
  /// Empty if there are none.
  std::optional<Device> device() const { return device_; }
  /// In PyTorch an elementwise result has its dimensions in the order of its first largest operand's. `program` has
  /// the op's nodes.
  void pass_order_to(Storage& result, const ir::Program& program) const {
    if (layout_) reorder(result, program);
  }

 private:
  struct Layout {
    Shape shape;
    Shape strides;
  };

  void reorder(Storage& result, const ir::Program& program) const;

  ir::Id first_node_ = 0;
  std::optional<Device> device_;
  bool is_firm_ = false;
  /// The distinct elements of the largest one, and its nominal layout unless that is dense.
  std::int64_t largest_ = 0;
  std::shared_ptr<const Layout> layout_;
};

}  // namespace warmfuse::runtime
