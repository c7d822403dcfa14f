#pragma once

#include <cstdint>
#include <string_view>

namespace warmfuse::ir {

/// A string that a node can carry: the hash of its text, and so the same in every process. 0 is the empty string.
using Label = std::int64_t;

Label intern(std::string_view text);
std::string_view text_of(Label label);

}  // namespace warmfuse::ir
