#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "warmfuse/dtype.h"

// The dtypes of safetensors files, which are more than a tensor's.
namespace warmfuse::safetensors {

struct StoredType {
  std::string_view code;
  /// What it loads as, which holds each of its values exactly.
  DType dtype;
  /// The size of an element in the file.
  std::int64_t bytes;
  /// Converts `count` elements where they lie, at the start of room for as many of `dtype`. Throws, in words that
  /// follow the tensor's name, if one has no value there. Null if the file's bits serve as they are.
  void (*convert)(std::byte* elements, std::int64_t count) = nullptr;
};

/// The first with each `dtype` is the one that it is saved as.
std::span<const StoredType> stored_types();

}  // namespace warmfuse::safetensors
