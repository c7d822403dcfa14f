#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/record/recorder.h"
#include "warmfuse/detail/transforms.h"

namespace warmfuse::runtime {

/// A function that `vmap`, `grad` or the like is recording, in order to add other nodes made from its nodes.
///
/// The function's arguments are roots: nodes that stand for one example, or that are tracked whatever their operand
/// is. Its nodes must all stay in one recording, so the recorder asks the open transforms before it runs or writes.
class Transform final : public TransformListener {
 public:
  enum class Kind : std::uint8_t {
    Map,
    MapWithDraws,  ///< Random values are mapped too.
    Body,          ///< Of a scan. It is mapped over the turns, random values too, and writes nothing from outside.
    Reverse,
    Forward,
  };

  /// Needs an open recording. `name` opens messages. Gradients are on in a derivative's scope.
  Transform(std::string_view name, Kind kind);
  Transform(const Transform&) = delete;
  Transform& operator=(const Transform&) = delete;
  /// Leaves no trace of the roots: a map's nodes become unused constants and its tensors lose their values, and what
  /// was tracked only for a derivative's sake is so no longer.
  ~Transform() override;

  std::string_view name() const override { return name_; }
  std::uint64_t number() const override { return number_; }
  ir::Id first_node() const { return first_node_; }

  /// Appends a root, as an alias of `x`.
  ir::Value add_root(ir::Value x, const Shape& shape, bool tracked);
  /// A root as the tensor that the function gets in place of `given`.
  Tensor argument(ir::Value root, const Tensor& given);
  /// Runs users' code.
  detail::Results call(const detail::FlatFunction& function, const Tensors& arguments);
  /// Whether a node is computed from a root; for a derivative, in a way that gradients pass.
  bool depends(ir::Id id);

  void check_write(std::string_view op, const TensorImpl& target, ir::Value value) override;
  void check_untracked_use(std::string_view op, ir::Value value) override;
  Array peek(std::string_view op, const Tensor& tensor) override;

 private:
  bool maps() const { return kind_ != Kind::Reverse && kind_ != Kind::Forward; }
  void drop_examples();
  void drop_tracking();

  Recording& r_;
  std::string_view name_;
  Kind kind_;
  TransformListener* outer_;
  bool was_tracking_;
  std::uint64_t number_;
  ir::Id first_node_;
  std::size_t first_written_;
  std::size_t first_history_;
  /// From `first_node_` on, as far as it has been asked for.
  std::vector<bool> depends_;
  std::vector<StoragePtr> given_;
  std::vector<std::weak_ptr<Storage>> arguments_;
  /// In the outermost one: what `peek` has computed.
  std::unordered_map<ir::Id, Array> known_;
};

/// `value_of`, for one of several tensors that may be on different devices.
ir::Value separate_value(std::string_view op, const Tensor& tensor);

}  // namespace warmfuse::runtime
