// Reads a value in the middle of a transformed function, whose nodes must stay in the recording.

#include <utility>

#include "ir/excerpt.h"
#include "runtime/func/transform.h"
#include "runtime/record/binding.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

/// Runs an excerpt of the thread's recording.
std::vector<Array> run_aside(std::string_view op, ir::Program program, std::vector<Array> inputs) {
  const RecordingAside aside;
  recording().account = aside.paused().account;
  const Tensors results = record([&] {
    Recording& r = recording();
    auto input = inputs.begin();
    for (ir::Node& node : program.nodes) {
      if (node.op == ir::Op::Input) node.attrs = ir::attr::Strides{(input++)->strides};
      if (!has(node.op, ir::ReadsSlot)) continue;
      r.scalars.push_back(aside.paused().scalars[node.attrs.as<ir::attr::Slot>().index]);
      node.attrs = ir::attr::Slot{std::ssize(r.scalars) - 1};
    }
    const std::vector<ir::Id> outputs = std::exchange(program.outputs, {});
    r.builder.program = std::move(program);
    r.readings.resize(inputs.size());
    r.inputs = std::move(inputs);
    Tensors tensors;
    for (const ir::Id output : outputs) tensors.push_back(tensor_of(r.builder[output], aside.paused().device));
    return tensors;
  });
  std::vector<Array> arrays;
  arrays.reserve(results.size());
  for (const Tensor& result : results) arrays.push_back(array_of(op, result));
  return arrays;
}

}  // namespace

Array Transform::peek(std::string_view op, const Tensor& tensor) {
  const ir::Id value = bound_value(r_, tensor.impl()).id;
  if (kind_ == Kind::Body && depends(value))
    fail("{}: cannot read a value that is computed in the body of {}; use where() to choose", op, name_);
  if (maps() && depends(value))
    fail("{}: cannot read a value that {} maps over, as each example has its own; use where() to choose", op, name_);
  if (outer_ != nullptr) return outer_->peek(op, tensor);

  // What tensors hold on the way is kept too, so that a loop which reads in each turn computes each turn once.
  const ir::Program& program = r_.builder.program;
  std::vector<ir::Id> wanted{value};
  const ir::PerNode<bool> on_the_way = ancestors(program, wanted);
  for (std::size_t i = first_written_; i < r_.written.size(); ++i) {
    const StoragePtr storage = r_.written[i].lock();
    const ir::Id held = storage ? storage->value : ir::no_id;
    if (held >= first_node_ && held != value && on_the_way[held] && !known_.contains(held)) wanted.push_back(held);
  }
  ir::Excerpt part = excerpt_of(program, wanted, [&](ir::Id id) { return known_.contains(id); });
  for (const ir::Node& node : part.program.nodes) {
    if (is_exchange(node.op)) forbid_transform("it reads a value that ranks have yet to exchange");
  }

  const std::vector<ir::Id> all_inputs = inputs_of(program);
  std::vector<Array> inputs;
  inputs.reserve(part.inputs.size());
  for (const ir::Id id : part.inputs) {
    inputs.push_back(known_.contains(id) ? known_.at(id)
                                         : r_.inputs[std::ranges::lower_bound(all_inputs, id) - all_inputs.begin()]);
  }
  const std::vector<Array> arrays = run_aside(op, std::move(part.program), std::move(inputs));
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    // An earlier node may lie on the way of a derivative that is yet to be written out.
    if (wanted[i] >= first_node_) known_.emplace(wanted[i], arrays[i]);
  }
  return arrays[0].on(tensor.device());
}

}  // namespace warmfuse::runtime
