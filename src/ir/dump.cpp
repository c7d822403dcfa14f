#include "ir/dump.h"

#include "support/dump.h"
#include "support/error.h"
#include "support/text.h"

namespace warmfuse::ir {
namespace {

/// A label that Graphviz shows as it is: it would otherwise expand backslashes and HTML entities.
std::string quoted_label(std::string_view text) {
  std::string label = "\"";
  for (const char c : printable(text)) {
    if (c == '"' || c == '\\') label += '\\';
    label += c;
    if (c == '&') label += "amp;";
  }
  return label + '"';
}

std::string_view colour_of(const Node& node) {
  if (kind(node.op) == OpKind::Source) return "gray92";
  return node.origin.role == Role::Forward    ? "lightblue"
         : node.origin.role == Role::Backward ? "peachpuff"
                                              : "palegreen";
}

std::string to_text(const Program& program, std::span<const std::vector<Id>> groups) {
  if (groups.empty()) return to_string(program);
  std::string text;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    text += fmt::format("instruction {}\n", i);
    for (const Id id : groups[i]) text += fmt::format("  {}\n", to_string(program, id));
  }
  return text;
}

}  // namespace

std::string to_graphviz(const Program& program, std::span<const std::vector<Id>> groups) {
  std::string graph = "digraph program {\n  node [shape=box, style=filled, fontname=monospace, fontsize=10];\n";
  for (Id id = 0; id < program.size(); ++id) {
    graph += fmt::format("  n{} [label={}, fillcolor={}];\n", id, quoted_label(to_string(program, id)),
                         colour_of(program[id]));
    for (const Id input : program[id].inputs) graph += fmt::format("  n{} -> n{};\n", input, id);
  }
  for (const Id output : program.outputs) graph += fmt::format("  n{} [peripheries=2];\n", output);
  for (const Update& update : program.updates) {
    graph += fmt::format("  n{} -> n{} [label=update, style=dashed, constraint=false];\n", update.value, update.target);
  }
  for (std::size_t i = 0; i < groups.size(); ++i) {
    graph += fmt::format("  subgraph cluster_{0} {{ label=\"instruction {0}\";", i);
    for (const Id id : groups[i]) graph += fmt::format(" n{};", id);
    graph += " }\n";
  }
  return graph + "}\n";
}

void dump(std::string_view stage, const Program& program, std::span<const std::vector<Id>> groups) {
  DumpScope* const scope = DumpScope::current();
  if (scope == nullptr) return;
  scope->next_stage(stage);
  scope->write("txt", to_text(program, groups));
  scope->write("dot", to_graphviz(program, groups));
}

}  // namespace warmfuse::ir
