#pragma once

#include <string_view>

namespace warmfuse::simulator {

/// What the NVRTC wrapper returns in place of a cubin is text: this line; a line "KERNEL REGISTERS" for each kernel
/// that ptxas reported on; an empty line; the PTX; a zero.
constexpr std::string_view image_header = "warmfuse simulator image 1\n";

}  // namespace warmfuse::simulator
