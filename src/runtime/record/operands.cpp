#include "runtime/record/operands.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "ir/layout.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

/// Null if they are dense, or if none can express it.
const Shape* uncommon_strides(const TensorImpl& tensor) {
  if (!tensor.view) return tensor.storage->nominal_strides.get();
  const std::optional<Placement>& placement = tensor.view->placement;
  return placement && !ir::is_dense(tensor.shape(), placement->strides) ? &placement->strides : nullptr;
}

/// From the outermost. A dimension of stride 0 has no place of its own: others pass it only to pass each other.
Shape order_of(const Shape& strides) {
  Shape order = strides;
  std::iota(order.begin(), order.end(), 0);
  for (int next = order.size() - 2; next >= 0; --next) {
    int moving = next;
    for (int inner = next + 1; inner < order.size() && strides[order[moving]] != 0; ++inner) {
      if (std::abs(strides[order[inner]]) > std::abs(strides[order[moving]])) {
        std::swap(order[inner], order[std::exchange(moving, inner)]);
      } else if (strides[order[inner]] != 0) {
        break;
      }
    }
  }
  return order;
}

}  // namespace

void Operands::add(std::string_view op, const TensorImpl& tensor) {
  const Device device = tensor.device();
  const Shape& shape = tensor.shape();
  if (device.is_cpu() && shape.empty()) {
    if (!device_) device_ = device;
    return;
  }
  if (is_firm_ && device_ != device)
    fail("{}: one tensor is on {} and another on {}; move one with to()", op, *device_, device);
  device_ = device;
  is_firm_ = true;

  const Shape* const strides = uncommon_strides(tensor);
  if (strides == nullptr && !layout_) {
    largest_ = std::max(largest_, shape.numel());
    return;
  }
  std::int64_t distinct = 1;
  for (int axis = 0; axis < shape.size(); ++axis)
    distinct *= strides != nullptr && (*strides)[axis] == 0 ? 1 : shape[axis];
  if (distinct <= largest_) return;
  largest_ = distinct;
  const bool is_in_order = strides == nullptr || std::ranges::is_sorted(order_of(*strides));
  layout_ = is_in_order ? nullptr : std::make_shared<const Layout>(Layout{shape, *strides});
}

void Operands::reorder(Storage& result, const ir::Program& program) const {
  const auto is_elementwise = [](const ir::Node& node) {
    const ir::OpKind its = kind(node.op);
    return its != ir::OpKind::Reduction && its != ir::OpKind::Other && node.op != ir::Op::Iota;
  };
  const Shape& shape = result.array.shape;
  if (shape != layout_->shape || !std::ranges::all_of(program.nodes | std::views::drop(first_node_), is_elementwise))
    return;
  const Shape order = order_of(layout_->strides);
  result.set_nominal_strides(
      ir::permuted(ir::dense_strides(ir::permuted(shape, order)), ir::inverse_permutation(order)));
}

}  // namespace warmfuse::runtime
