#pragma once

#include "runtime/io/safetensors_header.h"

namespace warmfuse::safetensors {

/// The metadata alone. Errors open with `call`.
Metadata load_metadata(std::string_view call, const std::filesystem::path& path);

/// Runs `action`, and reports any failure as an Error that opens with `context`.
void with_context(std::string_view context, FunctionRef<void()> action);

}  // namespace warmfuse::safetensors
