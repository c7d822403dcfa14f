#include "ir/program.h"

#include <fmt/ranges.h>

#include <cstring>

#include "ir/queries.h"
#include "ir/scan.h"
#include "support/element.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

/// Six bits for each field but the first.
std::uint64_t packed(auto... fields) {
  std::uint64_t word = 0;
  ((word = word << 6 | static_cast<std::uint64_t>(fields)), ...);
  return word;
}

/// Needs room for `max_rank` words, as copying them all takes no loop. Returns the end of those that count.
std::uint64_t* append_to(std::uint64_t* words, const Shape& list) {
  std::memcpy(words, list.begin(), max_rank * sizeof(std::int64_t));
  return words + list.size();
}

std::string short_name(const Body& body) { return to_string(body.id).substr(0, 8); }

}  // namespace

bool is_constant(const Node& node, Scalar value) {
  return node.op == Op::Constant && node.attrs.as<attr::Constant>().bits == encode(value, node.dtype);
}

std::vector<Id> inputs_of(const Program& program) {
  std::vector<Id> inputs;
  for (Id id = 0; id < program.size(); ++id) {
    if (program[id].op == Op::Input) inputs.push_back(id);
  }
  return inputs;
}

PerNode<bool> ancestors(const Program& program, std::span<const Id> roots) {
  return ancestors_back_to(program, roots, [](Id) { return false; });
}

PerNode<bool> live_nodes(const Program& program) {
  std::vector<Id> roots = result_nodes(program);
  for (Id id = 0; id < program.size(); ++id) {
    if (has(program[id].op, HasEffects)) roots.push_back(id);
  }
  return ancestors(program, roots);
}

void hash_into(cache::Hasher& hasher, const Program& program) {
  hasher.add(program.size());
  for (const Node& node : program.nodes) {
    // The small fields share a word: this runs on every recorded call.
    const std::uint64_t header = packed(node.op, node.dtype, node.tracked, node.origin.role, node.origin.saving,
                                        node.shape.size(), node.attrs.size());
    std::uint64_t* const first = hasher.room_for(2 + 2 * max_rank + node.inputs.size());
    std::uint64_t* next = first;
    *next++ = header << 16 | static_cast<std::uint16_t>(node.origin.chunk);
    next = node.attrs.append_to(append_to(next, node.shape));
    *next++ = node.inputs.size();
    for (const Id input : node.inputs) *next++ = static_cast<std::uint64_t>(input);
    hasher.keep(static_cast<std::size_t>(next - first));
    if (node.body) hasher.add(node.body->id);
  }
  hasher.add_all(program.outputs).add(program.updates.size());
  for (const Update& update : program.updates) hasher.add(update.target).add(update.value);
}

cache::Key hash(const Program& program) {
  cache::Hasher hasher;
  hash_into(hasher, program);
  return hasher.finish();
}

std::string to_string(const Program& program, Id id) {
  const Node& node = program[id];
  std::string text = fmt::format("%{} = {} {}{}", id, info(node.op).name, node.dtype, node.shape);
  if (!node.inputs.empty()) text += fmt::format(" (%{})", fmt::join(node.inputs, ", %"));
  if (node.op == Op::Constant) {
    const Scalar value = decode(node.attrs.as<attr::Constant>().bits, node.dtype);
    text += is_floating(node.dtype) ? fmt::format(" {}", value.real()) : fmt::format(" {}", value.integer());
  } else if (node.op == Op::Check) {
    text += fmt::format(" for {}", text_of(node.attrs.as<attr::Check>().label));
  } else if (has(node.op, Convolves)) {
    const auto window = node.attrs.as<attr::Window>();
    for (int axis = 0; axis < node.shape.size() - 2 && axis < attr::Window::max_axes; ++axis)
      text += fmt::format(" [{}, {}, {}]", window.stride.at(axis), window.dilation.at(axis), window.padding.at(axis));
    text += fmt::format(" [{}]", window.groups);
  } else if (node.attrs.size() > 0) {
    text += fmt::format(" {}", to_string(node.attrs));
  }
  if (node.body) text += fmt::format(" of body {}", short_name(*node.body));
  if (node.origin.role != Role::Forward) text += node.origin.role == Role::Backward ? " backward" : " optimizer";
  if (node.origin.module != 0) text += fmt::format(" in {}", text_of(node.origin.module));
  return text;
}

std::string to_string(const Program& program) {
  std::string text;
  for (Id id = 0; id < program.size(); ++id) text += to_string(program, id) + '\n';
  for (const Update& update : program.updates) text += fmt::format("update %{} = %{}\n", update.target, update.value);
  for (const Id output : program.outputs) text += fmt::format("output %{}\n", output);
  return text;
}

}  // namespace warmfuse::ir
