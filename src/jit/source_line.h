#pragma once

#include <functional>
#include <string>

// Which line of the user's program is running.
namespace warmfuse::exec {

/// Gives a text such as "model.cpp:12", or an empty one. The slow part of finding it waits for this call.
using SourceLine = std::function<std::string()>;

/// The innermost line on this thread's stack that is not warmfuse's own. In C++ that needs debug information.
SourceLine current_source_line();

/// For another language, whose own stack is then asked.
void set_source_line_finder(SourceLine (*finder)());

}  // namespace warmfuse::exec
