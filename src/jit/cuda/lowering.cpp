#include "jit/cuda/lowering.h"

#include <algorithm>
#include <utility>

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
    : LaunchWriter(target, work.building.kernels,
                   {.first_result_slot = first_input_slot + static_cast<int>(inputs_of(*work.work.program).size()),
                    .scratch_end = work.plan.workspace_bytes}),
      planned(work),
      program(*planned.work.program),
      schedule(planned.work.schedule),
      places_(planned.plan.places),
      planned_bytes_(planned.plan.workspace_bytes),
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

bool Lowering::choose(Choice choice) {
  OpenChoice open{.choice = std::move(choice), .setting = setting(), .first = launches.size()};
  const bool tunable = tunes() && !open.choice.results.empty();
  const std::optional<std::string> way = tunable ? fastest_way(gpu, open.choice) : std::nullopt;
  if (way && *way != usual_way && open.choice.lower(*this, *way)) return true;
  if (!open.choice.lower(*this, usual_way)) return false;
  open.end = launches.size();
  if (tunable && !way) open_choices.push_back(std::move(open));
  return true;
}

bool Lowering::choose_again(std::size_t launch, Choice choice) {
  const std::size_t last = launches.size();
  if (!choose(std::move(choice))) return false;
  launches[launch] = std::move(launches.back());
  launches.pop_back();
  std::erase_if(open_choices, [&](const OpenChoice& open) { return open.first <= launch && launch < open.end; });
  if (!open_choices.empty() && open_choices.back().first == last) {
    open_choices.back().first = launch;
    open_choices.back().end = launch + 1;
  }
  return true;
}

void Lowering::end_task() {
  workspace_bytes_ = std::max(workspace_bytes_, setting().scratch_end);
  free_scratch_from({workspace_slot, planned_bytes_});
}

Place Lowering::lasting_scratch(std::int64_t bytes) {
  lasting_bytes_ += round_up(bytes, 256);
  return {workspace_slot, -lasting_bytes_};
}

Place LaunchWriter::scratch(std::int64_t bytes) {
  return {workspace_slot, std::exchange(setting_.scratch_end, setting_.scratch_end + round_up(bytes, 256))};
}

void LaunchWriter::launch_fixed(const codegen::cuda::FixedSpec& kernel, std::int64_t blocks, Words words) {
  launch(kernel, {.blocks = std::min<std::int64_t>(blocks, 32 * gpu.properties.multiprocessors)}, std::move(words));
}

void LaunchWriter::launch(const codegen::cuda::Kernel& kernel, const Geometry& geometry, Words words) {
  launches.push_back(std::make_unique<KernelLaunch>(request(kernels, gpu, kernel), geometry, std::move(words)));
}

}  // namespace warmfuse::exec::cuda
