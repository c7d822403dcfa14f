#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/program.h"

namespace warmfuse::ir {

/// The program in Graphviz's language. Each of `groups` is drawn as a box around its nodes.
std::string to_graphviz(const Program& program, std::span<const std::vector<Id>> groups = {});

/// Under WARMFUSE_DUMP, writes the program as the next stage of this thread's DumpScope, as text and as a graph.
void dump(std::string_view stage, const Program& program, std::span<const std::vector<Id>> groups = {});

}  // namespace warmfuse::ir
