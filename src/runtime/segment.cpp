#include "runtime/segment.h"

#include <algorithm>
#include <cstring>

#include "runtime/check.h"
#include "support/settings.h"

namespace warmfuse::runtime {
namespace {

/// Before a pinned tensor is overwritten, moves whoever else holds its buffer to a copy.
void unshare(TensorImpl& tensor) {
  exec::Buffer& shared = *tensor.array.buffer;
  auto own = std::make_shared<exec::Buffer>(shared.size());
  std::memcpy(own->data(), shared.data(), static_cast<std::size_t>(shared.size()));
  std::swap(*own, shared);
  tensor.array.buffer = std::move(own);
}

/// Spare entries for the core, then each input's address.
std::vector<exec::Address> input_frame(Segment& segment, std::size_t results) {
  const Compiled& compiled = *segment.compiled;
  for (std::size_t i = 0; i < segment.updated.size(); ++i) {
    constexpr long own_references = 2;  // The tensor's and the segment's.
    if (segment.updated[i]->array.buffer.use_count() > own_references ||
        std::ranges::binary_search(compiled.kept_inputs, compiled.updated_inputs[i])) {
      unshare(*segment.updated[i]);
    }
  }
  std::vector<exec::Address> frame;
  frame.reserve(exec::first_input_slot + segment.inputs.size() + results);
  frame.resize(exec::first_input_slot);
  for (const Array& input : segment.inputs) frame.push_back(exec::address_of(input.data()));
  for (std::size_t i = 0; i < segment.updated.size(); ++i) {
    frame[exec::first_input_slot + compiled.updated_inputs[i]] = exec::address_of(segment.updated[i]->array.data());
  }
  return frame;
}

std::vector<Array> run_core(Segment& segment, const exec::Core& core) {
  const Compiled& compiled = *segment.compiled;
  std::vector<exec::Address> frame = input_frame(segment, core.result_bytes().size());
  if (settings().check && !compiled.checked.exchange(true)) {
    check_against_oracle(compiled.program(), segment.account ? segment.account->name : "eager", compiled.disabled,
                         std::span(frame).subspan(exec::first_input_slot), segment.scalars);
  }
  std::vector<std::shared_ptr<exec::Buffer>> results;
  results.reserve(core.result_bytes().size());
  for (const std::int64_t bytes : core.result_bytes()) {
    results.push_back(std::make_shared<exec::Buffer>(std::max<std::int64_t>(bytes, 1)));
    frame.push_back(exec::address_of(results.back()->data()));
  }
  core.run(frame, segment.scalars);
  count(segment.account.get(), &Stats::launches, core.report().instructions);
  count(segment.account.get(), &Stats::matmul_launches, core.report().matmuls);
  count_peak(segment.account.get(), &Stats::workspace_bytes, core.report().workspace_bytes);

  std::vector<Array> arrays;
  arrays.reserve(core.outputs().size());
  for (const exec::OutputView& view : core.outputs()) {
    arrays.push_back({.dtype = view.dtype,
                      .shape = view.shape,
                      .strides = view.strides,
                      .buffer = view.of_input ? segment.inputs[view.index].buffer : results[view.index],
                      .byte_offset = view.byte_offset + (view.of_input ? segment.inputs[view.index].byte_offset : 0)});
  }
  return arrays;
}

}  // namespace

void run(Segment& segment) {
  const Compiled& compiled = *segment.compiled;
  std::vector<Array> arrays;
  if (compiled.core) {
    arrays = run_core(segment, *compiled.core);
  } else {
    const std::vector<exec::Address> frame = input_frame(segment, 0);
    arrays =
        run_on_oracle(compiled.saving_program(), std::span(frame).subspan(exec::first_input_slot), segment.scalars);
  }
  for (std::size_t i = 0; i < segment.outputs.size(); ++i) segment.outputs[i]->array = std::move(arrays[i]);
  for (const auto* written : {&segment.outputs, &segment.updated}) {
    for (const TensorPtr& tensor : *written) {
      if (!tensor->edge.is_leaf()) tensor->edge = {};  // That was the history of its old value.
    }
  }
  if (!segment.spent.empty()) {
    const Edge spent = spent_edge(segment.sources);
    for (TensorImpl* const tensor : segment.spent) tensor->edge = spent;
  }
  if (compiled.needs.outputs.empty()) return;

  arrays.erase(arrays.begin(), arrays.begin() + std::ssize(segment.outputs));
  const std::shared_ptr<GradNode> node = make_segment_node(segment, std::move(arrays));
  for (int i = 0; i < node->outputs(); ++i) segment.outputs[compiled.needs.outputs[i].position]->edge = {node, i};
}

}  // namespace warmfuse::runtime
