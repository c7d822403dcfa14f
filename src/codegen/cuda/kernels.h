#pragma once

#include <string>
#include <variant>

#include "codegen/cuda/attention_form.h"
#include "codegen/cuda/fixed_kernels.h"
#include "codegen/cuda/grouped_kernel.h"
#include "codegen/cuda/loop_form.h"

namespace warmfuse::codegen::cuda {

using Kernel = std::variant<LoopSpec, AttentionSpec, FixedSpec, GroupedSpec>;

/// Covers the kernel and the emitters' sources, and so all of its CUDA source.
cache::Key key_of(const Kernel& kernel);
/// An identifier that says what kind of kernel it is, for profilers.
std::string name_of(const Kernel& kernel);
/// CUDA C++ that defines one `extern "C"` kernel of that name. With the macro ALL_REGISTERS, a block may take all of a
/// multiprocessor's.
std::string source_of(const Kernel& kernel);

}  // namespace warmfuse::codegen::cuda
