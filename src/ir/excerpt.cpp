#include "ir/excerpt.h"

#include "ir/layout.h"
#include "ir/queries.h"

namespace warmfuse::ir {

Excerpt excerpt_of(const Program& whole, std::span<const Id> outputs, FunctionRef<bool(Id)> is_input) {
  const PerNode<bool> needed = ancestors_back_to(whole, outputs, is_input);
  Excerpt part;
  PerNode<Id> place(whole.size(), no_id);
  for (Id id = 0; id < whole.size(); ++id) {
    if (!needed[id]) continue;
    place[id] = part.program.size();
    Node& node = part.program.nodes.emplace_back(whole[id]);
    if (node.op == Op::Input || is_input(id)) {
      node.op = Op::Input;
      node.inputs = {};
      node.attrs = attr::Strides{dense_strides(node.shape)};
      part.inputs.push_back(id);
    }
    for (Id& operand : node.inputs) operand = place[operand];
  }
  for (const Id output : outputs) part.program.outputs.push_back(place[output]);
  return part;
}

std::vector<Value> splice(Builder& builder, const Program& program, std::span<const Value> inputs) {
  PerNode<Id> place(program.size(), no_id);
  auto input = inputs.begin();
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    IdList operands;
    for (const Id operand : node.inputs) operands.push_back(place[operand]);
    place[id] = node.op == Op::Input ? (input++)->id
                                     : builder.add(node.op, node.dtype, node.shape, std::move(operands), node.attrs).id;
    if (node.body) builder.program.nodes.back().body = node.body;
  }
  std::vector<Value> outputs;
  outputs.reserve(program.outputs.size());
  for (const Id output : program.outputs) outputs.push_back(builder[place[output]]);
  return outputs;
}

}  // namespace warmfuse::ir
