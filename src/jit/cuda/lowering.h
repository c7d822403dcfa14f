#pragma once

#include <optional>
#include <unordered_map>

#include "jit/build.h"
#include "jit/cuda/launch.h"

// From tasks to launches.
namespace warmfuse::exec::cuda {

class Gemm;

/// A loop, and the place of each operand's base.
struct PlacedLoop {
  codegen::Loop loop;
  std::vector<Place> bases;

  /// Adds an operand with these strides over the loop's dimensions, and returns its number.
  int add_operand(DType dtype, Place place, const Shape& strides, bool written);
};

/// What is known while a core's launches are made.
class Lowering {
 public:
  Lowering(Gpu& target, const Planned& work);

  Gpu& gpu;
  const Planned& planned;
  const ir::Program& program;
  const codegen::Schedule& schedule;
  KernelBatch& kernels;
  Launches launches;
  /// What the bodies of scans add to the core.
  CoreReport report;

  /// A matmul of this core that has applied ReLU, by the node that holds its result.
  std::unordered_map<ir::Id, Gemm*> rectified;
  /// The launch that starts each exchange.
  std::unordered_map<ir::Id, const Launch*> exchanges;

  Place place_of(const ir::Layout& layout) const;
  PlacedLoop place(const codegen::Loop& loop) const;
  /// Whether a place is in an input, which only an update writes.
  bool is_state(Place place) const { return place.slot >= first_input_slot && place.slot < first_result_slot_; }

  /// Memory past the planned workspace, which is the launches' own until the next `end_task`.
  Place scratch(std::int64_t bytes);
  void free_scratch_from(Place first) { scratch_end_ = first.offset; }
  void end_task() { scratch_end_ = planned_bytes_; }
  /// Memory before the workspace, for the whole run.
  Place lasting_scratch(std::int64_t bytes);
  std::int64_t bytes_before_workspace() const { return lasting_bytes_; }
  std::int64_t workspace_bytes() const { return lasting_bytes_ + workspace_bytes_; }

  void launch(const codegen::cuda::Kernel& kernel, const Geometry& geometry, Words words);

 private:
  const Places& places_;
  int first_result_slot_;
  std::int64_t planned_bytes_;
  std::int64_t lasting_bytes_ = 0;
  std::int64_t scratch_end_;
  std::int64_t workspace_bytes_;
};

/// The loops must be independent. Those that have the same kernel share a launch.
void lower_loops(Lowering& lowering, const std::vector<PlacedLoop>& loops);
void lower_matmul(Lowering& lowering, ir::Id matmul, const codegen::Loop& epilogue);
void lower_attention(Lowering& lowering, ir::Id region);
/// Whether every attention region of the program fits the GPU's shared memory.
bool attention_fits(const Gpu& gpu, const ir::Program& program);
void lower_scan(Lowering& lowering, ir::Id scan);
/// A running sum, a sort or a check.
void lower_serial(Lowering& lowering, ir::Id id);
/// An exchange or an Await. Its launch waits for other ranks on the host, and so cannot be captured.
void lower_collective(Lowering& lowering, ir::Id id);

/// A check finds the number of its run just before the scalar table.
inline constexpr Place run_number_place{scalars_slot, -8};

}  // namespace warmfuse::exec::cuda
