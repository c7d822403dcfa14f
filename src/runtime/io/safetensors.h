#pragma once

#include "runtime/io/safetensors_header.h"

namespace warmfuse::safetensors {

/// `load_safetensors` for `call`, which errors open with. `check` may refuse the file before any element is read.
TensorFile load(std::string_view call, const std::filesystem::path& path, MetadataCheck check);
/// The same for the metadata alone.
Metadata load_metadata(std::string_view call, const std::filesystem::path& path);

/// Runs `action`, and reports any failure as an Error that opens with `context`.
void with_context(std::string_view context, FunctionRef<void()> action);

}  // namespace warmfuse::safetensors
