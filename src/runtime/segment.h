#pragma once

#include <vector>

#include "runtime/compiled.h"
#include "runtime/tensor_impl.h"

namespace warmfuse::runtime {

/// One run of a compiled program, from tensors to tensors.
struct Segment {
  CompiledPtr compiled;
  std::shared_ptr<Account> account;
  std::vector<Array> inputs;
  std::vector<Bits> scalars;
  /// The history of each gradient source.
  std::vector<Edge> sources;
  /// The tensors that take the outputs, and the pinned ones that the updates overwrite.
  std::vector<TensorPtr> outputs;
  std::vector<TensorPtr> updated;
  /// `Array::split` of each output, unless all are 0.
  std::vector<int> splits;
  /// The outputs whose graph a backward pass inside the segment has used up.
  std::vector<TensorImpl*> spent;
  /// For the trace: this call's module paths, and the arrow from the forward that it differentiates.
  exec::ModuleRenames renames;
  std::uint64_t arrow = 0;
};

inline constexpr std::string_view arrow_name = "forward to backward";

/// Runs the core, and gives the tracked outputs one backward node. If it throws, no tensor's value has changed.
void run(Segment& segment);

/// Before a tensor is overwritten, parts it from whoever else holds its buffer. If it is pinned, they get the copy.
void unshare(TensorImpl& tensor);

/// The backward node of a segment that has run. It takes the scalars, the sources and the inputs that it needs.
std::shared_ptr<GradNode> make_segment_node(Segment& segment, std::vector<Array> saved);

}  // namespace warmfuse::runtime
