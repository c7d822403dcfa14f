#pragma once

#include <string_view>

#pragma GCC visibility push(default)

namespace warmfuse {

/// The version of the library that is running, as "major.minor.patch".
std::string_view version();

}  // namespace warmfuse

#pragma GCC visibility pop
