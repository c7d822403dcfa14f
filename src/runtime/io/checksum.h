#pragma once

#include <string>

#include "warmfuse/checkpoint.h"

namespace warmfuse::checkpoints {

inline constexpr const char* checksum_key = "warmfuse.checksum";

/// Safetensors itself would not notice a changed element. This covers the content, whatever its order in the file.
std::string checksum_of(const TensorFile& file);

}  // namespace warmfuse::checkpoints
