#pragma once

#include <span>
#include <vector>

#include "runtime/run/compiled.h"
#include "runtime/tensor/tensor_impl.h"

namespace warmfuse::runtime {

/// One run of a compiled program, from tensors to tensors.
struct Segment {
  /// Who takes an output: a storage its value, a tensor its history, or both.
  struct Output {
    StoragePtr storage = {};
    /// The part of the storage that the value is.
    View view = {};
    TensorPtr tensor = {};
    /// In the recording, if it is from one.
    ir::Id node = ir::no_id;
  };

  CompiledPtr compiled;
  std::shared_ptr<Account> account;
  std::vector<Array> inputs;
  std::vector<Bits> scalars;
  /// The history of each gradient source.
  std::vector<Edge> sources;
  std::vector<Output> outputs;
  /// `Array::split` of each output, unless all are 0.
  std::vector<int> splits;
  /// What the updates overwrite. The tensors that the call uses keep them alive.
  std::vector<Storage*> updated;
  /// The tensors whose graph a backward pass inside the segment has used up.
  std::vector<TensorPtr> spent;
  /// For the trace: this call's module paths, and the arrow from the forward that it differentiates.
  exec::ModuleRenames renames;
  std::uint64_t arrow = 0;

  /// While it runs: the core's addresses, the buffers of its results, and the arrays in those.
  std::vector<exec::Address> frame;
  std::vector<std::shared_ptr<exec::Buffer>> buffers;
  std::vector<Array> results;

  /// A new tensor that takes the next output.
  Tensor add_output(Device device);
  /// Empties it, and keeps its lists' memory.
  void clear();
};

inline constexpr std::string_view arrow_name = "forward to backward";

/// Is shown a segment whose core has run, with the values that it saved. It may take those, the sources and the inputs.
using KeepSaved = void (*)(Segment& segment, std::span<Array> saved);

/// Runs the core, and gives the storages their values. If it throws, no tensor's value has changed.
void execute(Segment& segment, KeepSaved keep);

}  // namespace warmfuse::runtime
