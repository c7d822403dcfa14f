#pragma once

#include <string>
#include <string_view>

#include "codegen/loop_kernel.h"

namespace warmfuse::codegen {

/// What a kernel is called in traces, dumps, profilers and debuggers: an identifier such as `wf_add_tanh_1f0c93d2`,
/// made of the words of `what` and the first digits of its key.
std::string kernel_name(std::string_view what, const cache::Key& key);
/// The same, with a loop's ops as the words.
std::string kernel_name(const LoopKernel& kernel, const cache::Key& key);

}  // namespace warmfuse::codegen
