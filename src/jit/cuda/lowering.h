#pragma once

#include <optional>
#include <unordered_map>

#include "jit/build.h"
#include "jit/cuda/choice.h"
#include "jit/cuda/launch.h"

// From tasks to launches.
namespace warmfuse::exec::cuda {

/// A loop, and the place of each operand's base.
struct PlacedLoop {
  codegen::Loop loop;
  std::vector<Place> bases;

  /// Adds an operand with these strides over the loop's dimensions, and returns its number.
  int add_operand(DType dtype, Place place, const Shape& strides, bool written);
};

/// Gathers launches. It needs no program, so a hot core can have some of its own made again.
class LaunchWriter {
 public:
  /// What it needs to know of the core.
  struct Setting {
    int first_result_slot = 0;
    /// Where the free scratch memory starts in the workspace.
    std::int64_t scratch_end = 0;
  };
  LaunchWriter(Gpu& target, KernelBatch& batch, const Setting& setting)
      : gpu(target), kernels(batch), setting_(setting) {}

  Gpu& gpu;
  KernelBatch& kernels;
  Launches launches;

  const Setting& setting() const { return setting_; }
  /// Whether a place is in an input, which only an update writes.
  bool is_state(Place place) const { return place.slot >= first_input_slot && place.slot < setting_.first_result_slot; }

  /// Memory past the planned workspace, which is the launches' own until their task ends.
  Place scratch(std::int64_t bytes);
  void free_scratch_from(Place first) { setting_.scratch_end = first.offset; }

  void launch(const codegen::cuda::Kernel& kernel, const Geometry& geometry, Words words);
  /// A fixed kernel's blocks take turns at the work, so it may get fewer than `blocks`.
  void launch_fixed(const codegen::cuda::FixedSpec& kernel, std::int64_t blocks, Words words);

 private:
  Setting setting_;
};

/// A choice that has not been timed. The launches from `first` to `end` are its usual way.
struct OpenChoice {
  Choice choice;
  LaunchWriter::Setting setting;
  std::size_t first = 0;
  std::size_t end = 0;
};

/// What is known while a core's launches are made.
class Lowering : public LaunchWriter {
 public:
  Lowering(Gpu& target, const Planned& work);

  const Planned& planned;
  const ir::Program& program;
  const codegen::Schedule& schedule;
  std::vector<OpenChoice> open_choices;
  /// What the bodies of scans add to the core.
  CoreReport report;

  /// The number of the launch of each matmul that has applied ReLU, by the node that holds its result.
  std::unordered_map<ir::Id, std::size_t> rectified;
  /// The launch that starts each exchange.
  std::unordered_map<ir::Id, const Launch*> exchanges;

  Place place_of(const ir::Layout& layout) const;
  PlacedLoop place(const codegen::Loop& loop) const;

  /// Adds the launches of the fastest way that is known, or else of the usual one. False if that cannot be taken.
  bool choose(Choice choice);
  /// The same in place of one launch, for a choice whose ways are one launch each and take no scratch memory.
  bool choose_again(std::size_t launch, Choice choice);

  /// Frees the scratch memory.
  void end_task();
  /// Memory before the workspace, for the whole run.
  Place lasting_scratch(std::int64_t bytes);
  std::int64_t bytes_before_workspace() const { return lasting_bytes_; }
  std::int64_t workspace_bytes() const { return lasting_bytes_ + workspace_bytes_; }

 private:
  const Places& places_;
  std::int64_t planned_bytes_;
  std::int64_t lasting_bytes_ = 0;
  std::int64_t workspace_bytes_;
};

/// The loops must be independent. Those that have the same kernel share a launch.
void lower_loops(LaunchWriter& writer, const std::vector<PlacedLoop>& loops);
/// The same for one loop, whose size of block may be tuned.
void lower_tunable_loop(Lowering& lowering, const PlacedLoop& placed);
/// What a loop writes; nothing if running it twice would differ from running it once.
std::vector<Written> results_of(const LaunchWriter& writer, const PlacedLoop& placed);
void lower_matmul(Lowering& lowering, ir::Id matmul, const codegen::Loop& epilogue);
void lower_grouped(Lowering& lowering, ir::Id id);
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
