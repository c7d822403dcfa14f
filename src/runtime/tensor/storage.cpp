#include "runtime/tensor/storage.h"

#include <algorithm>
#include <utility>

#include "ir/layout.h"

namespace warmfuse::runtime {

std::optional<Placement> Storage::placement_of(const View& view) const {
  if (view) return view->placement;
  return Placement{.strides = nominal_strides ? *nominal_strides : ir::dense_strides(array.shape)};
}

void Storage::set_nominal_strides(const Shape& strides) {
  nominal_strides = ir::is_dense(array.shape, strides) ? nullptr : std::make_shared<const Shape>(strides);
}

std::optional<Array> Storage::window(const ViewStep* last) const {
  if (portioned) return std::nullopt;
  if (last == nullptr) return array;
  std::optional<Placement> placement = last->placement;
  if (!placement || (nominal_strides ? *nominal_strides != array.strides : !array.is_dense())) {
    Steps steps = steps_of(last->before);
    steps.push_back(last);
    placement = Placement{.strides = array.strides};
    for (const ViewStep* step : steps) {
      placement = (*step)(shape_of(step->before), *placement);
      if (!placement) return std::nullopt;
    }
  }
  return Array{.dtype = array.dtype,
               .is_patchwork = array.is_patchwork,
               .device = array.device,
               .split = array.split,
               .shape = last->shape,
               .strides = placement->strides,
               .buffer = array.buffer,
               .byte_offset = array.byte_offset + placement->offset * size_of(array.dtype)};
}

View Storage::extended(const View& view, const ViewOp& op, std::uint64_t segment) const {
  const std::optional<Placement> placement = placement_of(view);
  return std::make_shared<const ViewStep>(op, view, placement ? op(shape_of(view), *placement) : std::nullopt, segment);
}

View Storage::joined(View view, const View& further) const {
  for (const ViewStep* step : steps_of(further)) view = extended(view, *step);
  return view;
}

void Storage::unshare() {
  // On the CPU, only another library can tell an address.
  if (!pinned || (std::exchange(has_snapshot, false) && array.device.is_cpu() && !shares_memory())) {
    array = array.copy_to(array.device);
    return;
  }
  exec::Buffer& shared = *array.buffer;
  auto own = std::make_shared<exec::Buffer>(shared.size(), array.device);
  own->copy_from(shared, 0, 0, shared.size());
  std::swap(*own, shared);
  array.buffer = std::move(own);
}

}  // namespace warmfuse::runtime
