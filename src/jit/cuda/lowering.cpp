#include "jit/cuda/lowering.h"

#include <algorithm>

#include "jit/cuda/compiler.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cuda {

int PlacedLoop::add_operand(DType dtype, Place place, const Shape& strides, bool written) {
  const codegen::Binding binding{.layout = {.strides = strides}, .written = written};
  loop.bindings.push_back(binding);
  loop.kernel.operands.push_back({.dtype = dtype, .access = access_of(binding)});
  bases.push_back(place);
  return static_cast<int>(bases.size()) - 1;
}

Lowering::Lowering(Gpu& target, const Planned& work)
    : gpu(target),
      planned(work),
      program(*planned.work.program),
      schedule(planned.work.schedule),
      kernels(planned.building.kernels),
      places_(planned.plan.places),
      first_result_slot_(first_input_slot + static_cast<int>(inputs_of(program).size())),
      planned_bytes_(planned.plan.workspace_bytes),
      scratch_end_(planned_bytes_),
      workspace_bytes_(planned_bytes_) {}

Place Lowering::place_of(const ir::Layout& layout) const {
  return places_[layout.base] + layout.offset * size_of(program[layout.base].dtype);
}

PlacedLoop Lowering::place(const codegen::Loop& loop) const {
  PlacedLoop placed{.loop = loop, .bases = {}};
  for (const codegen::Binding& binding : loop.bindings) {
    placed.bases.push_back(binding.position || binding.layout.base == ir::no_id ? Place()
                                                                                : places_[binding.layout.base]);
  }
  return placed;
}

Place Lowering::scratch(std::int64_t bytes) {
  const Place place{workspace_slot, scratch_end_};
  scratch_end_ += round_up(bytes, 256);
  workspace_bytes_ = std::max(workspace_bytes_, scratch_end_);
  return place;
}

Place Lowering::lasting_scratch(std::int64_t bytes) {
  lasting_bytes_ += round_up(bytes, 256);
  return {workspace_slot, -lasting_bytes_};
}

void Lowering::launch(const codegen::cuda::Kernel& kernel, const Geometry& geometry, Words words) {
  launches.push_back(std::make_unique<KernelLaunch>(request(kernels, gpu, kernel), geometry, std::move(words)));
}

}  // namespace warmfuse::exec::cuda
